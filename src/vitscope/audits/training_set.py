"""What a repair is fitted on: the images, their swaps with other classes, and their clean versions.

The images are split into folds first, and a donor always comes from the same fold as its recipient. So no pixel of a
held-out image is ever fitted on.
"""

import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice, zip_longest
from typing import Literal, NamedTuple

import numpy as np

from vitscope.audits.cue_maps import ARTEFACT, SCENE, Pattern
from vitscope.audits.survey import Survey
from vitscope.audits.swaps import Swap, Swapper
from vitscope.data.example import Example
from vitscope.errors import InputError

FOLDS = 5
MOST_IMAGES, MOST_OF_A_CLASS = 4000, 40  # a head gains little beyond whichever of these allows more images
PASSES = 1.7  # the forward passes per image that are spent on swaps and clean versions
MOST_DRAWS = 6  # the donors drawn per image; it limits the search when few donors have the cue
LEAST_SWAPS = 8
TRIMMED = 0.5  # the share of background swaps in which the subject's rim is trimmed

RowKind = Literal["original", "swapped", "clean"]


class Row(NamedTuple):
    """One image of the training set.

    Attributes:
        example: The image. A swap that changes nothing has no `source`, and needs no forward pass.
        kind: Whether it is an original, a swap or a clean version.
        image: The index of the original in the survey.
        original: The index of the original's own row.
        fold: Its cross-validation fold.
        donor: For a swap, the index of the donor image in the survey.
    """

    example: Example
    kind: RowKind
    image: int
    original: int
    fold: int
    donor: int | None = None

    @property
    def is_changed(self) -> bool:
        return self.kind != "original" and self.example.source is not None


def training_rows(survey: Survey, patterns: Collection[Pattern], seed: int) -> list[Row]:
    """Return the originals, then a swap of each, then more swaps for each class in turn until the budget is spent."""
    rng, classes, swapper = random.Random(seed), survey.classes.numpy(), survey.swapper(patterns)
    by_class = _fitted_images(classes, rng)
    images = [image for members in by_class for image in members]
    rows = [Row(survey.examples[image], "original", image, place, place % FOLDS) for place, image in enumerate(images)]
    originals = {row.image: row for row in rows}
    if ARTEFACT in patterns:
        with_clean = [row for row in rows if row.example.clean is not None and swapper.shows[row.image]]
        rows += [
            row._replace(example=replace(row.example, source=row.example.clean, group=None), kind="clean")
            for row in rng.sample(with_clean, min(len(with_clean), len(images) // 2))
        ]
    passes = int(PASSES * len(images)) - (len(rows) - len(images))
    folds = [np.array(images[fold::FOLDS]) for fold in range(FOLDS)]
    for image in islice(_recipients(by_class, swapper), MOST_DRAWS * len(images)):
        row = originals[image]
        if passes and len(donors := folds[row.fold][classes[folds[row.fold]] != classes[image]]):
            trimmed = SCENE in patterns and rng.random() < TRIMMED
            swap = Swap(image, swapper.pick_donor(donors, rng), trimmed=trimmed)
            example = swapper.example(swap) if swapper.changes(swap) else replace(row.example, source=None)
            # A group usually describes the cue, such as the background, so the swap takes the donor's group.
            example = replace(example, group=survey.examples[swap.donor].group)
            rows.append(row._replace(example=example, kind="swapped", donor=swap.donor))
            passes -= rows[-1].is_changed
    if sum(row.is_changed for row in rows) < LEAST_SWAPS:
        raise InputError("Too few images show both a subject and those cues. Choose other cues, or add images.")
    return rows


def _fitted_images(classes: np.ndarray, rng: random.Random) -> list[list[int]]:
    """Return each class's images, shuffled. If there are too many images, the largest classes lose some."""
    members: dict[int, list[int]] = {}
    for image in rng.sample(range(len(classes)), len(classes)):
        members.setdefault(int(classes[image]), []).append(image)
    in_turn = (image for turn in zip_longest(*members.values()) for image in turn if image is not None)
    taken = set(islice(in_turn, max(MOST_IMAGES, MOST_OF_A_CLASS * len(members))))
    return [[image for image in of_class if image in taken] for of_class in members.values()]


def _recipients(by_class: Sequence[Sequence[int]], swapper: Swapper) -> Iterator[int]:
    able = [[image for image in members if swapper.can_receive[image]] for members in by_class]
    yield from (image for members in able for image in members)
    for turn in zip(*(cycle(members) for members in able if members), strict=True):
        yield from turn
