"""What a repair is fitted on: the images, their swaps with other classes, a control for each swap, and clean versions.

Among the swaps alone, the cue would predict the label backwards, and the seams would tell them from the originals. A
head that learned that would reverse the shortcut. With the controls, a donor's class says nothing about the label.
An edit of sharpness or noise leaves traces too, so there the control is that edit followed by its opposite.

The images are split into folds first. Copies of an image, and the images of one patient, share a fold, and a donor
always comes from the same fold as its recipient. So no pixel of a held-out image is ever fitted on.
"""

import math
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Literal, NamedTuple

import numpy as np

from vitscope.audits.cue_maps import ARTEFACT, SCENE, Pattern
from vitscope.audits.survey import Survey, shuffled_by_class
from vitscope.audits.swaps import Pair, Swap, Swapper
from vitscope.audits.trials import in_turn
from vitscope.data.copies import with_cases
from vitscope.data.example import Example
from vitscope.data.listing import case_of
from vitscope.errors import InputError

FOLDS = 5
HELD_OUT = 1000  # only as many folds are held out as it takes to get this many real images, and as many made ones
MOST_IMAGES, MOST_OF_A_CLASS = 4000, 40  # a head gains little beyond whichever of these allows more images
PASSES, LEAST_PASSES = 2.0, 300  # the forward passes that made images may take: for each image, and in all
MOST_DRAWS = 6  # the donors drawn per image; it limits the search when few donors have the cue
LEAST_SWAPS = 8
TRIMMED = 0.5  # the share of background swaps in which the subject's rim is trimmed

RowKind = Literal["original", "swapped", "control", "clean"]


class Row(NamedTuple):
    """One image of the training set.

    Attributes:
        example: The image. A swap that changes nothing has no `source`, and needs no forward pass.
        kind: Whether it is an original, a swap, a swap's control or a clean version.
        image: The index of the original in the survey.
        original: The index of the original's own row.
        fold: Its cross-validation fold.
        donor: For a swap or a control, the index of the donor image in the survey.
        partner: The index of the row that should get the same logits: a swap's control, or a clean version's original.
    """

    example: Example
    kind: RowKind
    image: int
    original: int
    fold: int
    donor: int | None = None
    partner: int | None = None

    @property
    def is_changed(self) -> bool:
        return self.kind != "original" and self.example.source is not None


def training_rows(survey: Survey, patterns: Collection[Pattern], seed: int) -> list[Row]:
    """Return the originals, and then swaps and their controls for each class in turn, until the budget is spent."""
    rng, classes, swapper = random.Random(seed), survey.classes.numpy(), survey.swapper(patterns)
    by_class = _fitted_images(survey, rng)
    images = [image for members in by_class for image in members]
    folds = _folds(survey, images)
    rows = [Row(survey.examples[image], "original", image, place, folds[image]) for place, image in enumerate(images)]
    originals = {row.image: row for row in rows}
    if ARTEFACT in patterns:
        with_clean = [row for row in rows if row.example.clean is not None and swapper.shows[row.image]]
        rows += [
            row._replace(
                example=replace(row.example, source=row.example.clean, group=None), kind="clean", partner=row.original
            )
            for row in rng.sample(with_clean, min(len(with_clean), len(images) // 2))
        ]

    def made(swap: Swap, kind: RowKind, partner: int | None = None) -> Row:
        row = originals[swap.recipient]
        example = swapper.example(swap) if swapper.changes(swap) else replace(row.example, source=None)
        # A group usually describes the cue, such as the background, so the swap takes the donor's group.
        example = replace(example, group=survey.examples[swap.donor].group)
        return row._replace(example=example, kind=kind, donor=swap.donor, partner=partner)

    passes = max(int(PASSES * len(images)), LEAST_PASSES) - (len(rows) - len(images))
    pools = [np.array([image for image in images if folds[image] == fold], int) for fold in range(FOLDS)]
    if all(len(set(classes[pool])) < 2 for pool in pools):
        raise InputError(
            "The images come from so few patients, or so few different photos, that no fold holds two classes. "
            "Add images from other cases."
        )
    if not swapper.shows.any():  # whether a swap changes anything then depends on the recipient's looks
        swapper.measure_ahead(islice(_recipients(by_class, swapper), passes // 2))
    for image in islice(_recipients(by_class, swapper), MOST_DRAWS * len(images)):
        if passes > 0 and (donors := draw_donors(swapper, image, pools[folds[image]], classes, rng)):
            swap, control = Pair.of(image, *donors, trimmed=SCENE in patterns and rng.random() < TRIMMED)
            rows += [made(swap, "swapped", partner=len(rows) + 1), made(control._replace(returned=True), "control")]
            passes -= rows[-2].is_changed + rows[-1].is_changed
    if sum(row.is_changed for row in rows) < LEAST_SWAPS:
        raise InputError("Too few images show both a subject and those cues. Choose other cues, or add images.")
    return rows


def held_out_folds(rows: Sequence[Row]) -> range:
    originals = sum(row.kind == "original" for row in rows)
    return range(min(math.ceil(HELD_OUT * FOLDS / min(originals, len(rows) - originals)), FOLDS))


def row_of(rows: Sequence[Row], place: int) -> int:
    """Return the row that holds this one's image. For a swap that changes nothing, that is its original."""
    return place if rows[place].is_changed else rows[place].original


def draw_donors(
    swapper: Swapper, image: int, pool: np.ndarray, classes: np.ndarray, rng: random.Random
) -> tuple[int, int] | None:
    """Return a donor of another class, each class being as likely, and one of the image's own. Both are from `pool`."""
    others = sorted(set(classes[pool].tolist()) - {classes[image]})
    if not others:
        return None
    same = pool[(classes[pool] == classes[image]) & (pool != image)]
    donor = swapper.pick_donor(pool[classes[pool] == rng.choice(others)], rng)
    return donor, swapper.pick_donor(same, rng) if len(same) else image


def _fitted_images(survey: Survey, rng: random.Random) -> list[list[int]]:
    """Return each class's distinct images, shuffled. If there are too many images, the largest classes lose some."""
    by_class = shuffled_by_class(np.flatnonzero(survey.distinct).tolist(), survey.classes, rng)
    taken = set(in_turn(by_class)[: max(MOST_IMAGES, MOST_OF_A_CLASS * len(by_class))])
    return [[image for image in members if image in taken] for members in by_class]


def _folds(survey: Survey, images: Sequence[int]) -> dict[int, int]:
    """Give each image, together with its relatives, the fold that has the fewest images of its class so far."""
    relatives, classes = with_cases(survey.copies, list(map(case_of, survey.examples))), survey.classes.tolist()
    sizes, totals, of_relatives = Counter[tuple[int, int]](), Counter[int](), dict[int, int]()
    for image in images:
        emptiest = min(range(FOLDS), key=lambda fold: (sizes[fold, classes[image]], totals[fold]))
        fold = of_relatives.setdefault(relatives[image], emptiest)
        sizes[fold, classes[image]] += 1
        totals[fold] += 1
    return {image: of_relatives[relatives[image]] for image in images}


def _recipients(by_class: Sequence[Sequence[int]], swapper: Swapper) -> Iterator[int]:
    able = [[image for image in members if swapper.can_receive[image]] for members in by_class]
    for turn in zip(*(cycle(members) for members in able if members), strict=True):
        yield from turn
