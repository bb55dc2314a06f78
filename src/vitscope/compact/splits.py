"""Splitting data into a few training images per class (the shots), validation images and test images."""

import os
import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vitscope.compact.conventions import resized
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import check_labels, named_splits, read_data, sample
from vitscope.data.example import Example
from vitscope.data.images import read_image
from vitscope.data.listing import case_of
from vitscope.data.source import Data
from vitscope.errors import InputError

MAX_VALIDATION_IMAGES = 128  # they are only used for the learning curves
_RESERVED_EVERY = 5  # one case in this many is kept for the test set


class KnownDataset(NamedTuple):
    metric: str
    labels: str  # with commas between them


# The paper's seven data sets, with the classes of MedMNIST v2 (Yang et al.) in their order.
MEDMNIST = {
    "breast": KnownDataset("balanced_accuracy", "malignant,normal or benign"),
    "pneumonia": KnownDataset("balanced_accuracy", "normal,pneumonia"),
    "blood": KnownDataset(
        "macro_f1", "basophil,eosinophil,erythroblast,immature granulocyte,lymphocyte,monocyte,neutrophil,platelet"
    ),
    "path": KnownDataset(
        "macro_f1",
        "adipose,background,debris,lymphocytes,mucus,smooth muscle,normal colon mucosa,cancer-associated stroma,"
        "colorectal adenocarcinoma epithelium",
    ),
    "derma": KnownDataset(
        "macro_f1",
        "actinic keratosis,basal cell carcinoma,benign keratosis,dermatofibroma,melanoma,melanocytic nevus,"
        "vascular lesion",
    ),
    "oct": KnownDataset("macro_f1", "choroidal neovascularization,diabetic macular edema,drusen,normal"),
    "organa": KnownDataset(
        "macro_f1",
        "bladder,femur-left,femur-right,heart,kidney-left,kidney-right,liver,lung-left,lung-right,pancreas,spleen",
    ),
}


@dataclass(frozen=True)
class Classes:
    """The classes of a compact model.

    Attributes:
        keys: The labels as they appear in the data, such as "0" and "1".
        labels: The name of each class.
        metric: The main score for these classes: "balanced_accuracy" for two, and "macro_f1" for more.
    """

    keys: list[str]
    labels: list[str]
    metric: str

    @classmethod
    def named(cls, names: list[str]) -> "Classes":
        return cls(names, names, "balanced_accuracy" if len(names) == 2 else "macro_f1")

    def indices(self, examples: Sequence[Example]) -> np.ndarray:
        """Return the index of each example's class. A missing or unknown label is an error."""
        check_labels(examples)
        index = {key: i for names in (self.labels, self.keys) for i, key in enumerate(names)}
        if unknown := [example for example in examples if str(example.label) not in index]:
            raise InputError(
                f"{unknown[0].name} has the label {unknown[0].label!r}, which is not in the training data. "
                "Correct the label, or remove the image."
            )
        return np.array([index[str(example.label)] for example in examples], dtype=np.int64)


class Splits(NamedTuple):
    classes: Classes
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    soft_labels: np.ndarray | None = None  # with a teacher, the probabilities to learn, as (train, classes)
    leaks: int = 0  # the number of test images that `without_leaks` has left out
    alike: Sequence[str] = ()  # the classes whose near copies it has kept


def read_splits(data: DataLike, shots: int, seed: int, limit: int | None = None, progress: bool = False) -> Splits:
    """Draw `shots` training images per class. If the data has no test split, the other images are the test set."""
    pool = read_data(data, split="train", progress=progress)
    check_labels(pool)
    classes = find_classes(data, pool)
    validation, test = held_out_splits(data, progress)
    train, rest = draw_shots(pool, classes, shots, seed, leave_test_images=not test)
    if test:
        classes.indices([*validation, *test])  # an unknown label stops the run before it trains
    return Splits(classes, train, sample(validation, MAX_VALIDATION_IMAGES, 0), sample(test or rest, limit, seed))


def held_out_splits(data: DataLike, progress: bool) -> tuple[Sequence[Example], Sequence[Example]]:
    """Return the data's own validation and test images. If it has only one of those splits, that is the test set."""
    parts = named_splits(data)
    held = [read_data(data, split=name, progress=progress) for name in ("val", "test") if name in parts]
    return held[0] if len(held) == 2 else [], held[-1] if held else []


def draw_shots(
    pool: Sequence[Example], classes: Classes, shots: int, seed: int, leave_test_images: bool
) -> tuple[list[Example], list[Example]]:
    """Return `shots` images per class, and the other images, both shuffled.

    With `leave_test_images`, each class must have at least one image left over, and the other images share no case,
    such as a patient, with the shots.
    """
    counts = Counter(str(example.label) for example in pool)
    rarest = min(classes.keys, key=counts.__getitem__)
    if counts[rarest] < shots:
        raise InputError(
            f"The class {classes.labels[classes.keys.index(rarest)]!r} has {counts[rarest]} training images, and "
            f"--shots is {shots}. Give --shots {counts[rarest]} or fewer, or more images."
        )
    if leave_test_images and counts[rarest] == shots:
        raise InputError(
            f"--shots {shots} leaves no image of {rarest!r} to test on. Give fewer shots, or data with "
            "train/ and test/ folders."
        )
    shuffled = random.Random(seed).sample(pool, len(pool))
    reserved = _reserve_cases(shuffled, classes, shots) if leave_test_images else set()
    train, rest, taken = list[Example](), list[Example](), Counter[str]()
    for example in shuffled:
        if taken[str(example.label)] < shots and case_of(example) not in reserved:
            taken[str(example.label)] += 1
            train.append(example)
        else:
            rest.append(example)
    if not leave_test_images:
        return train, rest
    return train, without_cases_of(train, rest)


def _reserve_cases(shuffled: Sequence[Example], classes: Classes, shots: int) -> set[str]:
    """Return the cases that give no shots, so that some are left to test on: a fifth, with one of each class."""
    cases = [(case, example.label) for example in shuffled if (case := case_of(example)) is not None]
    reserved = set(list(dict(cases))[_RESERVED_EVERY - 1 :: _RESERVED_EVERY])
    for label in dict.fromkeys(label for _, label in cases):
        own = [case for case, other in cases if other == label]
        if reserved.isdisjoint(own):
            reserved.add(own[0])
    counts = Counter(str(example.label) for example in shuffled if case_of(example) not in reserved)
    rarest = min(classes.keys, key=counts.__getitem__)
    if not counts[rarest]:
        raise InputError(
            f"There is no image of {rarest!r} to train on once whole patients or cases are set aside to test on. "
            "Give images of more cases, or a split column with train and test."
        )
    if counts[rarest] < shots:
        raise InputError(
            f"The class {rarest!r} has {counts[rarest]} training images once whole patients or cases are set aside "
            f"to test on. Give --shots {counts[rarest]} or fewer, or a split column with train and test."
        )
    return reserved


def without_cases_of(others: Iterable[Example], examples: Iterable[Example]) -> list[Example]:
    """Return the examples that share no case, such as a patient, with any of `others`."""
    cases = set(map(case_of, others)) - {None}
    return [example for example in examples if case_of(example) not in cases]


def find_classes(data: DataLike, pool: Sequence[Example]) -> Classes:
    """Sort the labels, numbers first. A MedMNIST file is recognised by its name, and gets its class names."""
    keys = sorted({str(e.label) for e in pool}, key=lambda key: (int(key), "") if key.isdecimal() else (np.inf, key))
    if len(keys) < 2:
        raise InputError(f"The data has only the class {keys[0]!r}. Give images of two classes or more.")
    path = Data.of(data).source
    named = isinstance(path, str | os.PathLike) and re.match(r"([a-z]+)mnist(?![a-z0-9])", Path(path).name.lower())
    known = MEDMNIST.get(named[1]) if named else None
    if known and keys == [str(index) for index in range(known.labels.count(",") + 1)]:
        return Classes(keys, known.labels.split(","), known.metric)
    return Classes.named(keys)


def images_of(examples: Sequence[Example], stretched: bool = False) -> np.ndarray:
    """Read and resize the images, as (images, 3, 224, 224) uint8. `stretched` is as in `Compact`."""
    sources = [example.fetch() for example in examples]
    if any(isinstance(source, Tensor) and source.is_floating_point() for source in sources):
        raise InputError("A compact model takes no float tensors. Give it files, PIL images or uint8 arrays.")
    images = (source.numpy() if isinstance(source, Tensor) else source for source in sources)
    return np.stack([resized(read_image(image, stretched=stretched)) for image in images])
