"""What one pass through the models shows of each image."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.cue_maps import NO_REGION, Codebook, Located
from vitscope.audits.tasks.task import Predictions, Task
from vitscope.audits.tokens import TokenReader, Tokens
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.heads import LinearHead, linear_head
from vitscope.models.model import Model
from vitscope.models.passes import collect_several
from vitscope.runs.run import Run

MOST_KEPT = 2**24  # numbers of the head's inputs, which take 64 MB


class Descriptors(NamedTuple):
    """A vector for each image, in float16.

    Attributes:
        embeddings: Describes the whole image.
        backgrounds: The mean early token away from the subject and the pasted marks.
    """

    embeddings: Tensor
    backgrounds: Tensor


class Observed(NamedTuple):
    """`head_features` are the inputs of the head, for a repair. Their width is 0 if they are not kept."""

    predictions: Predictions
    head_features: Tensor
    descriptors: Descriptors
    located: Located

    @classmethod
    def of(cls, predictions: Predictions, head_features: Tensor, tokens: Tokens, codebook: Codebook) -> "Observed":
        located = codebook.locate(tokens)
        descriptors = Descriptors(tokens.embedding, _background_token(tokens, located))
        return cls(predictions, head_features, descriptors, located)

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor]) -> "Observed":
        return cls(Predictions(*tensors[:3]), tensors[3], Descriptors(*tensors[4:6]), Located(*tensors[6:]))

    @classmethod
    def joined(cls, parts: Sequence["Observed"], order: Tensor) -> "Observed":
        """Return the rows of all `parts`, in this order."""
        by_field = zip(*(part.tensors for part in parts), strict=True)
        return cls.from_tensors([torch.cat(tensors)[order] for tensors in by_field])

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.predictions, self.head_features, *self.descriptors, *self.located]


def head_to_watch(model: Model, images: int) -> LinearHead | None:
    """Return the head whose inputs to keep, which spares a repair one pass. Beyond a size, that is not worth it."""
    with suppress(InputError):  # such a model cannot be repaired
        head = linear_head(model)
        return head if images * head.weight.shape[1] <= MOST_KEPT else None
    return None


def read_tokens(
    run: Run, reader: TokenReader, task: Task, examples: Sequence[Example], batch_size: int, head: LinearHead | None
) -> tuple[Predictions, Tensor, Tokens]:
    """Keep all the tokens of these images, to learn cues from. The tensor holds the inputs of the `head`."""

    def read(pixels: Tensor) -> list[Tensor]:
        predictions, head_features, tokens = _read(reader, task, pixels, head)
        return [*predictions, head_features, *tokens]

    key = reader.key, task.key, bool(head)
    tensors = collect_several(run, reader.model, examples, batch_size, "Reading the images", read, key)
    return Predictions(*tensors[:3]), tensors[3], Tokens(*tensors[4:])


def observe(
    run: Run,
    reader: TokenReader,
    task: Task,
    codebook: Codebook,
    examples: Sequence[Example],
    batch_size: int,
    title: str,
    head: LinearHead | None = None,
) -> Observed:
    """Locate the cues that are already known. The tokens are not kept."""

    def read(pixels: Tensor) -> list[Tensor]:
        return Observed.of(*_read(reader, task, pixels, head), codebook).tensors

    key = reader.key, task.key, codebook.key, bool(head)
    return Observed.from_tensors(collect_several(run, reader.model, examples, batch_size, title, read, key))


def _read(
    reader: TokenReader, task: Task, pixels: Tensor, head: LinearHead | None
) -> tuple[Predictions, Tensor, Tokens]:
    with head.watching(len(pixels)) if head else nullcontext(lambda: torch.zeros(len(pixels), 0)) as head_features:
        model, (outputs, tokens) = reader.model, reader.with_outputs(pixels)
    if not outputs.isfinite().all():
        raise InputError(f"{model.name} returned NaN or infinity in {model.dtype}. Try --dtype float32.")
    return task.predictions(task.logits(outputs)), head_features(), tokens


def _background_token(tokens: Tokens, located: Located) -> Tensor:
    """Tokens that are nearer to the subject and the marks, or come from a later block, describe those."""
    covered = ((located.outlines == 1) | (located.regions == NO_REGION)).float()
    weights = F.normalize(1 - F.max_pool2d(covered, 5, 1, 2).flatten(1), p=1)
    return (weights[:, None] @ tokens.early.flatten(1, 2).float())[:, 0].half()
