"""Which values are black and white in an image of more than 8 bits.

The file's type or header says, unless a model has stored the levels of its own data. An image that does not suit those
levels is refused, and never rescaled. Only floats have two ranges, to 1 and to 255, and those between are refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from vitscope.errors import InputError

Levels = tuple[float, float]  # the values of black and white

MEASURED = "vitscope.measured"  # the key in `Image.info` for values that no mode of Pillow holds
_USUAL_WHITES = 1, 255, 4095, 65535
_OVERSHOOT = 0.5  # beyond white, as a share of the range
_UNDERSHOOT = 0.25
_LEAST_BYTES = 32  # floats that reach this are far from the range of 0 to 1
_DARK = 1 / 16  # twelve bits of sixteen
_FEW = 10  # one image in this many, or fewer, does not speak for a data set


class UnknownLevels(InputError):
    """Images would be nearly blank between their levels. `choices` are levels that may suit, in `Measured.numbers`."""

    def __init__(self, cause: str, *choices: Levels) -> None:
        super().__init__(f"{cause} Convert it to 8 bits.")
        self.cause, self.choices = cause, choices


@dataclass(frozen=True, eq=False)
class Measured:
    """The values of an image that is not an 8-bit photo, with what its file says about them.

    Attributes:
        values: (H, W) or (H, W, 3), in the file's units.
        levels: The range that the file's type or header implies.
        inverted: Whether the lowest value is white.
        windowed: The values from 0 to 1 through the file's own window, if it has one.
        padding: A mask of the pixels that are no part of the image.
        alpha: The opacity, from 0 to 255.
    """

    values: np.ndarray
    levels: Levels
    inverted: bool = False
    windowed: np.ndarray | None = None
    padding: np.ndarray | None = None
    alpha: np.ndarray | None = None

    @property
    def numbers(self) -> np.ndarray:
        """The values in the file's units, mirrored within its range if the lowest is white."""
        return sum(self.levels) - self.values if self.inverted else self.values

    @property
    def is_float(self) -> bool:
        return self.levels == (0, 1)

    @property
    def is_shares(self) -> bool:
        """Whether it holds floats from 0 to about 1."""
        return self.is_float and _holds(self.levels, self.extent)

    @property
    def is_bytes(self) -> bool:
        """Whether it holds floats from 0 to about 255."""
        return self.is_float and self.extent[1] >= _LEAST_BYTES and _holds((0, 255), self.extent)

    @cached_property
    def extent(self) -> Levels:
        """The lowest and the highest value, leaving out the padding and a thousandth of the pixels at each end."""
        inside = self.values if self.padding is None or self.padding.all() else self.values[~self.padding]
        values = inside[np.isfinite(inside)] if np.isfinite(inside).any() else np.zeros(1)
        strays = min(max(values.size // 1000, 3), (values.size - 1) // 2)
        ordered = np.partition(values, (strays, -strays - 1))
        return float(ordered[strays]), float(ordered[-strays - 1])

    @cached_property
    def peak(self) -> float:
        """The top of `extent`, or the highest value that fills 2×2 pixels: a small object does, and a hot pixel not."""
        values = np.where(np.isfinite(self.values), self.values, -np.inf)
        if self.padding is not None:
            values[self.padding] = -np.inf
        pairs = np.minimum(values[1:], values[:-1])
        return float(np.minimum(pairs[:, 1:], pairs[:, :-1]).max(initial=self.extent[1]))

    @property
    def is_dark(self) -> bool:
        """Whether it may have fewer bits than its type. An 8-bit image that was widened does not."""
        black, white = self.levels
        limit = black + _DARK * (white - black + 1)
        if self.is_float or self.extent[1] >= limit or self.peak >= limit:
            return False
        return bool((self.values % 257).any() and (self.values % 256).any())

    def photo(self, name: str, levels: Levels | None = None) -> Image.Image:
        """Return the image in 8 bits. `levels` replace the file's own, unless it has a window."""
        shown = self.windowed
        if shown is None:
            levels = levels or ((0, 255) if self.is_bytes else None)
            self._check(name, levels)
            black, white = levels or self.levels
            shown = (np.nan_to_num(self.values, posinf=0, neginf=0) - black) / (white - black)
        colours = (255 * (1 - shown if self.inverted else shown)).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(colours if self.alpha is None else np.dstack([colours, self.alpha]))

    def _check(self, name: str, levels: Levels | None) -> None:
        (low, high), (black, white) = self.extent, levels or self.levels
        if levels is None:
            is_blank = self.is_dark or not _holds(self.levels, self.extent)
        else:  # these settle a dark image, but not floats from 0 to 1 among integers
            is_blank = not _holds(levels, (low, max(high, white))) or (self.is_float and 0 < high <= 1 and white >= 255)
        if is_blank:
            likely = _levels_for(self.extent, self.is_float)
            mirror, owner = sum(self.levels), "its type has" if levels is None else "the model was fitted on"
            raise UnknownLevels(
                f"{name} has values from {low:g} to {high:g}, but {owner} a range of {black:g} to {white:g}.",
                *([self.levels] if levels is None and self.is_dark else []),  # it may just be a dim image
                (mirror - likely[1], mirror - likely[0]) if self.inverted else likely,
            )


class Survey(NamedTuple):
    """What a data set's levels need to know about one `Measured` image."""

    name: str
    levels: Levels
    extent: Levels
    peak: float
    is_dark: bool


def common_levels(images: Sequence[Survey]) -> Levels:
    """Return one range for a data set: the one that its files state, if that suits them.

    Raises:
        UnknownLevels: If nearly all the images are dark, and another is far brighter.
    """
    images = [image for image in images if image.peak > image.extent[0]] or images  # a blank image says nothing
    images = sorted(images, key=lambda image: image.peak, reverse=True)
    low, few = min(image.extent[0] for image in images), len(images) // _FEW
    dark, brightest = [image for image in images if image.is_dark], images[0]
    if len(images) - len(dark) <= few:
        levels = _levels_for((low, dark[0].peak), is_float=False)
        if not _holds(levels, (low, brightest.peak)):
            raise UnknownLevels(
                f"{brightest.name} has values up to {brightest.peak:g}, but {len(dark)} of the images stay within "
                f"{levels[1]:g} and would be nearly black beside it.",
                _levels_for((low, brightest.peak), is_float=False),
            )
        return levels
    extent = low, max(images[few].peak, *(image.extent[1] for image in images))
    stated = {image.levels for image in images}
    if len(stated) == 1 and _holds(brightest.levels, extent):
        return brightest.levels
    return _levels_for(extent, (0, 1) in stated)


def _holds(levels: Levels, extent: Levels) -> bool:
    black, white = levels
    below = _UNDERSHOOT * (min(white, extent[1]) - black)
    return extent[0] >= black - max(below, 0) and extent[1] <= white + _OVERSHOOT * (white - black)


def _levels_for(extent: Levels, is_float: bool) -> Levels:
    """Return the narrowest usual range that holds `extent`, or else `extent` itself."""
    for white in _USUAL_WHITES if is_float else _USUAL_WHITES[1:]:
        if _holds((0, white), extent) and (is_float or extent[1] <= white):
            return 0, white
    return extent[0], extent[1] if extent[1] > extent[0] else extent[0] + 1
