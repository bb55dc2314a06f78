"""From the labels of images to a model's classes."""

from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vitscope.data.dataset import check_labels
from vitscope.data.example import Example
from vitscope.data.listing import Origin, origin_of, some
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.targets.resolving import class_index

_MOST_PRINTED = 200  # classes in a remedy that is meant to be pasted


def distinct_names(names: Sequence[str]) -> list[str]:
    """Append the index to each name that several classes share. ImageNet, for example, has two cranes."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({place})" for place, name in enumerate(names)]


def label_class(model: Model, label: str | int, example: Example | None = None) -> int:
    """Return the output index for a label. A number that is a class's name means that class, and not an index.

    Labels are checked against all the data that `example` comes from, since a sample may miss the one that does not
    fit. A model without class names takes the data set's own numbering, if that has a class for each output.
    """
    origin = origin_of(example) if example else Origin()
    naming = origin.naming
    for spelling, kept in naming.merged.items():
        if kept == label and {spelling, kept} <= set(model.labels or ()):
            raise InputError(
                f"{model.name} has both {kept!r} and {spelling!r} as classes, but a table's labels are read without "
                "regard to spelling. Give the classes' indices in the table, or use class folders."
            )
    if naming.are_names and _has_no_names(model):
        if len(naming.order) == model.num_outputs and label in naming.order:
            return naming.order.index(label)
        _check_one_order(model, set(map(str, (label, *origin.classes))))
    if _is_number(label):
        _check_numbers(model, {label, *origin.classes})
        label = label if label in (model.labels or ()) else int(label)  # 01 names the class 1
    return class_index(model, str(label))


def _has_no_names(model: Model) -> bool:
    return all(name == f"class {index}" for index, name in enumerate(model.labels or [""]))


def _check_one_order(model: Model, names: set[str]) -> None:
    """Classes that are named by numbers may have been sorted as text for training, as torchvision sorts folders."""
    every = names if len(names) == model.num_outputs else set(map(str, range(model.num_outputs)))
    if not names <= every or not all(map(_is_number, names)):
        return
    as_text, as_numbers = sorted(every), sorted(every, key=int)
    if any(name in names for name, other in zip(as_text, as_numbers, strict=True) if name != other):
        if len(every) <= _MOST_PRINTED:
            first, second = (f"--labels {','.join(order)}" for order in (as_text, as_numbers))
        else:
            first = f"--labels a text file with one name on each line, starting {', '.join(as_text[:5])}"
            second = f"starting {', '.join(as_numbers[:5])}"
        raise InputError(
            f"The classes are named by numbers, and {model.name} does not say in which order it has them. "
            f"Give {first} if they were sorted as text for training, as by ImageFolder, or else {second}."
        )


def _is_number(label: str | int) -> bool:
    return str(label).removeprefix("-").isdecimal()


def _check_numbers(model: Model, labels: Collection[str | int]) -> None:
    """Numbers must all be names of the model's classes, or else all be indices."""
    numbers, names = sorted({int(label) for label in labels if _is_number(label)}), model.labels or []
    if set(map(str, labels)) <= set(names):
        return
    if names and all(map(_is_number, names)):
        if unknown := [number for number in numbers if str(number) not in names]:
            raise InputError(
                f"The data has the label {unknown[0]}, but the classes of {model.name} are named {some(names)}. "
                "Correct the labels, or give --labels."
            )
    elif len(numbers) > 1 and (numbers[0] < 0 or numbers[-1] >= model.num_outputs):
        raise InputError(
            f"The labels run from {numbers[0]} to {numbers[-1]}, but {model.name} has no class "
            f"{numbers[0] if numbers[0] < 0 else numbers[-1]}: it counts from 0 to {model.num_outputs - 1}. "
            "Count the labels from 0, or name each output with --labels, as in 1,2,3."
        )


def label_index(model: Model, example: Example, label: str | int) -> int:
    try:
        return label_class(model, label, example)
    except InputError as error:
        raise InputError(f"{example.name}: {error} --target top ignores the labels.") from error


def known_classes(model: Model, examples: Sequence[Example]) -> Tensor | None:
    """Each image's class, or None unless the model has an output for every label."""
    try:
        return classes_of(model, examples)
    except InputError:
        return None


def classes_of(model: Model, examples: Sequence[Example]) -> Tensor:
    if model.labels is None or model.num_outputs < 2:
        raise InputError(f"{model.name} has no classes. Give --model a folder from 'vitscope probe', or --labels.")
    check_labels(examples)
    first = {example.label: example for example in examples}
    indices = {label: label_index(model, example, label or 0) for label, example in first.items()}
    return torch.tensor([indices[example.label] for example in examples])
