"""Running a model over many images in a way that resumes after an interruption."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor

from vitscope.data.dataset import read_batches, readers
from vitscope.data.example import Example
from vitscope.data.image_keys import images_stamp, quick_stamp
from vitscope.data.preprocess import Preprocess
from vitscope.models.model import Model
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.run import Run
from vitscope.runs.workers import WORKERS


def checkpoint_for(run: Run, model: Model, examples: Sequence[Example], *settings: Any) -> Checkpoint:
    """Return the checkpoint for a pass of this model over these images."""
    if not run.folder:
        return Checkpoint(None)
    return run.checkpoint(model.fingerprint(), images_stamp(examples, model.preprocess, run.progress), *settings)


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
    """Like `collect`, for a `read` that returns several tensors.

    Images without a quick stamp are not read ahead for a key. Their pixels are noted as they pass, and compared when a
    run resumes.
    """
    share = run.group.share(examples)
    checkpoint = Checkpoint(None)
    if run.folder:
        stamps = [quick_stamp(example) or example.name for example in examples]
        checkpoint = run.checkpoint(model.fingerprint(), stamps, "noted rows", title, key, run.group)
    noted, tensors = checkpoint.read() or (list[int](), [])
    del noted[_count_unchanged(run, share, model.preprocess, noted) :]
    remaining = share[len(noted) :]
    with run.bar(title, len(remaining)) as advance:
        for batch, _, pixels in read_batches(remaining, model.preprocess, batch_size):
            parts = read(pixels)
            # Allocate everything at once: small allocations between the model's large ones would fragment the heap.
            tensors = tensors or [torch.zeros(len(share), *part.shape[1:], dtype=part.dtype) for part in parts]
            for tensor, part in zip(tensors, parts, strict=True):
                assert len(part) == len(batch), "a single row would be taken for that of every image"
                tensor[len(noted) : len(noted) + len(batch)] = part
            noted.extend(map(_checksum, pixels))
            checkpoint.keep(partial(tuple, (noted, tensors)), now=len(noted) == len(share))
            advance(len(batch))
    if run.group.size == 1:
        return tensors
    shares: list[list[Tensor]] = list(filter(None, run.group.gather(tensors)))
    return [torch.cat(parts) for parts in zip(*shares, strict=True)]


def _count_unchanged(run: Run, examples: Sequence[Example], preprocess: Preprocess, noted: Sequence[int]) -> int:
    """How many of the first images still have the pixels that were noted of them."""
    places = [place for place in range(len(noted)) if quick_stamp(examples[place]) is None]
    if not places:
        return len(noted)
    with run.bar("Checking the earlier work", len(places)) as advance:
        for place, read in zip(places, readers((examples[at] for at in places), preprocess, WORKERS), strict=True):
            if _checksum(read().pixels) != noted[place]:
                return place
            advance(1)
    return len(noted)


def _checksum(pixels: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(pixels.contiguous().numpy().data)
