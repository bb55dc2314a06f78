"""One image of a data set, with what is known about it. Files are read only when asked for."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscope.data.array_files import Grid
from vitscope.data.arrays import (
    check_eight_bit_units,
    from_numbers,
    is_array,
    is_taken_as_stored,
    read_array,
    read_volume_mask,
    units_advice,
)
from vitscope.data.dicom import WINDOWLESS
from vitscope.data.images import decode, is_url, measured, name_of, open_image, scaled_differently, to_rgb
from vitscope.data.levels import UnknownLevels
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError

T = TypeVar("T")
OUTSIDE, INSIDE, IGNORE = 0, 1, 2


class Input(NamedTuple):
    """A model's input, and the photo it came from (None if it arrived preprocessed, or has stacked `frames`)."""

    pixels: Tensor
    photo: Image.Image | None
    frames: int = 0
    grid: Grid | None = None  # of the volume that the frames were taken from

    def by_frame(self, stacked: Tensor) -> Tensor:
        """A map of the pixels, with an axis for the frames if there are any."""
        return stacked.unflatten(0, (self.frames, -1)) if self.frames else stacked


def prepare(source: Any, preprocess: Preprocess) -> Input:
    """Preprocess any image. A float tensor counts as preprocessed already."""
    if isinstance(source, Tensor) and source.is_floating_point():
        return _preprocessed(source, preprocess)
    source = source.cpu().numpy() if isinstance(source, Tensor) else source
    preprocess.check_known()
    if is_array(source, preprocess):
        pixels, photo, grid = read_array(source, preprocess)
        return Input(pixels, photo, preprocess.frames, grid)
    return _from_picture(open_image(source), name_of(source), preprocess)


def _from_picture(image: Image.Image, name: str, preprocess: Preprocess) -> Input:
    deep = measured(image)
    as_numbers = deep is not None and is_taken_as_stored(deep, preprocess)
    was_scaled = deep is not None and (preprocess.in_file_units or not deep.is_shares)
    if preprocess.stretched and (was_scaled if as_numbers else image.info.get(WINDOWLESS)):
        raise scaled_differently(name)
    if deep is None:
        check_eight_bit_units(name, preprocess)
    elif as_numbers:
        return Input(*from_numbers(deep.numbers, preprocess, name))
    try:
        photo = to_rgb(image, name, preprocess.levels)
    except UnknownLevels as error:
        raise InputError(f"{error.cause} Convert it to 8 bits, or {units_advice(error, preprocess)}") from error
    return Input(preprocess(photo), photo)


def _preprocessed(source: Tensor, preprocess: Preprocess) -> Input:
    channels, axes = preprocess.channels, 4 if preprocess.frames else 3
    pixels = (source[0] if source.ndim == axes + 1 and len(source) == 1 else source).detach().float().cpu()
    if preprocess.frames and pixels.shape[:2] == (preprocess.frames, channels):
        pixels = pixels.transpose(0, 1)
    if preprocess.frames and pixels.shape == preprocess.shape:  # stacked already
        pixels = pixels.unflatten(1, (preprocess.frames, -1))
    if pixels.ndim != axes or len(pixels) != channels:
        wanted = f"({channels}, {'frames, ' * bool(preprocess.frames)}H, W)"
        is_grey = pixels.ndim == axes and len(pixels) == 1
        other = " If your own module takes grey images too, load it with in_channels=1." if is_grey else ""
        raise InputError(
            f"A tensor of shape {tuple(source.shape)} is not an image for this model. Give {wanted}.{other}"
        )
    if not np.isfinite(pixels.numpy()).all():
        raise InputError("The image tensor holds NaN or infinity. Check its preprocessing.")
    return Input(pixels.flatten(1, -2), None, pixels.shape[1] if preprocess.frames else 0)


def plain_mask(image: Image.Image) -> np.ndarray:
    """Non-zero is inside, except in a trimap (values 1 to 3), where 2 is outside."""
    values = np.asarray(image)
    if values.ndim == 3:
        colours = values[..., : 3 if values.shape[2] > 2 else 1].max(axis=2)
        cut_out = image.mode.endswith("A") and values[..., -1].min() == 0
        values = values[..., -1] if cut_out else colours
    trimap = values.min() >= 1 and values.max() <= 3
    return (values != (2 if trimap else 0)).astype(np.uint8)


@dataclass(frozen=True)
class Region:
    """An object in a photo."""

    path: Path
    label: str | None = None
    imagenet_classes: tuple[int, ...] = ()  # candidates, of which the model's highest-scoring one is used
    decoder: Callable[[Image.Image], np.ndarray] = plain_mask

    def mask(self, model_input: Input, preprocess: Preprocess) -> Tensor:
        """OUTSIDE, INSIDE or IGNORE for each pixel of the model's input."""
        if model_input.frames:
            frames = model_input.by_frame(model_input.pixels[0])
            if model_input.grid is None:  # a preprocessed tensor, whose mask is neither resized nor cropped
                as_it_is = replace(preprocess, fit="native", multiple=1, frames=len(frames))
                return read_volume_mask(self.path, as_it_is, Grid(tuple(frames.shape)))
            return read_volume_mask(self.path, preprocess, model_input.grid)
        image = decode(self.path)
        size = (
            model_input.photo.size if model_input.photo else (model_input.pixels.shape[2], model_input.pixels.shape[1])
        )
        if image.size != size:
            raise InputError(
                f"The mask {self.path} is {image.width}×{image.height} and its image is {size[0]}×{size[1]}. "
                "Save the mask at the image's size."
            )
        mask = Image.fromarray(self.decoder(image))
        return torch.from_numpy(np.array(preprocess.view_mask(mask) if model_input.photo else mask))


@dataclass(frozen=True)
class Composed:
    """The source of an image that is made from others, such as a swap.

    `start` gets hold of those others. It returns a function that any thread may call for the preprocessed pixels.
    """

    start: Callable[[], Callable[[], Tensor]]

    def __call__(self) -> Tensor:
        return self.start()()


@dataclass(frozen=True)
class Embedded:
    """The source of an image that lies inside a larger file. `version` changes with that file, if it is known."""

    fetch: Callable[[], Any]
    version: Callable[[], str | None]

    def __call__(self) -> Any:
        return self.fetch()


@dataclass(frozen=True)
class Example:
    name: str
    source: Any  # anything `prepare` takes, or a function that returns it
    label: str | int | None = None
    group: str | None = None
    regions: tuple[Region, ...] = ()
    clean: Any = None  # the same image without one region, such as a mark; anything that `prepare` takes
    doubt: str | None = field(default=None, repr=False, compare=False)  # why no command may rely on the label

    @property
    def file(self) -> Path | None:
        """The file that holds the image, or None if the image is in memory or in a shard, or the file is gone."""
        return Path(self.source) if isinstance(self.source, str | os.PathLike) and os.path.isfile(self.source) else None

    def fetch(self) -> Any:
        """Return the image in a form that `prepare` takes, which may be its path."""
        return self.source() if callable(self.source) else self.source

    def read(self, preprocess: Preprocess) -> Input:
        return prepare(self.fetch(), preprocess)

    def reader(self, preprocess: Preprocess, photo: bool = True) -> Callable[[], Input]:
        """Return a function that any thread may call, which returns the input or raises its error."""

        def read() -> Input:
            image = self.read(preprocess)
            return image if photo else image._replace(photo=None)

        if isinstance(self.source, Composed):
            return partial(replace(self, source=self.source.start()).read, preprocess)
        return self.for_any_thread(read)

    def for_any_thread(self, read: Callable[[], T]) -> Callable[[], T]:
        """Make a function that reads this example safe for any thread.

        Any thread may read a file or an array. Other sources, such as a user's own data set, are read here and now.
        """
        if isinstance(self.source, str | os.PathLike | np.ndarray) and not is_url(self.source):
            return read
        outcome = Future[T]()
        try:
            outcome.set_result(read())
        except Exception as error:
            outcome.set_exception(error)
        return outcome.result

    def read_clean(self, model_input: Input, preprocess: Preprocess) -> Input:
        """Return the clean image, which must have the same size as the image itself."""
        clean = prepare(self.clean, preprocess)
        resized = clean.photo and model_input.photo and clean.photo.size != model_input.photo.size
        if resized or clean.pixels.shape != model_input.pixels.shape:
            raise InputError(f"{self.name} and its clean image differ in size. Save both at the same size.")
        return clean
