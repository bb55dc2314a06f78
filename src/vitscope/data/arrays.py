"""Inputs other than 8-bit photos: arrays with any number of bands, volumes and video.

8-bit values are divided by 255, like a photo's. All others are used as they are stored, so the mean and the std must be
in the same units.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscope.data.images import read_image
from vitscope.data.preprocess import Preprocess, as_colours
from vitscope.errors import InputError, first_line
from vitscope.extras import require

MOST_DEVIATIONS = 50  # standard deviations from the mean; values beyond it must be in other units


def is_array(source: Any, preprocess: Preprocess) -> bool:
    """Whether `source` is to be read as numbers, and not as a photo."""
    if preprocess.frames or preprocess.channels not in (1, 3):
        return True
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npy"


def read_array(source: Any, preprocess: Preprocess) -> tuple[Tensor, Image.Image | None]:
    """Return the model's pixels and, for a 2-D image, a photo of the same size to display."""
    name = str(source) if isinstance(source, str | os.PathLike) else "The array"
    stored = stored_values(source)
    values = _as_frames(stored, preprocess, name) / (255 if stored.dtype == np.uint8 else 1)
    if not values.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity. Fill those values first.")
    bands = [[np.array(preprocess.view(Image.fromarray(band.numpy()))) for band in frame] for frame in values]
    pixels = preprocess.from_unit(torch.from_numpy(np.concatenate(bands, axis=1)))
    is_unscaled = set(preprocess.mean) == {0} and set(preprocess.std) == {1}
    in_unit_range = values.min() > -0.01 and values.max() < 1.01
    if not preprocess.has_user_normalisation and (
        pixels.abs().max() > MOST_DEVIATIONS or not (is_unscaled or in_unit_range)
    ):
        raise InputError(
            f"{name} has values from {values.min():.4g} to {values.max():.4g}, which do not suit the model's "
            "normalisation. Give --mean and --std in the file's units; 0 and 1 leave it as it is."
        )
    if preprocess.frames:
        return pixels, None
    return pixels, Image.fromarray((255 * as_colours(values[0]).clamp(0, 1)).byte().permute(1, 2, 0).numpy())


def read_volume_mask(source: Any, preprocess: Preprocess) -> Tensor:
    """Return a volume's mask, with the same frames and geometry as `read_array`. Non-zero means inside."""
    frames = _as_frames(stored_values(source), replace(preprocess, mean=(0,), std=(1,)), str(source))
    masks = (Image.fromarray((frame[0] != 0).byte().numpy()) for frame in frames)
    return torch.from_numpy(np.concatenate([np.asarray(preprocess.view_mask(mask)) for mask in masks]))


def stored_values(source: Any) -> np.ndarray:
    if not isinstance(source, str | os.PathLike):
        return np.asarray(source)
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    suffix, purpose = Path(path.name.lower().removesuffix(".gz")).suffix, f"Reading {path} as bands or frames"
    try:
        if suffix == ".npy":
            return np.asarray(np.load(path))
        if suffix == ".nii":  # it stores columns first
            return np.asarray(require("nibabel", "volumes", purpose).load(path).dataobj).T
        if suffix in (".dcm", ".dicom"):
            pydicom = require("pydicom", "formats", purpose)
            stored = pydicom.dcmread(path)
            return np.asarray(pydicom.pixels.apply_modality_lut(stored.pixel_array, stored))
        return np.asarray(require("imageio.v3", "volumes", purpose).imread(path))
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each format's decoder fails in ways of its own
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save it as .npy or TIFF.") from error


def _as_frames(stored: np.ndarray, preprocess: Preprocess, name: str) -> Tensor:
    """Return float (frames, channels, H, W).

    The channel axis is recognised by its length, and the last is tried first.
    """
    channels, axes = preprocess.channels, 3 if preprocess.frames else 2
    if (
        stored.dtype == np.uint8
        and stored.ndim == axes + 1
        and stored.shape[-1] in {1, 3, 4} - {channels}
        and channels < 4
    ):
        photos = [read_image(frame) for frame in (stored if preprocess.frames else [stored])]
        converted = np.stack(
            [np.atleast_3d(np.array(photo.convert("L" if channels == 1 else "RGB"))) for photo in photos]
        )
        stored = converted if preprocess.frames else converted[0]
    if stored.ndim == axes and channels in (1, 3):
        stored = np.broadcast_to(stored[..., None], (*stored.shape, channels))
    places = [axis for axis in (axes, *range(axes - 1)) if stored.ndim == axes + 1 and stored.shape[axis] == channels]
    if not places or not stored.size or stored.dtype.kind not in "biuf":
        wanted = f"({'frames, ' * bool(preprocess.frames)}height, width, {channels})"
        raise InputError(
            f"{name} has the shape {stored.shape}, but the model takes numbers as {wanted}. "
            "Give an array of that shape."
        )
    values = np.moveaxis(stored, places[0], -3)
    chosen = (
        values[np.linspace(0, len(values) - 1, preprocess.frames).round().astype(int)] if axes == 3 else values[None]
    )
    return torch.from_numpy(chosen.astype(np.float32))
