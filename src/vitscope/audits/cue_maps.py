"""Where each cue lies in each image, on a coarse grid, and where the subject lies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import binary_fill_holes, generate_binary_structure
from torch import Tensor

from vitscope.audits.given_cues import GivenCue
from vitscope.audits.locator import Locator
from vitscope.audits.marks import FAINT, PASTED, Marks
from vitscope.audits.regions import Regions
from vitscope.audits.tokens import Tokens
from vitscope.data.example import OUTSIDE, Example, Input
from vitscope.data.preprocess import Preprocess
from vitscope.runs.keys import digest

Kind = Literal["scene", "region", "mark", "artefact", "given", "look"]
NO_REGION = 255  # the region of a cell that a pasted mark covers
NO_MASK = -1
CHANGED = 0.06  # the share of the colour range by which a pixel must differ from the clean image; compression is less
SMALL = 0.2  # a cue that covers less of the image may lie on top of the subject, like a mark
LEAST_BACKGROUND = 0.08  # with less of it, the subject fills the frame
_ALL = slice(None)


class Pattern(NamedTuple):
    """The identity of a cue: its kind, and its number among the cues of that kind."""

    kind: Kind
    number: int = 0


SCENE, ARTEFACT = Pattern("scene"), Pattern("artefact")


class Located(NamedTuple):
    """The fields of `CueMaps` that come from the tokens."""

    regions: Tensor
    marks: Tensor
    outlines: Tensor
    given: Tensor


@dataclass(frozen=True)
class Codebook:
    """What was learned from the data, with which the cues and the subject can be located in any image.

    Attributes:
        regions: The regions.
        marks: The marks.
        subject: Outlines the subject. None if the subject consists of whole regions instead.
        given: The cues that the user named.
        learned: The locator of each of those that was given by words or by a drawing, by its number.
    """

    regions: Regions
    marks: Marks
    subject: Locator | None = None
    given: Sequence[GivenCue] = ()
    learned: dict[int, Locator] = field(default_factory=dict)

    @classmethod
    def fit(cls, tokens: Tokens, classes: Tensor, regions: int, seed: int) -> "Codebook":
        """Find the regions and the marks."""
        generator = torch.Generator().manual_seed(seed)
        marks = Marks.fit(tokens, classes, generator)
        bits = torch.cat([marks.locate(chunk) for chunk in tokens.chunks()])
        return cls(Regions.fit(tokens, classes, ~_under_pasted(marks, bits), regions, generator), marks)

    @property
    def patterns(self) -> list[Pattern]:
        counts: dict[Kind, int] = {
            "given": len(self.given),
            "region": len(self.regions.centres),
            "mark": max(self.marks.numbers.tolist(), default=-1) + 1,
        }
        return [Pattern(kind, number) for kind, count in counts.items() for number in range(count)]

    @property
    def key(self) -> str:
        """It changes if anything would be located differently."""
        locators = filter(None, [self.subject, *self.learned.values()])
        return digest(self.regions.centres, self.marks.templates, *(locator.weight for locator in locators))

    @property
    def pasted(self) -> frozenset[Pattern]:
        return frozenset(Pattern("mark", number) for number in self.marks.at_least(PASTED))

    @property
    def faint(self) -> frozenset[Pattern]:
        """The marks that may be pasted, but could also be a sharp edge."""
        return frozenset(Pattern("mark", number) for number in self.marks.at_least(FAINT)) - self.pasted

    def locate(self, tokens: Tokens) -> Located:
        marks = self.marks.locate(tokens)
        regions = self.regions.locate(tokens).masked_fill(_under_pasted(self.marks, marks), NO_REGION)
        outlines = self.subject.locate(tokens) if self.subject else torch.full(marks.shape, NO_MASK)
        given = torch.zeros_like(marks)
        for number, locator in self.learned.items():
            given |= locator.locate(tokens).to(torch.uint8) << number
        return Located(regions, marks, outlines.to(torch.int8), given)


def _under_pasted(marks: Marks, bits: Tensor) -> Tensor:
    return bits & sum(1 << number for number in marks.at_least(PASTED)) > 0


class CueMaps(NamedTuple):
    """What lies in each cell. Every array is (images, rows, columns).

    Attributes:
        regions: The number of the cell's region.
        marks: A bit for each mark that covers the cell.
        outlines: 1 inside the outline that was drawn around the subject and 0 outside it, or NO_MASK if none was.
        given: A bit for each of the user's cues that covers the cell.
        objects: 1 inside the image's own mask and 0 outside it, or NO_MASK if the image has none.
        artefacts: Whether the cell differs from the clean version of the image.
    """

    regions: np.ndarray
    marks: np.ndarray
    outlines: np.ndarray
    given: np.ndarray
    objects: np.ndarray
    artefacts: np.ndarray

    @classmethod
    def of(
        cls, located: Located, examples: Sequence[Example], preprocess: Preprocess, given: Sequence[GivenCue]
    ) -> "CueMaps":
        """Combine what was located with the `mask` and `clean` columns, and with the user's boxes and masks."""
        shape = located.regions.shape
        regions, marks, outlines, bits = (part.numpy().copy() for part in located)
        maps = cls(regions, marks, outlines, bits, np.full(shape, NO_MASK, np.int8), np.zeros(shape, bool))
        placed = [(number, cue) for number, cue in enumerate(given) if not cue.is_learned]
        for index, example in enumerate(examples):
            if example.regions or example.clean is not None or placed:
                image = example.read(preprocess)
            if example.regions:
                maps.objects[index] = object_cells(example, image, preprocess, shape[1:])
            if example.clean is not None:
                clean = example.read_clean(image, preprocess)
                changed = (preprocess.to_rgb(image.pixels) - preprocess.to_rgb(clean.pixels)).abs().amax(0) > CHANGED
                maps.artefacts[index] = _share(changed, shape[1:]) > 0.05
            for number, cue in placed:
                maps.given[index][_share(cue.mask(example, image, preprocess), shape[1:]) > 0] |= 1 << number
        return maps


def object_mask(example: Example, image: Input, preprocess: Preprocess) -> Tensor:
    """Return the union of the example's masks, at the model's input size."""
    return torch.stack([region.mask(image, preprocess) != OUTSIDE for region in example.regions]).any(0)


def object_cells(example: Example, image: Input, preprocess: Preprocess, grid: Sequence[int]) -> np.ndarray:
    return _share(object_mask(example, image, preprocess), grid) > 0.4


def _share(mask: Tensor, grid: Sequence[int]) -> np.ndarray:
    return F.adaptive_avg_pool2d(mask[None].float(), (grid[0], grid[1]))[0].numpy()


def to_mask(cells: np.ndarray, size: Sequence[int]) -> Tensor:
    """Scale a (rows, columns) grid up to the last two sides of `size`, with rounded corners."""
    if not cells.any():
        return torch.zeros(*size[-2:], dtype=torch.bool)
    return F.interpolate(torch.tensor(cells)[None, None].float(), tuple(size[-2:]), mode="bilinear")[0, 0] > 0.4


@dataclass(frozen=True)
class Layout:
    """The cue maps, with the role of each cue.

    Attributes:
        maps: Where the cues lie.
        subject: The cues that are part of the subject. In an image with no mask and no outline, they form it.
        pasted: The marks that vary too little to be natural.
        in_frame: Those of them that are pieces of a frame, and so lie in the background.
    """

    maps: CueMaps
    subject: frozenset[Pattern]
    pasted: frozenset[Pattern]
    in_frame: frozenset[Pattern] = frozenset()

    def cells(self, patterns: Iterable[Pattern], images: int | slice = _ALL) -> np.ndarray:
        """Return the cells that any of these cues covers, as (images, rows, columns) or for one image.

        A look covers all.
        """
        maps = CueMaps._make(part[images] for part in self.maps)
        union = np.zeros(maps.regions.shape, bool)
        for kind, number in patterns:
            if kind == "scene":
                union |= ~(self.subject_cells[images] | self.cells(self.stickers, images))
            elif kind == "region":
                union |= maps.regions == number
            elif kind in ("mark", "given"):
                union |= (maps.marks if kind == "mark" else maps.given) & 1 << number > 0
            else:
                union |= maps.artefacts if kind == "artefact" else True
        return union

    @cached_property
    def stickers(self) -> frozenset[Pattern]:
        """The pasted marks and the user's small cues. They lie on top, and are not part of the background."""
        given = (Pattern("given", number) for number in range(int(self.maps.given.max()).bit_length()))
        return self.pasted - self.in_frame | {cue for cue in given if typical_area(self.areas([cue])) < SMALL}

    @cached_property
    def subject_cells(self) -> np.ndarray:
        cells = self.maps.outlines == 1
        if (self.maps.outlines == NO_MASK).any():
            parts = self.cells(part for part in self.subject if part.kind == "region" or part in self.pasted)
            cells = np.array([binary_fill_holes(image, generate_binary_structure(2, 2)) for image in parts])
        return np.where(self.maps.objects == NO_MASK, cells, self.maps.objects == 1)

    def areas(self, patterns: Iterable[Pattern]) -> np.ndarray:
        """Return the share of each image that these cues cover."""
        return self.cells(patterns).mean((1, 2))

    def shows(self, pattern: Pattern) -> np.ndarray:
        """Whether each image shows more than a trace of the cue."""
        areas = self.areas([pattern])
        return areas >= LEAST_BACKGROUND if pattern == SCENE else shown_in(areas)


def typical_area(areas: np.ndarray) -> float:
    """Return the mean of a cue's areas, weighted by area, so that images with a few stray cells hardly count."""
    return float(np.square(areas).sum() / areas.sum()) if areas.any() else 0.0


def shown_in(areas: np.ndarray) -> np.ndarray:
    return areas > typical_area(areas) / 4
