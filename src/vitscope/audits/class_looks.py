"""How the looks of two classes differ, and giving an image the look of another class.

An image keeps its rank: one that is darker than most of its own class becomes as much darker than most of the other.
So classes with the same look get hardly any edit, however much their images vary.

A red subject or a blue background is no colour cast. A look is therefore measured on the subject and on the background
separately, and only the difference that both have in common is swapped.

A blur removes noise along with the detail. Where the classes differ in that way, the two are swapped as one look.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from vitscope.audits.cue_maps import LEAST_BACKGROUND, SCENE, Layout, Pattern
from vitscope.audits.looks import LOOKS, Picture
from vitscope.audits.originals import Originals
from vitscope.data.example import Input
from vitscope.data.preprocess import Preprocess
from vitscope.runs.workers import in_workers

MEASURED = 64  # the number of images that stand for a class
RANKS = 0.1, 0.9  # beyond these, the quantiles of so few images are mostly noise
LEVEL = 0.05  # at which two classes must differ in a measurement, for it to be shifted
MOST_CLASSES = 8  # the number of classes that are compared to describe a cue
LEAST_OF_A_CLASS = 10  # images
BLUR = np.log(2)  # the difference in the finest detail from which a blur explains a difference in noise
_NUMBERS = {look.name: number for number, look in enumerate(LOOKS)}
SHARPNESS, NOISE, COMPRESSION = _NUMBERS["sharpness"], _NUMBERS["noise"], _NUMBERS["compression"]


class _Comparison(NamedTuple):
    """The measurements of two classes, as (images, numbers).

    Attributes:
        differs: Whether the classes differ in each number.
        separation: How well the best number tells them apart, from 0 for not at all to 1 for in every image.
    """

    before: np.ndarray
    after: np.ndarray
    differs: np.ndarray
    separation: float


def largest_classes(classes: np.ndarray) -> list[int]:
    present, counts = np.unique(classes, return_counts=True)
    largest: list[int] = present[np.argsort(-counts, kind="stable")[:MOST_CLASSES]].tolist()
    return largest


def look_patterns(preprocess: Preprocess) -> list[Pattern]:
    """Only photos can be compressed."""
    return [Pattern("look", number) for number in range(len(LOOKS)) if number != COMPRESSION or preprocess.is_of_photos]


class ClassLooks:
    """The looks of the images. Each is measured once, when it is first needed. Only `edited` is for any thread."""

    def __init__(self, layout: Layout, originals: Originals, classes: np.ndarray) -> None:
        self._examples, self._preprocess, self._classes = originals.examples, originals.preprocess, classes
        self._parts = layout.subject_cells & ~layout.cells(layout.stickers - layout.subject), layout.cells([SCENE])
        self._measured = originals.looks
        self._tables: dict[tuple[int, int], np.ndarray] = {}
        self._compared: dict[tuple[int, int, int], dict[int, _Comparison]] = {}

    @property
    def patterns(self) -> list[Pattern]:
        """The looks that are cues of their own."""
        patterns = look_patterns(self._preprocess)
        return [pattern for pattern in patterns if pattern.number != NOISE or not self.noise_follows_blur]

    @cached_property
    def noise_follows_blur(self) -> bool:
        """Whether, of the two classes that differ most in noise, the one with less is also much blurrier."""
        pair = max(self._class_pairs, key=lambda pair: abs(self.shift(NOISE, *pair).sum()))
        return bool(np.sign(self.shift(NOISE, *pair).sum()) * self.shift(SHARPNESS, *pair)[-1] > BLUR)

    @property
    def _class_pairs(self) -> list[tuple[int, int]]:
        """Two small classes may differ in anything by chance, so they are compared only if there are no others."""
        largest, sizes = largest_classes(self._classes), np.bincount(self._classes)
        return list(combinations([*largest[:2], *(each for each in largest[2:] if sizes[each] >= LEAST_OF_A_CLASS)], 2))

    def separation(self, look: int) -> float:
        """How well a look tells two classes apart, from 0 to 1, in the part of the images in which it does so least."""
        by_pair = (self._comparisons(look, *pair).values() for pair in self._class_pairs)
        return max(min((part.separation for part in parts), default=0.0) for parts in by_pair)

    def of_image(self, look: int, image: int) -> np.ndarray:
        """Return the measurements of the subject and of the background. Those of a part that is too small are NaN."""
        if self._key(image) not in self._measured:
            self.measure_ahead([image])
        return self._measured[self._key(image)][look]

    def measure_ahead(self, images: Iterable[int]) -> None:
        """Measure images that will soon be needed, in several threads."""
        new = {image for image in images if self._key(image) not in self._measured}
        started = ((image, self._examples[image].reader(self._preprocess)) for image in new)
        for (image, _), measuring in in_workers(lambda pair: self._measure(*pair), started):
            self._measured[self._key(image)] = measuring.result()

    def _key(self, image: int) -> tuple[int, bytes]:
        return image, b"".join(cells[image].tobytes() for cells in self._parts)

    def _measure(self, image: int, read: Callable[[], Input]) -> dict[int, np.ndarray]:
        picture = self._picture(read())
        parts = [cells[image] & picture.is_exposed for cells in self._parts]
        usable = np.array([[cells.mean() >= LEAST_BACKGROUND / 2] for cells in parts])
        parts = [cells if cells.any() else ~cells for cells in parts]
        return {
            number: np.where(usable, [LOOKS[number].measure(picture, cells) for cells in parts], np.nan)
            for _, number in look_patterns(self._preprocess)
        }

    def shift(self, look: int, source: int, target: int, image: int | None = None) -> np.ndarray:
        """Return what takes an image, or else a typical one, from the `source` class's look to the `target` class's."""
        compared = self._comparisons(look, source, target)
        shifts = [np.zeros(self._table(look, source).shape[2])]
        for part, (before, after, differs, _) in compared.items():
            values = np.full(len(differs), np.nan) if image is None else self.of_image(look, image)[part]
            ranks = np.where(np.isnan(values), 0.5, (before < values).mean(0)).clip(*RANKS)
            shifts.append(differs * np.diagonal(np.quantile(after, ranks, axis=0) - np.quantile(before, ranks, axis=0)))
        # The median of 0 and two shifts is the smaller one if they have the same sign, and 0 otherwise.
        return np.asarray(np.median(shifts, axis=0) if len(compared) == 2 else shifts[-1])

    def _comparisons(self, look: int, source: int, target: int) -> dict[int, _Comparison]:
        """Compare two classes in each part that most images of both have."""
        if (look, source, target) not in self._compared:
            first, second = self._table(look, source), self._table(look, target)
            compared = {}
            for part in range(len(self._parts)):
                before, after = (table[~np.isnan(table[:, part, 0]), part] for table in (first, second))
                if 2 * len(before) >= len(first) and 2 * len(after) >= len(second):
                    test = mannwhitneyu(before, after, method="asymptotic")
                    separation = np.abs(2 * test.statistic / (len(before) * len(after)) - 1).max()
                    compared[part] = _Comparison(before, after, test.pvalue < LEVEL, float(separation))
            self._compared[look, source, target] = compared
        return self._compared[look, source, target]

    def shifts(self, looks: Sequence[int], image: int, donor: int) -> dict[int, np.ndarray]:
        """Return the shifts that give an image the looks of the donor's class, without those too small to matter."""
        source, target = self._classes[[image, donor]].tolist()
        if SHARPNESS in looks and self.noise_follows_blur:
            looks = [*looks, NOISE]
        shifts = {look: self.shift(look, source, target, image) for look in looks if source != target}
        return {look: shift for look, shift in shifts.items() if np.abs(shift).max() >= LOOKS[look].least}

    def edited(self, image: Input, pixels: Tensor, shifts: dict[int, np.ndarray], seed: int) -> Tensor:
        """Apply `shifts` to `pixels`, which are those of the image after any other swap.

        Only a shift of the compression reads the `image`'s photo.
        """
        picture, colours = self._picture(image), self._preprocess.to_unit(pixels).numpy()
        for look in sorted(shifts):
            colours = LOOKS[look].shifted(picture, colours, shifts[look], seed)
        if self._preprocess.is_of_photos:  # a model may notice the steps of 8 bits, above all in a blurred image
            colours = (255 * colours.clip(0, 1)).round() / 255
        return self._preprocess.from_unit(torch.from_numpy(colours).float())

    def _picture(self, image: Input) -> Picture:
        return Picture(image, self._preprocess, self._parts[0].shape[1:])

    def _table(self, look: int, label: int) -> np.ndarray:
        """The measurements of some images of a class, as (images, parts, numbers)."""
        if (look, label) not in self._tables:
            members = np.random.default_rng(0).permutation(np.flatnonzero(self._classes == label))[:MEASURED]
            self.measure_ahead(members.tolist())
            self._tables[look, label] = np.array([self.of_image(look, image) for image in members.tolist()])
        return self._tables[look, label]
