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

from vitscope.data.array_files import Grid, evenly_spaced, read_mask, read_stored
from vitscope.data.images import check_pixels, name_of, read_image
from vitscope.data.levels import Measured, UnknownLevels
from vitscope.data.preprocess import Preprocess, as_colours
from vitscope.errors import InputError

MOST_DEVIATIONS = 50  # standard deviations from the mean; values beyond it must be in other units
_MOST_FOR_SHARES = 10  # a mean or a std above this cannot be meant for values from 0 to 1
_MOST_FOR_MEDIAN = 10  # standard deviations above the mean
_MOST_MEASURED = 10_000  # bone in CT and clouds in reflectance stay below this, however far from the mean they are


def is_array(source: Any, preprocess: Preprocess) -> bool:
    """Whether `source` is to be read as numbers, and not as a picture."""
    if preprocess.frames or preprocess.channels not in (1, 3):
        return True
    if isinstance(source, np.ndarray):
        return source.dtype != np.uint8 and preprocess.in_file_units
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npy"


def is_taken_as_stored(deep: Measured, preprocess: Preprocess) -> bool:
    """Whether the user's mean and std apply to a picture's own values, as they would to an array's."""
    has_plain_floats = deep.is_float and preprocess.levels in (None, (0, 1))
    has_plain_floats &= _is_unscaled(preprocess) or not deep.is_bytes
    return preprocess.in_file_units or (has_plain_floats and preprocess.has_user_normalisation)


def read_array(source: Any, preprocess: Preprocess) -> tuple[Tensor, Image.Image | None, Grid | None]:
    """Return the model's pixels, with a photo to display for a 2-D image, or the grid of a volume."""
    stored, name = read_stored(source, preprocess.frames), name_of(source)
    pixels, photo = from_numbers(stored.values, preprocess, name)
    if not preprocess.frames:
        return pixels, photo, None
    return pixels, None, stored.grid(_channels_first(stored.values, preprocess, name))


def from_numbers(stored: np.ndarray, preprocess: Preprocess, name: str) -> tuple[Tensor, Image.Image | None]:
    """Return the model's pixels and, for a 2-D image, a photo of the same size to display."""
    values = _as_frames(stored, preprocess, name)
    if stored.dtype == np.uint8:
        check_eight_bit_units(name, preprocess)
        values = values / 255
    if not values.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity. Fill those values first.")
    bands = [[np.array(preprocess.view(Image.fromarray(band.numpy()))) for band in frame] for frame in values]
    pixels = preprocess.from_unit(torch.from_numpy(np.concatenate(bands, axis=1)))
    if not _suits(values, pixels, preprocess):
        raise InputError(
            f"{name} has values from {values.min():.4g} to {values.max():.4g}, which do not suit the model's "
            "normalisation. Give --mean and --std in the file's units; 0 and 1 leave it as it is."
        )
    _check_median(values, pixels, preprocess, name)
    if preprocess.frames:
        return pixels, None
    return pixels, Image.fromarray((255 * as_colours(values[0]).clamp(0, 1)).byte().permute(1, 2, 0).numpy())


def _is_unscaled(preprocess: Preprocess) -> bool:
    return set(preprocess.mean) == {0} and set(preprocess.std) == {1}


def _suits(values: Tensor, pixels: Tensor, preprocess: Preprocess) -> bool:
    """Whether the normalisation can be meant for these values."""
    is_unscaled = _is_unscaled(preprocess)
    in_unit_range = bool(values.min() > -0.01 and values.max() < 1.01)
    if not preprocess.has_user_normalisation:
        return bool(pixels.abs().max() <= MOST_DEVIATIONS) and (is_unscaled or in_unit_range)
    if is_unscaled or in_unit_range or preprocess.in_file_units:
        return True
    return bool((pixels.abs() > MOST_DEVIATIONS).float().mean() < 0.1)


def _check_median(values: Tensor, pixels: Tensor, preprocess: Preprocess, name: str) -> None:
    """Raise if a grey or colour image has more bits than the user's mean and std were meant for."""
    if not preprocess.in_file_units or preprocess.channels > 3 or values.max() <= _MOST_MEASURED:
        return
    if values.median() > _MOST_MEASURED and pixels.median() > _MOST_FOR_MEDIAN:
        raise InputError(
            f"{name} has a median of {values.median():g}, which is {pixels.median():.0f} standard deviations above "
            "--mean. Give a --mean and --std that suit all your files; those for 12 bits must be 16 times as large."
        )


def units_advice(error: UnknownLevels, preprocess: Preprocess) -> str:
    """Return the end of a refusal, with the flags for each range that the files may have."""
    choices = (
        f"{black:g} is black and {white:g} is white, they are {preprocess.normalisation_flags(black, white)}"
        for black, white in error.choices
    )
    return f"give --mean and --std in the file's units. If {' and if '.join(choices)}"


def check_eight_bit_units(name: str, preprocess: Preprocess) -> None:
    """Raise if the user's mean and std would make any 8-bit image nearly constant."""
    if preprocess.in_file_units and max(*map(abs, preprocess.mean), *preprocess.std) > _MOST_FOR_SHARES:
        raise InputError(
            f"{name} has 8 bits and is read as values from 0 to 1, but --mean and --std are in other units. "
            f"Give files in those units, or for a scale of 255, give {preprocess.normalisation_flags(0, 1 / 255)}"
        )


def read_volume_mask(path: Path, preprocess: Preprocess, grid: Grid) -> Tensor:
    """Return the mask of the volume on `grid`, with the frames and the geometry of `read_array`. Non-zero is inside."""
    stored, grey = read_mask(path, preprocess.frames, grid), replace(preprocess, mean=(0,), std=(1,))
    shape = stored.grid(_channels_first(stored.values, grey, str(path))).shape
    if shape != grid.shape:
        raise InputError(f"The mask {path} has the shape {shape}, and its volume {grid.shape}. Save it in that shape.")
    masks = (Image.fromarray((frame[0] != 0).byte().numpy()) for frame in _as_frames(stored.values, grey, str(path)))
    return torch.from_numpy(np.concatenate([np.asarray(preprocess.view_mask(mask)) for mask in masks]))


def _as_frames(stored: np.ndarray, preprocess: Preprocess, name: str) -> Tensor:
    """Return float (frames, channels, H, W). No other frame of `stored` is read."""
    values = _channels_first(stored, preprocess, name)
    check_pixels(name, values.shape[-2] * values.shape[-1])
    chosen = values[evenly_spaced(len(values), preprocess.frames)] if preprocess.frames else values[None]
    if chosen.shape[1] != preprocess.channels:
        mode = "L" if preprocess.channels == 1 else "RGB"
        photos = [read_image(np.ascontiguousarray(frame.transpose(1, 2, 0))).convert(mode) for frame in chosen]
        chosen = np.stack([np.atleast_3d(np.array(photo)).transpose(2, 0, 1) for photo in photos])
    return torch.from_numpy(np.array(chosen, np.float32))


def _channels_first(stored: np.ndarray, preprocess: Preprocess, name: str) -> np.ndarray:
    """Return a view as ([frames,] channels, H, W). 8-bit grey or colour keeps its own channels.

    The channel axis is recognised by its length, and the last is tried first.
    """
    channels, axes = preprocess.channels, 3 if preprocess.frames else 2
    if stored.ndim == axes and channels in (1, 3):
        stored = np.broadcast_to(stored[..., None], (*stored.shape, channels))
    places = [axis for axis in (axes, *range(axes - 1)) if stored.ndim == axes + 1 and stored.shape[axis] == channels]
    if stored.dtype == np.uint8 and stored.ndim == axes + 1 and stored.shape[-1] in (1, 3, 4) and channels in (1, 3):
        places = [axes]
    if not places or not stored.size or stored.dtype.kind not in "biuf":
        wanted = f"({'frames, ' * bool(preprocess.frames)}height, width, {channels})"
        raise InputError(
            f"{name} has the shape {stored.shape}, but the model takes numbers as {wanted}. "
            "Give an array of that shape."
        )
    return np.moveaxis(stored, places[0], -3)
