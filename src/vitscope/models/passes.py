"""Running a model over many images in a way that resumes after an interruption."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vitscope.data.dataset import read_batches
from vitscope.data.example import Example
from vitscope.data.image_keys import images_stamp, with_sample_composed
from vitscope.models.model import Model
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.run import Run


def checkpoint_for(run: Run, model: Model, examples: Sequence[Example], *settings: Any) -> Checkpoint:
    """Return the checkpoint for a pass of this model over these images."""
    if not run.folder:
        return Checkpoint(None)
    return run.checkpoint(model.fingerprint(), images_stamp(examples, model.preprocess), *settings)


def predict(run: Run, model: Model, examples: Sequence[Example], batch_size: int, title: str) -> Tensor:
    """Return the model's outputs for each image."""
    return collect(run, model, examples, batch_size, title, lambda pixels: model.predict(pixels, batch_size))


def collect(
    run: Run,
    model: Model,
    examples: Sequence[Example],
    batch_size: int,
    title: str,
    read: Callable[[Tensor], Tensor],
    key: Any = None,
) -> Tensor:
    """Return a row for each image, on the CPU. The run's processes divide the images, and each gets all the rows.

    Args:
        read: Maps a batch of preprocessed pixels to its rows.
        key: Covers everything that `read` depends on, other than the model and the title.
    """
    return collect_several(run, model, examples, batch_size, title, lambda pixels: [read(pixels)], key)[0]


def collect_several(
    run: Run,
    model: Model,
    examples: Sequence[Example],
    batch_size: int,
    title: str,
    read: Callable[[Tensor], Sequence[Tensor]],
    key: Any = None,
) -> list[Tensor]:
    """Like `collect`, for a `read` that returns several tensors."""
    examples = with_sample_composed(examples, model.preprocess) if run.folder else examples
    share = run.group.share(examples)
    checkpoint = checkpoint_for(run, model, examples, "rows", title, key, run.group)
    done, tensors = checkpoint.read() or (0, [])
    with run.bar(title, len(share) - done) as advance:
        for batch, _, pixels in read_batches(share[done:], model.preprocess, batch_size):
            parts = read(pixels)
            # Allocate everything at once: small allocations between the model's large ones would fragment the heap.
            tensors = tensors or [torch.zeros(len(share), *part.shape[1:], dtype=part.dtype) for part in parts]
            for tensor, part in zip(tensors, parts, strict=True):
                assert len(part) == len(batch), "a single row would be taken for that of every image"
                tensor[done : done + len(batch)] = part
            done += len(batch)
            checkpoint.keep(partial(tuple, (done, tensors)), now=done == len(share))
            advance(len(batch))
    if run.group.size == 1:
        return tensors
    shares: list[list[Tensor]] = list(filter(None, run.group.gather(tensors)))
    return [torch.cat(parts) for parts in zip(*shares, strict=True)]
