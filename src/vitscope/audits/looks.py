"""Looks: cues that have no place, because they affect the whole image. Each can be measured, and shifted by an edit.

A look is measured on the cells of one part of an image, such as its subject. Colours are (channels, height, width), in
shares of white.
"""

import io
import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.fft import dctn, idctn
from scipy.ndimage import uniform_filter

from vitscope.data.example import Input
from vitscope.data.preprocess import Preprocess

LookName = Literal["tone", "sharpness", "noise", "compression"]

BANDS = np.array([0.04, 0.08, 0.13, 0.2, 0.3, 0.71])  # their edges, in cycles per pixel
LEVEL = 1 / 255


class Picture:
    """An image as the looks read it. `grid` is the number of rows and columns of cells."""

    def __init__(self, image: Input, preprocess: Preprocess, grid: tuple[int, int]) -> None:
        self.image, self.preprocess, self.grid = image, preprocess, grid
        self.colours: np.ndarray = preprocess.to_unit(image.pixels).numpy()

    def cell_means(self, values: np.ndarray) -> np.ndarray:
        return F.adaptive_avg_pool2d(torch.from_numpy(values), self.grid).numpy()

    @cached_property
    def band_powers(self) -> np.ndarray:
        """The power in each band, of the grey values and of the colour, as (2, bands, rows, columns)."""
        spectra, numbers = map(_spectrum, _grey_and_colour(self.colours)), range(len(BANDS) - 1)
        powers = [[(_band(spectrum, number) ** 2).mean(0) for number in numbers] for spectrum in spectra]
        return self.cell_means(np.array(powers))

    @cached_property
    def is_exposed(self) -> np.ndarray:
        """Whether each cell shows anything. Pure black or white, such as the air around a scan, has no look."""
        grey = self.cell_means(self.colours).mean(0)
        return (np.abs(grey - 0.5) < 0.5 - 6 * LEVEL) | (not self.preprocess.is_of_photos)

    @cached_property
    def photo(self) -> Image.Image:
        """The image before it was resized, if that is known."""
        return self.image.photo if self.image.photo and not self.image.frames else self.as_seen

    @cached_property
    def compression(self) -> int:
        return Compression.step_of(self.photo)

    @cached_property
    def as_seen(self) -> Image.Image:
        return self.preprocess.restore(self.image.pixels)

    def colours_of(self, photo: Image.Image) -> np.ndarray:
        """Return the colours of an edited `photo`, as the model would see them."""
        seen = photo if self.photo is self.as_seen else self.preprocess.view(photo)
        return self.preprocess.to_unit(self.preprocess.normalise(seen)).numpy()


@lru_cache(4)
def _frequencies(shape: tuple[int, ...]) -> np.ndarray:
    """The frequency of each coefficient of a cosine transform, in cycles per pixel."""
    rows, columns = (np.arange(side) / (2 * side) for side in shape)
    frequencies: np.ndarray = np.hypot(rows[:, None], columns)
    return frequencies


@lru_cache(4)
def _band_masks(shape: tuple[int, ...]) -> list[np.ndarray]:
    """For each of the `BANDS`, the coefficients of a cosine transform that lie in it."""
    numbers = np.digitize(_frequencies(shape), BANDS)
    return [numbers == band for band in range(1, len(BANDS))]


def _spectrum(values: np.ndarray) -> np.ndarray:
    """The cosine transform of (channels, height, width)."""
    return np.asarray(dctn(values, axes=(1, 2)))


def _band(spectrum: np.ndarray, number: int) -> np.ndarray:
    """What one of the `BANDS` contributes to the values that have this spectrum."""
    return np.asarray(idctn(spectrum * _band_masks(spectrum.shape[1:])[number], axes=(1, 2)))


def _grey_and_colour(colours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    grey = colours.mean(0, keepdims=True)
    return grey, colours - grey


class Look(ABC):
    """A shift of its measurements by less than `least` is too small to matter."""

    name: LookName
    least: float

    @abstractmethod
    def measure(self, picture: Picture, cells: np.ndarray) -> np.ndarray:
        """Return a few numbers that describe the look of these cells."""

    @abstractmethod
    def shifted(self, picture: Picture, colours: np.ndarray, shift: np.ndarray, seed: int) -> np.ndarray:
        """Edit `colours`, which are the picture's, so that their measurements change by about `shift`."""

    @abstractmethod
    def adjective(self, shift: np.ndarray) -> str:
        """Say how an image differs after this shift, as in "darker"."""


class Tone(Look):
    """The brightness, how far each channel's lies from that, and the contrast.

    Photos vary far more in brightness than in colour, so a cast would be lost among the channels' own values. In a
    photo the numbers are ratios, so that an exposure changes a dark background by as much as a bright subject.
    """

    name, least = "tone", 2 * LEVEL
    BRIGHTNESS, CONTRAST = 0.4, 0.15  # they make a shift of either about as visible as that of a mid-grey value
    BLACK = 2 * LEVEL

    def measure(self, picture: Picture, cells: np.ndarray) -> np.ndarray:
        mean, square = (picture.cell_means(picture.colours**power)[:, cells].mean(1) for power in (1, 2))
        spread = np.log(np.abs(square - mean**2) + (4 * LEVEL) ** 2) / 2
        if picture.preprocess.is_of_photos:
            logarithm = np.log(mean.clip(min=0) + self.BLACK)
            mean, spread = self.BRIGHTNESS * logarithm, spread - logarithm
        return np.array([mean.mean(), *(mean - mean.mean()), self.CONTRAST * spread.mean()])

    def shifted(self, picture: Picture, colours: np.ndarray, shift: np.ndarray, seed: int) -> np.ndarray:
        brightness, contrast = shift[0] + shift[1:-1, None, None], shift[-1]
        if picture.preprocess.is_of_photos:
            colours = (colours + self.BLACK) * np.exp(brightness / self.BRIGHTNESS) - self.BLACK
        else:
            colours = colours + brightness
        mean = colours.mean((1, 2), keepdims=True)
        return np.asarray((colours - mean) * np.exp(np.clip(contrast / self.CONTRAST, -1, 1)) + mean)

    def adjective(self, shift: np.ndarray) -> str:
        brightness, *channels, contrast = shift.tolist()
        sizes = {
            "brighter" if brightness > 0 else "darker": abs(brightness),
            "higher in contrast" if contrast > 0 else "lower in contrast": abs(contrast),
        }
        if len(channels) == 3:
            red, green, blue = (1.5 * channel for channel in channels)
            sizes |= {"redder": red, "greener": green, "bluer": blue}
            sizes |= {"more cyan": -red, "more purple": -green, "more yellow": -blue}
        return max(sizes, key=sizes.__getitem__)


class Sharpness(Look):
    """The logarithm of each finer band's amplitude, relative to the coarsest band's, and without the noise."""

    name, least = "sharpness", 0.08
    MOST_GAIN = 2.0  # more would not bring back what a blur has removed, and would ruin a sharp image

    def measure(self, picture: Picture, cells: np.ndarray) -> np.ndarray:
        powers = picture.band_powers[0][:, cells]
        signal = (powers.mean(1) - np.quantile(powers, 0.3, axis=1)).clip(min=0) + (0.1 * LEVEL) ** 2
        return np.asarray(np.log(signal[1:] / signal[0]) / 2)

    def shifted(self, picture: Picture, colours: np.ndarray, shift: np.ndarray, seed: int) -> np.ndarray:
        centres = np.sqrt(BANDS[:-1] * np.minimum(BANDS[1:], 0.5))
        gains = np.exp(np.interp(_frequencies(colours.shape[1:]), centres, [0, *shift])).clip(max=self.MOST_GAIN)
        return np.asarray(idctn(_spectrum(colours) * gains, axes=(1, 2)))

    def adjective(self, shift: np.ndarray) -> str:
        return "sharper" if shift.mean() > 0 else "blurrier"


class Noise(Look):
    """The power of each finer band in the smoothest cells, in grey and then in colour."""

    name, least = "noise", LEVEL**2
    SMOOTHEST = 0.25  # of the cells

    def measure(self, picture: Picture, cells: np.ndarray) -> np.ndarray:
        powers = picture.band_powers[:, :, cells]
        smoothest = powers[0, :2].sum(0).argsort()[: math.ceil(self.SMOOTHEST * powers.shape[2])]
        return np.asarray(np.median(powers[:, 1:, smoothest], axis=2).flatten())

    def shifted(self, picture: Picture, colours: np.ndarray, shift: np.ndarray, seed: int) -> np.ndarray:
        grains = _grey_and_colour(np.random.default_rng(seed).standard_normal(colours.shape, np.float32))
        for part, grain, changes in zip(_grey_and_colour(colours), grains, np.split(shift, 2), strict=True):
            of_part, of_grain = _spectrum(part), _spectrum(grain)
            for number, change in enumerate(changes, start=1):
                if change > 0 and (noise := _band(of_grain, number)).any():
                    colours = colours + noise * np.sqrt(change) / noise.std()
                elif change < 0:  # as in a Wiener filter, a band is removed where it is hardly stronger than the noise
                    band = _band(of_part, number)
                    noisy_share = -2 * change / (uniform_filter(band**2, (len(band), 7, 7)) + 1e-12)
                    colours = colours - band * noisy_share.clip(0, 1)
        return colours

    def adjective(self, shift: np.ndarray) -> str:
        return "noisier" if shift.sum() > 0 else "smoother"


class Compression(Look):
    """The place in `QUALITIES` of the JPEG compression that would give the photo blocks as strong as those it has."""

    name, least = "compression", 1.0
    QUALITIES = 100, 90, 75, 60, 50, 40, 30, 25, 20, 16, 13, 10, 8, 6
    SIDE = 192  # of the middle part that is measured, before the photo is resized

    def measure(self, picture: Picture, cells: np.ndarray) -> np.ndarray:
        return np.array([float(picture.compression)])

    def shifted(self, picture: Picture, colours: np.ndarray, shift: np.ndarray, seed: int) -> np.ndarray:
        photo = picture.photo
        if shift[0] > 0:
            edited = _as_jpeg(
                photo, self.QUALITIES[min(round(picture.compression + shift[0]), len(self.QUALITIES) - 1)]
            )
        else:  # compressing again on shifted grids, and averaging, removes the blocks (Nosratinia)
            shifted = [_as_jpeg(photo, self.QUALITIES[picture.compression], offset) for offset in (1, 3, 5, 7)]
            edited = Image.fromarray(np.array(shifted).mean(0, np.float32).round().astype(np.uint8))
        return np.asarray(colours + picture.colours_of(edited) - picture.colours_of(photo))

    def adjective(self, shift: np.ndarray) -> str:
        return "more compressed" if shift[0] > 0 else "less compressed"

    @classmethod
    def step_of(cls, photo: Image.Image) -> int:
        """Compress the photo between the lines of its own grid, until the new lines are as strong as those."""
        left, top = (max(side - cls.SIDE, 0) // 32 * 16 for side in photo.size)
        middle = photo.crop((left, top, min(left + cls.SIDE, photo.width), min(top + cls.SIDE, photo.height)))

        def is_reached(quality: int) -> bool:
            return _grid_strength(_as_jpeg(middle, quality, offset=4), offset=4) > strength - 0.08

        strength = _grid_strength(middle, offset=0)
        return bisect_left(cls.QUALITIES[:-1], True, key=is_reached) if strength > 0.08 else 0


def _grid_strength(photo: Image.Image, offset: int) -> float:
    """The logarithm of how much larger the steps between pixels are on JPEG's grid than beside it."""
    grey, ratios = np.asarray(photo.convert("L"), np.float32), []
    for values in (grey, grey.T):
        steps = np.abs(np.diff(values)).clip(max=12).mean(0) + 0.05
        phases = (np.arange(len(steps)) + 1 + offset) % 8
        ratios.append(steps[phases == 0].mean() / steps[phases % 4 != 0].mean())
    return float(np.log(ratios).mean())


def _as_jpeg(photo: Image.Image, quality: int, offset: int = 0) -> Image.Image:
    """Return the photo after JPEG compression, on a grid that is moved by `offset` pixels."""
    padded = np.pad(np.asarray(photo.convert("RGB")), ((offset, 0), (offset, 0), (0, 0)), "edge")
    Image.fromarray(padded).save(content := io.BytesIO(), "jpeg", quality=quality)
    return Image.open(content).crop((offset, offset, photo.width + offset, photo.height + offset))


LOOKS: tuple[Look, ...] = Tone(), Sharpness(), Noise(), Compression()
