"""Keys for what a stored model is made from. They depend on neither the machine nor the files' places and dates."""

import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import torch
import xxhash

from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.models.model import Model
from vitscope.runs.config import Config
from vitscope.runs.keys import digest
from vitscope.runs.ownership import head

_SAMPLED = 32  # images whose contents are read
_BYTES = 2**20  # of each of their files
_NO_EFFECT = "batch_size", "keep_activations", "limit", "stream"  # the key of the images covers `limit`


def model_key(model: Model) -> str:
    """Unlike a fingerprint, it stays the same on another processor and with another release of the model's library."""
    tensors = [*model.module.parameters(), *([] if model.head is None else model.head.state_dict().values())]
    flat = (tensor.detach().cpu().contiguous().view(-1).view(torch.uint8) for tensor in tensors)
    weights = sorted(xxhash.xxh3_64_hexdigest(tensor.numpy().data) for tensor in flat)
    preprocess = model.preprocess
    view = preprocess.size, preprocess.resize, preprocess.fit, preprocess.resample, preprocess.mean, preprocess.std
    return digest(weights, model.provenance.change, model.labels, view)


def images_key(examples: Sequence[Example], preprocess: Preprocess) -> str:
    """It covers every label and every file's size, and the contents of some images."""
    sampled = range(0, len(examples), len(examples) // _SAMPLED + 1)

    def identity(index: int, example: Example) -> object:
        if isinstance(example.source, str | Path) and os.path.isfile(example.source):
            return os.path.getsize(example.source), index in sampled and digest(head(Path(example.source), _BYTES))
        return index in sampled and digest(example.read(preprocess).pixels)

    return digest([(str(each.label), each.group, identity(index, each)) for index, each in enumerate(examples)])


def settings_of(config: Config) -> dict[str, object]:
    """Return the options that decide which model a command makes."""
    return {entry.name: getattr(config, entry.name) for entry in fields(config) if entry.name not in _NO_EFFECT}
