"""Lists and torch's data sets."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from vitscope.data.columns import LABEL_NAMES
from vitscope.data.example import Example
from vitscope.data.label_sets import Fractional, MultiHot
from vitscope.data.listing import Label, Listing, Naming
from vitscope.data.tables import column_key
from vitscope.errors import InputError

_IMAGE_KEYS = "image", "img", "pixel_values"
_LISTING_LABELS = "DatasetFolder", "CIFAR10", "MNIST"  # torchvision's, with the classes that inherit their items


class _UnnamedLabel(InputError):
    """It stops only the commands that use labels."""


def list_items(items: Sequence[Any]) -> Listing:
    """Each is an image, an (image, label) pair, a dict or an `Example`."""

    def example(position: int, item: Any) -> Example:
        image, label = _parts(item)
        return Example(str(image if isinstance(image, str | os.PathLike) else position), image, _plain(label))

    return Listing.of([item if isinstance(item, Example) else example(i, item) for i, item in enumerate(items)])


def list_dataset(dataset: Any) -> Listing:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError("The Dataset has no length or indexing. Give a map-style Dataset, or a list of images.")
    try:
        labels, doubt = _named_as_wrapped(dataset, _labels(dataset, range(len(dataset)))), None
    except _UnnamedLabel as error:
        labels, doubt = [None] * len(dataset), str(error)

    def image(index: int) -> Any:
        return _parts(dataset[index])[0]

    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset]
    orders = [names for part in parts if (names := _class_names(part))]
    naming = Naming.declared(orders) if orders and all(isinstance(label, str) for label in labels) else Naming()
    listing = Listing(labels, lambda index: Example(str(index), partial(image, index), labels[index]), naming=naming)
    return listing.doubted(doubt) if doubt else listing


def _labels(dataset: Any, indices: Sequence[int]) -> list[Label]:
    """Return the labels of these items, as names if the data set or its parent has class names."""
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        return _labels(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if isinstance(dataset, ConcatDataset) and type(dataset).__getitem__ is ConcatDataset.__getitem__:
        by_index, starts = dict[int, Label](), [0, *dataset.cumulative_sizes]
        for part, (start, end) in zip(dataset.datasets, pairwise(starts), strict=True):
            inside = [index for index in indices if start <= index < end]
            by_index.update(zip(inside, _labels(part, [index - start for index in inside]), strict=True))
        return [by_index[index] for index in indices]
    listed, is_transformed = _listed_labels(dataset), getattr(dataset, "target_transform", None)
    if listed is not None and not is_transformed and _has_known_items(dataset):
        return _named(dataset, [_plain(listed[index]) for index in indices])
    labels = [_plain(_parts(dataset[index])[1]) for index in indices]
    is_changed = listed is not None and any(
        isinstance(listed[index], Real) and listed[index] != label for index, label in zip(indices, labels, strict=True)
    )
    return labels if is_transformed or is_changed else _named(dataset, labels)


def _listed_labels(dataset: Any) -> Sequence[Any] | None:
    """The labels that `classes` refers to. An ImageFolder's items follow its `samples`, and not its `targets`."""
    is_folder = any(parent.__name__ == "DatasetFolder" for parent in type(dataset).__mro__)
    listed: Any = [sample[1] for sample in dataset.samples] if is_folder else getattr(dataset, "targets", None)
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    return listed if isinstance(listed, list | tuple) and len(listed) == len(dataset) else None


def _has_known_items(dataset: Any) -> bool:
    """Whether its items are known to have the listed labels, which saves reading each image."""
    method = type(dataset).__getitem__
    return method.__module__.startswith("torchvision.") and method.__qualname__.partition(".")[0] in _LISTING_LABELS


def _named(dataset: Any, labels: list[Label]) -> list[Label]:
    if not (names := getattr(dataset, "classes", None)):
        return labels
    if unnamed := [label for label in labels if isinstance(label, int) and not 0 <= label < len(names)]:
        raise _UnnamedLabel(
            f"The Dataset has the label {unnamed[0]}, but its `classes` names only 0 to {len(names) - 1}. "
            "Number the classes from 0, and leave out any unlabelled items."
        )
    return [names[label] if isinstance(label, int) else label for label in labels]


def _named_as_wrapped(dataset: Any, labels: list[Label]) -> list[Label]:
    """Use the class names of a wrapped data set, provided that the wrapper has changed none of the labels."""
    inner, names = _wrapped(dataset), _class_names(dataset)
    if inner is None or not names or not all(isinstance(label, int) and 0 <= label < len(names) for label in labels):
        return labels
    indices = dataset.indices if isinstance(dataset, Subset) else range(len(inner))
    named: list[Label] = [names[int(label or 0)] for label in labels]
    with suppress(_UnnamedLabel):
        if len(indices) == len(named) and named == _labels(inner, list(map(int, indices))):
            return named
    return labels


def _wrapped(dataset: Any) -> Any:
    held = [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, Dataset)]
    return held[0] if len(held) == 1 and hasattr(held[0], "__len__") else None


def _class_names(dataset: Any) -> Sequence[str] | None:
    return None if dataset is None else getattr(dataset, "classes", None) or _class_names(_wrapped(dataset))


def _plain(label: Any) -> Label:
    if label is None or isinstance(label, str):
        return label
    values = np.ravel(label.tolist() if hasattr(label, "tolist") else label)
    is_numeric = values.dtype.kind in "biuf" and np.isfinite(values).all()
    if is_numeric and values.size == 1:
        return Fractional(values[0]) if values[0] % 1 else int(values[0])
    if is_numeric and hasattr(label, "shape") and len(label.shape) == 1 and np.isin(values, (0, 1)).all():
        return MultiHot(";".join(map(str, values.astype(int))))  # a plain list might be one of indices
    raise InputError(
        "The data has several labels for an image, or a label that is not a class. "
        "Give one index, name or number, or a tensor with 0 or 1 for each label."
    )


def _parts(item: Any) -> tuple[Any, Any]:
    """(image, label) from an image, a tuple or a dict."""
    if not isinstance(item, Mapping):
        return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)
    images = [key for key in _IMAGE_KEYS if key in item]
    labels = ["label"] if "label" in item else [key for key in item if column_key(str(key)) in LABEL_NAMES]
    if not images or len(labels) > 1:
        raise InputError(f"An item of the data has the keys {', '.join(map(str, item))}. Use 'image' and 'label'.")
    return item[images[0]], item[labels[0]] if labels else None
