"""What real images say about a repair. Only they can show that it helped.

They are the user's test images, or else the held-out images among which cue and class disagree by themselves. Every
class, and within it every group, has the same weight. So a gain on the rare cases counts, and so does its price.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.cue_maps import Pattern
from vitscope.audits.previews import read_previews
from vitscope.audits.survey import Survey
from vitscope.audits.telltale import predicts_class, suggested_classes
from vitscope.data.example import Example
from vitscope.data.leaks import find_overlap
from vitscope.errors import InputError
from vitscope.models.refit import balanced
from vitscope.runs.records import Record
from vitscope.runs.run import Run

SIGN_FLIPS = 20_000
LEAST_DISAGREEING = 10  # images


@dataclass(frozen=True, eq=False)
class Gain(Record):
    """The two models' accuracy on real images, as a mean over the classes and their groups.

    Attributes:
        images: The number of images.
        before: The original model's accuracy.
        after: The new head's.
        p_value: From a two-sided paired permutation test. With groups of equal size, that is McNemar's test.
    """

    images: int
    before: float
    after: float
    p_value: float

    @classmethod
    def of(cls, before: Tensor, after: Tensor, classes: Tensor, groups: Sequence[Hashable]) -> "Gain":
        """`before` and `after` say whether each model predicts each image correctly."""
        weights = balanced(classes.tolist(), groups).double()
        changes = (weights * (after.double() - before.double()))[before != after].numpy()
        signs = np.random.default_rng(0).integers(0, 2, (SIGN_FLIPS, len(changes)), np.int8)
        totals = np.array([2 * row @ changes for row in signs]) - changes.sum()
        p_value = (1 + (np.abs(totals) >= abs(changes.sum()) - 1e-9).sum()) / (1 + SIGN_FLIPS)
        return cls(len(classes), float(weights @ before.double()), float(weights @ after.double()), float(p_value))

    @property
    def change(self) -> float:
        return self.after - self.before


class TestImages(NamedTuple):
    """The test images that count, and the number that were left out as not new."""

    examples: Sequence[Example]
    copies: int


def unseen_images(run: Run, survey: Survey, test: Sequence[Example]) -> TestImages:
    """Leave out the test images that are copies of an audited image or of each other, or show an audited case."""
    if not test:
        return TestImages([], 0)
    miniatures = read_previews(run, survey.model, test).miniatures
    unseen = [test[at] for at in find_overlap(survey.examples, survey.previews.miniatures, test, miniatures).unseen]
    if not unseen:
        raise InputError(
            f"The test image {test[0].name} was audited, and so was every other, or a copy of it, or its patient. "
            "Give --test other images, or choose their split with --split."
        )
    return TestImages(unseen, len(test) - len(unseen))


def disagreeing(survey: Survey, patterns: Collection[Pattern], images: Sequence[int]) -> Tensor | None:
    """Return whether the cues point to another class than its own, in each of these images.

    A `group` column says what the cue is, if its groups occur in several classes and yet predict the class. Otherwise
    the audit's own maps do. Return None if those do not predict the class either, since nothing then disagrees with it.
    """
    classes, groups = survey.classes[images], [survey.examples[image].group for image in images]
    crosses_classes = len(set(zip(groups, classes.tolist(), strict=True))) > len(set(groups))
    by_group = [_one_hot(groups)] if None not in groups and crosses_classes else []
    for descriptors in (*by_group, _descriptors(survey, patterns, images)):
        if predicts_class(suggested := suggested_classes(descriptors, classes), classes):
            return suggested != classes
    return None


def _descriptors(survey: Survey, patterns: Collection[Pattern], images: Sequence[int]) -> Tensor:
    parts = []
    for pattern in sorted(patterns):
        if pattern.kind == "look":
            measured = np.array([survey.looks.of_image(pattern.number, image).flatten() for image in images])
            deviations = np.ma.masked_invalid(measured).anom(axis=0)
            parts.append(torch.from_numpy((deviations / deviations.std(axis=0)).filled(0)))
        elif pattern.kind == "scene" and survey.background_classes is not None:
            parts.append(_one_hot(survey.background_classes[images].tolist()))
        else:
            parts.append(torch.from_numpy(survey.layout.shows(pattern)[images])[:, None])
    return torch.cat([part.float() for part in parts], dim=1)


def _one_hot(values: Sequence[Hashable]) -> Tensor:
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return F.one_hot(torch.tensor([numbers[value] for value in values])).float()
