"""torch's data sets. Their labels are those of their items, and their `classes` name them only if they still apply."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from vitscope.data.example import Example
from vitscope.data.in_memory import item_parts, plain_label
from vitscope.data.listing import Label, Listing, Naming
from vitscope.errors import InputError
from vitscope.runs.progress import progress_bar

_LISTING_LABELS = "DatasetFolder", "CIFAR10", "MNIST"  # torchvision's, with the classes that inherit their items


class _UnnamedLabel(InputError):
    """It stops only the commands that use labels."""


def list_dataset(dataset: Any, used: Sequence[int] | None, progress: bool) -> Listing:
    """If only some items will be `used`, the others are not read, provided that those have their listed labels."""
    try:
        everything = range(len(dataset))
        labels, doubt = _labels(dataset, everything, used is not None, progress), None
        if used is not None and _labels(dataset, used, False, progress) != [labels[index] for index in used]:
            labels = _labels(dataset, everything, False, progress)
        labels = _named_as_wrapped(dataset, labels, progress)
    except _UnnamedLabel as error:
        labels, doubt = [None] * len(dataset), str(error)

    def image(index: int) -> Any:
        return item_parts(dataset[index])[0]

    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset]
    orders = [names for part in parts if (names := _class_names(part))]
    naming = Naming.declared(orders) if orders and all(isinstance(label, str) for label in labels) else Naming()
    listing = Listing(labels, lambda index: Example(str(index), partial(image, index), labels[index]), naming=naming)
    return listing.doubted(doubt) if doubt else listing


def length_of(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise InputError("The Dataset has no length or indexing. Give a map-style Dataset, or a list of images.")
    return len(dataset)


def _labels(dataset: Any, indices: Sequence[int], trusts_list: bool, progress: bool) -> list[Label]:
    """Return the labels of these items. With `trusts_list`, no item is read whose label the data set lists."""
    if isinstance(dataset, Subset) and type(dataset).__getitem__ is Subset.__getitem__:
        return _labels(dataset.dataset, [int(dataset.indices[index]) for index in indices], trusts_list, progress)
    if isinstance(dataset, ConcatDataset) and type(dataset).__getitem__ is ConcatDataset.__getitem__:
        by_index = dict[int, Label]()
        for part, (start, end) in zip(dataset.datasets, pairwise([0, *dataset.cumulative_sizes]), strict=True):
            inside = [index for index in indices if start <= index < end]
            labels = _labels(part, [index - start for index in inside], trusts_list, progress)
            by_index.update(zip(inside, labels, strict=True))
        return [by_index[index] for index in indices]
    if getattr(dataset, "target_transform", None):
        return _of_items(dataset, indices, progress)
    listed = _listed(dataset)
    if listed and (trusts_list or _has_known_items(dataset)):
        labels = [plain_label(listed[index]) for index in indices]
    else:
        labels = _of_items(dataset, indices, progress)
    originals = (_original_number(dataset, index, listed) for index in indices)
    is_renumbered = any(number not in (None, label) for number, label in zip(originals, labels, strict=True))
    return labels if is_renumbered else _named(dataset, labels)


def _of_items(dataset: Any, indices: Sequence[int], progress: bool) -> list[Label]:
    labels = []
    with progress_bar("Reading the labels", len(indices), progress) as advance:
        for index in indices:
            labels.append(plain_label(item_parts(dataset[index])[1]))
            advance(1)
    return labels


def _is_folder(dataset: Any) -> bool:
    return any(parent.__name__ == "DatasetFolder" for parent in type(dataset).__mro__)


def _listed(dataset: Any) -> Sequence[Any]:
    """The labels that the data set lists, if any. An ImageFolder's items follow its `samples`, not its `targets`."""
    listed: Any = [sample[1] for sample in dataset.samples] if _is_folder(dataset) else getattr(dataset, "targets", ())
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    has_all = isinstance(listed, list | tuple) and len(listed) == len(dataset)
    return listed if has_all and all(isinstance(label, Real | str) for label in listed) else ()


def _has_known_items(dataset: Any) -> bool:
    """Whether its items are known to have the listed labels."""
    method = type(dataset).__getitem__
    return method.__module__.startswith("torchvision.") and method.__qualname__.partition(".")[0] in _LISTING_LABELS


def _original_number(dataset: Any, index: int, listed: Sequence[Any]) -> Any:
    """The item's class as `classes` numbers it, or None if that is not known."""
    number = listed[index] if listed and isinstance(listed[index], Real) else None
    if not listed or not _is_folder(dataset):
        return number
    folder = str(dataset.samples[index][0]).removeprefix(str(dataset.root)).lstrip(os.sep).partition(os.sep)[0]
    return dataset.class_to_idx.get(folder, number)


def _named(dataset: Any, labels: list[Label]) -> list[Label]:
    if not (names := getattr(dataset, "classes", None)):
        return labels
    if unnamed := [label for label in labels if isinstance(label, int) and not 0 <= label < len(names)]:
        raise _UnnamedLabel(
            f"The Dataset has the label {unnamed[0]}, but its `classes` names only 0 to {len(names) - 1}. "
            "Correct those names or the labels, and leave out any unlabelled items."
        )
    return [names[label] if isinstance(label, int) else label for label in labels]


def _named_as_wrapped(dataset: Any, labels: list[Label], progress: bool) -> list[Label]:
    """Use the class names of a wrapped data set, provided that the wrapper has changed none of the labels."""
    inner, names = _wrapped(dataset), _class_names(dataset)
    if inner is None or not names or not all(isinstance(label, int) and 0 <= label < len(names) for label in labels):
        return labels
    indices = list(map(int, dataset.indices if isinstance(dataset, Subset) else range(len(inner))))
    named: list[Label] = [names[int(label or 0)] for label in labels]
    with suppress(_UnnamedLabel):
        if len(indices) == len(named) and named == _labels(inner, indices, True, progress):
            return named
    return labels


def _wrapped(dataset: Any) -> Any:
    held = [value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, Dataset)]
    return held[0] if len(held) == 1 and hasattr(held[0], "__len__") else None


def _class_names(dataset: Any) -> Sequence[str] | None:
    return None if dataset is None else getattr(dataset, "classes", None) or _class_names(_wrapped(dataset))
