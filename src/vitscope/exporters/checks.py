"""Checking that an export, opened by its own library, has the model's outputs, preprocessing and labels."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscope import data
from vitscope.data.images import read_image
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.exporters.base import Reloaded, SourceModel, Unsupported
from vitscope.exporters.sparse_layers import has_sparse_layers

PHOTO = Path(data.__file__).parent / "samples/chelsea.png"
BATCH_SIZES = (1, 3)
OUTPUT_TOLERANCE = 1e-3  # as a share of the largest output
SPARSE_TOLERANCE = 1e-2  # rounding can swap two features that tie for the last place in the top k
PIXEL_TOLERANCE = 2.5  # in intensity levels out of 255: Pillow and torchvision round a resized pixel differently


class Differences(NamedTuple):
    outputs: float
    pixels: float | None  # None if the model takes no photos


@torch.no_grad()
def check(source: SourceModel, preprocess: Preprocess, reloaded: Reloaded) -> Differences:
    """Return the largest differences from the model, or raise `Unsupported` if one is too large."""
    if reloaded.labels != source.labels:
        raise Unsupported("the export has different labels when it is read back")
    takes_photos = preprocess.channels in (1, 3) and not preprocess.in_file_units
    pixels, pixel_error = _on_photo(preprocess, reloaded) if takes_photos else (source.noise()[0], None)
    images = torch.stack([pixels, pixels.flip(1), pixels.flip(0, 2)])
    expected = source.predict(images)
    if not expected.isfinite().all():
        raise InputError(f"{source.name} gives NaN or infinity on a photo, so no export can match. Check its weights.")
    tolerance = SPARSE_TOLERANCE if has_sparse_layers(source.network) else OUTPUT_TOLERANCE
    errors = []
    for size in BATCH_SIZES:
        outputs = reloaded.predict(images[:size])
        if outputs.shape != expected[:size].shape:
            raise Unsupported(f"the export gives outputs of shape {tuple(outputs.shape)} on a batch of {size}")
        if not outputs.isfinite().all():
            raise Unsupported("the export gives NaN or infinity")
        errors.append(((outputs - expected[:size]).abs().max() / expected.abs().max().clamp_min(1e-12)).item())
        if not errors[-1] <= tolerance:
            raise Unsupported(f"the export's outputs are off by {errors[-1]:.2%} on a batch of {size}")
    return Differences(max(errors), pixel_error)


def _on_photo(preprocess: Preprocess, reloaded: Reloaded) -> tuple[Tensor, float]:
    """Return a preprocessed photo, and the largest difference that the saved preprocessing makes to it."""
    with Image.open(PHOTO) as file:
        photo = file.convert("RGB")
    if preprocess.levels:  # a file of the kind that the model was fitted on
        black, white = preprocess.levels
        photo = Image.fromarray(black + np.asarray(photo.convert("F")) * ((white - black) / 255))
    pixels, exported = preprocess(read_image(photo, preprocess.levels)), reloaded.preprocess(photo)
    if exported.shape != pixels.shape:
        raise Unsupported("the saved preprocessing gives an image of a different size")
    error = ((exported - pixels).abs().amax((1, 2)) * torch.tensor(preprocess.std)).max().item() * 255
    if not error <= PIXEL_TOLERANCE:
        raise Unsupported(f"the saved preprocessing is off by {error:.0f} of 255 intensity levels on a photo")
    return pixels, error
