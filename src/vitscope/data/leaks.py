"""Test images that are not new to a model, because it may have been trained on a copy, or on the same patient."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscope.data.copies import first_copies, first_identical
from vitscope.data.example import Example
from vitscope.data.listing import case_of

LeakKind = Literal["exact copy", "near copy", "same case"]


class Overlap(NamedTuple):
    """How some test images relate to those that the model has seen.

    Attributes:
        leaks: For each test image that is not new, the seen image that it repeats, and how.
        unseen: The other test images, without those that are copies of an earlier test image.
    """

    leaks: dict[int, tuple[int, LeakKind]]
    unseen: list[int]


def find_overlap(
    seen: Sequence[Example], seen_miniatures: Tensor, test: Sequence[Example], test_miniatures: Tensor
) -> Overlap:
    both, count = torch.cat([seen_miniatures, test_miniatures]), len(seen)
    identical, copies = first_identical(both)[count:], first_copies(both, count)[count:]
    of_case = {case_of(example): image for image, example in enumerate(seen) if case_of(example) is not None}
    leaks: dict[int, tuple[int, LeakKind]] = {}
    for image, example in enumerate(test):
        if identical[image] < count:
            leaks[image] = int(identical[image]), "exact copy"
        elif copies[image] < count:
            leaks[image] = int(copies[image]), "near copy"
        elif case_of(example) in of_case:
            leaks[image] = of_case[case_of(example)], "same case"
    is_first = copies == count + np.arange(len(test))
    return Overlap(leaks, [image for image in np.flatnonzero(is_first).tolist() if image not in leaks])
