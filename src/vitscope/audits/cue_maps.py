"""Where each cue lies in each image, on a coarse grid, and which of the cues form the subject."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import binary_fill_holes, generate_binary_structure
from torch import Tensor

from vitscope.audits.marks import Marks
from vitscope.audits.regions import Regions
from vitscope.audits.tokens import Tokens
from vitscope.data.example import OUTSIDE, Example, Input
from vitscope.data.preprocess import Preprocess

Kind = Literal["scene", "region", "mark", "artefact"]
NO_REGION = 255  # the region of a cell that a pasted mark covers
NO_MASK = -1
CHANGED = 0.06  # the share of the colour range by which a pixel must differ from the clean image; compression is less


class Pattern(NamedTuple):
    """The identity of a cue: a numbered region or mark, the background, or the difference from the clean images."""

    kind: Kind
    number: int = 0


SCENE, ARTEFACT = Pattern("scene"), Pattern("artefact")


@dataclass(frozen=True)
class Codebook:
    """The regions and marks that were learned from the data, with which they can be located in any image."""

    regions: Regions
    marks: Marks

    @classmethod
    def fit(cls, tokens: Tokens, regions: int, seed: int) -> "Codebook":
        generator = torch.Generator().manual_seed(seed)
        marks = Marks.fit(tokens.early, generator)
        bits = torch.cat([marks.locate(chunk) for chunk in tokens.early.split(16)])
        return cls(Regions.fit(tokens.late, ~_under_pasted(marks, bits), regions, generator), marks)

    @property
    def patterns(self) -> list[Pattern]:
        counts: dict[Kind, int] = {"region": len(self.regions.centres), "mark": len(self.marks.templates)}
        return [Pattern(kind, number) for kind, count in counts.items() for number in range(count)]

    @property
    def pasted(self) -> frozenset[Pattern]:
        return frozenset(Pattern("mark", int(number)) for number in self.marks.pasted.nonzero())

    def locate(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return the `regions` and `marks` of `CueMaps`."""
        bits = self.marks.locate(tokens.early)
        return self.regions.locate(tokens.late).masked_fill(_under_pasted(self.marks, bits), NO_REGION), bits


def _under_pasted(marks: Marks, bits: Tensor) -> Tensor:
    return bits & sum(1 << int(number) for number in marks.pasted.nonzero()) > 0


class CueMaps(NamedTuple):
    """What lies in each cell. Every array is (images, rows, columns).

    Attributes:
        regions: The number of the cell's region.
        marks: A bit for each mark that covers the cell.
        objects: 1 inside the image's own mask and 0 outside it, or NO_MASK if the image has none.
        artefacts: Whether the cell differs from the clean version of the image.
    """

    regions: np.ndarray
    marks: np.ndarray
    objects: np.ndarray
    artefacts: np.ndarray

    @classmethod
    def of(cls, regions: Tensor, marks: Tensor, examples: Sequence[Example], preprocess: Preprocess) -> "CueMaps":
        """Combine the located cues with what the `mask` and `clean` columns say."""
        maps = cls(
            regions.numpy(), marks.numpy(), np.full(regions.shape, NO_MASK, np.int8), np.zeros(regions.shape, bool)
        )
        for index, example in enumerate(examples):
            if example.regions or example.clean is not None:
                image = example.read(preprocess)
            if example.regions:
                maps.objects[index] = _share(object_mask(example, image, preprocess), regions.shape[1:]) > 0.4
            if example.clean is not None:
                clean = example.read_clean(image, preprocess)
                changed = (preprocess.to_rgb(image.pixels) - preprocess.to_rgb(clean.pixels)).abs().amax(0) > CHANGED
                maps.artefacts[index] = _share(changed, regions.shape[1:]) > 0.05
        return maps


def object_mask(example: Example, image: Input, preprocess: Preprocess) -> Tensor:
    """Return the union of the example's masks, at the model's input size."""
    return torch.stack([region.mask(image, preprocess) != OUTSIDE for region in example.regions]).any(0)


def _share(mask: Tensor, grid: Sequence[int]) -> np.ndarray:
    return F.adaptive_avg_pool2d(mask[None].float(), (grid[0], grid[1]))[0].numpy()


def to_mask(cells: np.ndarray, size: Sequence[int]) -> Tensor:
    """Scale a (rows, columns) grid up to the last two sides of `size`, with rounded corners."""
    return F.interpolate(torch.tensor(cells)[None, None].float(), tuple(size[-2:]), mode="bilinear")[0, 0] > 0.4


@dataclass(frozen=True)
class Layout:
    """The cue maps, with the role of each cue.

    Attributes:
        maps: Where the cues lie.
        subject: The cues that form the subject. An image's own mask takes precedence over them.
        pasted: The marks that vary too little to be natural. They are not part of the background.
    """

    maps: CueMaps
    subject: frozenset[Pattern]
    pasted: frozenset[Pattern]

    def cells(self, patterns: Iterable[Pattern]) -> np.ndarray:
        """Return the cells that any of these cues covers, as (images, rows, columns)."""
        union = np.zeros(self.maps.regions.shape, bool)
        for kind, number in patterns:
            if kind == "scene":
                union |= ~(self.subject_cells | self.cells(self.pasted))
            elif kind == "region":
                union |= self.maps.regions == number
            else:
                union |= self.maps.artefacts if kind == "artefact" else self.maps.marks & 1 << number > 0
        return union

    @cached_property
    def subject_cells(self) -> np.ndarray:
        cells = self.cells(part for part in self.subject if part.kind == "region" or part in self.pasted)
        filled = [binary_fill_holes(image, generate_binary_structure(2, 2)) for image in cells]
        return np.where(self.maps.objects == NO_MASK, filled, self.maps.objects == 1)

    def areas(self, patterns: Iterable[Pattern]) -> np.ndarray:
        """Return the share of each image that these cues cover."""
        return self.cells(patterns).mean((1, 2))


def typical_area(areas: np.ndarray) -> float:
    """Return the mean of a cue's areas, weighted by area, so that images with a few stray cells hardly count."""
    return float(np.square(areas).sum() / areas.sum()) if areas.any() else 0.0


def shown_in(areas: np.ndarray) -> np.ndarray:
    """Whether each image shows more than a trace of the cue."""
    return areas > typical_area(areas) / 4
