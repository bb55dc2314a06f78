"""Keeping what a compact model was trained on out of its validation and its test."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitscope.compact.splits import Splits, images_of
from vitscope.data.copies import SIDE, miniatures
from vitscope.data.example import Example
from vitscope.data.leaks import find_overlap
from vitscope.data.listing import case_of, some
from vitscope.errors import InputError
from vitscope.runs.progress import progress_bar


def without_leaks(splits: Splits, progress: bool = False) -> Splits:
    """Leave out the validation and test images that are copies of a training image, or show one of its cases.

    A class may consist of near copies, as faultless parts under a fixed camera do. If none of its test images is new,
    those near copies stay, unless they show a training case.
    """
    held, count = [*splits.test, *splits.validation], len(splits.test)
    classes = splits.classes.indices(held).tolist()

    def classes_untested_without(places: set[int]) -> set[int]:
        return set(classes[:count]) - {classes[place] for place in range(count) if place not in places}

    leaks, only_near = _find_leaks(splits.train, held, progress)
    alike = classes_untested_without(leaks)
    left_out = leaks - {place for place in only_near if classes[place] in alike}
    if lost := classes_untested_without(left_out):
        raise InputError(
            f"Every test image of {splits.classes.labels[min(lost)]!r} is a copy of a training image, or shows the "
            "same patient or case. Give other test images of that class."
        )
    test = [held[place] for place in range(count) if place not in left_out]
    validation = [held[place] for place in range(count, len(held)) if place not in left_out]
    names = [splits.classes.labels[index] for index in sorted(alike)]
    return splits._replace(test=test, validation=validation, leaks=count - len(test), alike=names)


def leak_notes(leaks: int, alike: Sequence[str]) -> list[str]:
    """What a report says about the work of `without_leaks`."""
    left_out = f"The test leaves out {leaks} of its images, as copies of training images or as showing their cases."
    kept = f"All test images of {some(alike)} are near copies of training images, so their scores may be too high."
    return [left_out] * bool(leaks) + [kept] * bool(alike)


def _find_leaks(train: Sequence[Example], held: Sequence[Example], progress: bool) -> tuple[set[int], set[int]]:
    """Return the places of the `held` images that are not new, and of those that are only near copies."""
    of_train, of_held = _read_miniatures([*train, *held], progress).split([len(train), len(held)])
    leaks = find_overlap(train, of_train, held, of_held).leaks
    training_cases = set(map(case_of, train)) - {None}
    near = [place for place, (_, kind) in leaks.items() if kind == "near copy"]
    return set(leaks), {place for place in near if case_of(held[place]) not in training_cases}


def _read_miniatures(examples: Sequence[Example], progress: bool) -> Tensor:
    small = torch.zeros(len(examples), SIDE, SIDE, dtype=torch.half)
    with progress_bar("Checking the files", len(examples), progress) as advance:
        for place, example in enumerate(examples):
            small[place] = miniatures(torch.from_numpy(images_of([example])) / 255)[0]
            advance(1)
    return small
