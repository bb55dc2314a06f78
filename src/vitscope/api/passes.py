"""Passes of a model over many images that resume, and the keys that they are kept under."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitscope.data.checkpoints import Checkpoint
from vitscope.data.dataset import batches
from vitscope.data.example import Example
from vitscope.data.journal import digest
from vitscope.features.activations import data_key
from vitscope.models.model import Model
from vitscope.progress import progress_bar


def model_digest(model: Model) -> str:
    """Changes with the labels, the preprocessing, the precision or the weights, of which it samples every tensor."""
    parameters = (*model.module.parameters(), *(model.head.parameters() if model.head and not model.text else ()))
    samples = [parameter.flatten()[:: max(parameter.numel() // 61, 1)] for parameter in parameters]
    return digest(
        *filter(None, [model.key]),
        model.labels,
        str(model.preprocess),
        model.dtype,
        *samples,
        *getattr(model.head, "prompts", ()),
    )


def checkpoint_for(folder: Path | None, model: Model, examples: Sequence[Example], *settings: Any) -> Checkpoint:
    """For a pass of this model over these images."""
    return Checkpoint(folder, digest(model_digest(model), data_key(examples, model), *settings) if folder else "")


def predict(
    model: Model, examples: Sequence[Example], batch_size: int, title: str, progress: bool, folder: Path | None = None
) -> Tensor:
    """The outputs on each image. With a `folder`, a run that is stopped resumes."""
    checkpoint = checkpoint_for(folder, model, examples, "outputs", title)  # models may differ by a hook alone
    parts = checkpoint.read() or []
    rest = examples[sum(map(len, parts)) :]
    with progress_bar(title, len(rest), progress) as advance:
        for batch in batches(((example, example.read(model.preprocess)) for example in rest), batch_size):
            parts.append(model.predict(torch.stack([seen.pixels for _, seen in batch]), batch_size).cpu())
            checkpoint.keep(lambda: parts)
            advance(len(batch))
    return torch.cat(parts)
