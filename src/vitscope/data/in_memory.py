"""Lists of images, and the items that they and torch's data sets hold."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vitscope.data.columns import LABEL_NAMES
from vitscope.data.example import Example
from vitscope.data.label_sets import Fractional, MultiHot
from vitscope.data.listing import Label, Listing
from vitscope.data.tables import column_key
from vitscope.errors import InputError

_IMAGE_KEYS = "image", "img", "pixel_values"


def list_items(items: Sequence[Any]) -> Listing:
    """Each is an image, an (image, label) pair, a dict or an `Example`."""

    def example(position: int, item: Any) -> Example:
        image, label = item_parts(item)
        return Example(str(image if isinstance(image, str | os.PathLike) else position), image, plain_label(label))

    return Listing.of([item if isinstance(item, Example) else example(i, item) for i, item in enumerate(items)])


def plain_label(label: Any) -> Label:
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


def item_parts(item: Any) -> tuple[Any, Any]:
    """(image, label) from an image, a tuple or a dict."""
    if not isinstance(item, Mapping):
        return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)
    images = [key for key in _IMAGE_KEYS if key in item]
    labels = ["label"] if "label" in item else [key for key in item if column_key(str(key)) in LABEL_NAMES]
    if not images or len(labels) > 1:
        raise InputError(f"An item of the data has the keys {', '.join(map(str, item))}. Use 'image' and 'label'.")
    return item[images[0]], item[labels[0]] if labels else None
