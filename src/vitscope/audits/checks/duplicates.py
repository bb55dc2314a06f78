"""Copies within the audited images, and between them and the test images. `data/copies.py` finds them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vitscope.audits.checks.image_sets import ImageSet
from vitscope.data.copies import first_identical
from vitscope.data.leaks import LeakKind, Overlap
from vitscope.runs.records import Record


@dataclass(frozen=True, eq=False)
class Duplicates(Record):
    """Audited images that are copies of each other.

    Attributes:
        images: Their paths. An image that is not a file is given by its name.
        labels: The label of each. The list is empty if the images have no labels.
        conflicting: Whether those labels differ.
        exact: Whether the images are all the same. If not, some were resized, saved again, brightened or mirrored.
    """

    images: list[str]
    labels: list[str]
    conflicting: bool
    exact: bool


@dataclass(frozen=True, eq=False)
class Leak(Record):
    """A test image that is not new.

    Attributes:
        image: The path of the audited image that it repeats.
        test_image: Its own path.
        label: The audited image's label, if it has one.
        test_label: Its own label.
        kind: "exact copy", "near copy", or "same case" if both tables give the two images the same patient or lesion.
    """

    image: str
    test_image: str
    label: str | None
    test_label: str
    kind: LeakKind

    @property
    def conflicting(self) -> bool:
        return self.kind != "same case" and self.label not in (None, self.test_label)


def list_duplicates(audited: ImageSet, copies: np.ndarray, labels: Sequence[str]) -> list[Duplicates]:
    """`copies` has the first copy of each image. Groups with conflicting labels come first, and then the largest."""
    identical, members = first_identical(audited.previews.miniatures), dict[int, list[int]]()
    for image in np.flatnonzero(np.bincount(copies)[copies] > 1).tolist():
        members.setdefault(int(copies[image]), []).append(image)
    groups = []
    for images in members.values():
        given = [labels[image] for image in images] if labels else []
        groups.append(Duplicates(audited.paths(images), given, len(set(given)) > 1, len(set(identical[images])) == 1))
    return sorted(groups, key=lambda group: (not group.conflicting, -len(group.images)))


def list_leaks(audited: ImageSet, test: ImageSet, overlap: Overlap, labels: Sequence[str]) -> list[Leak]:
    """`labels` has one for each audited image, or none. Conflicts come first."""
    test_labels = test.task.names(test.targets)
    leaks = [
        Leak(
            image=audited.path(original),
            test_image=test.path(image),
            label=labels[original] if labels else None,
            test_label=test_labels[image],
            kind=kind,
        )
        for image, (original, kind) in overlap.leaks.items()
    ]
    return sorted(leaks, key=lambda leak: (not leak.conflicting, leak.kind))
