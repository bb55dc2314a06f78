"""The column types of Hugging Face's `datasets`, which its objects and its parquet files share."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from vitscope.data.columns import IMAGE_NAMES
from vitscope.data.images import decode, is_url
from vitscope.data.synsets import imagenet_classes
from vitscope.data.tables import cell_text, column_key
from vitscope.errors import InputError
from vitscope.extras import require


def import_datasets(purpose: str) -> Any:
    return require("datasets", "datasets", purpose)


def embedded_columns(features: Mapping[str, Any]) -> list[str]:
    """Return the columns of encoded images, or else a column of preprocessed pixels."""
    from datasets import Image

    def holds_images(name: str, feature: Any) -> bool:
        if getattr(feature, "dtype", None) in ("binary", "large_binary"):
            return not IMAGE_NAMES.isdisjoint(column_key(name).split("_")) or name in ("bytes", "jpg", "png", "data")
        return isinstance(feature, Image) or (isinstance(feature, Mapping) and "bytes" in feature)

    encoded = [name for name, feature in features.items() if holds_images(name, feature)]
    return encoded or [name for name in features if name == "pixel_values"]


def declared_classes(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """The names of each `ClassLabel`. ImageNet's become synsets, since copies of it spell its classes differently."""
    declared = {name: list(feature.names) for name, feature in features.items() if hasattr(feature, "names")}
    for name, classes in declared.items():
        if len(classes) == 1000 and classes[0].startswith("tench") and classes[1].startswith("goldfish"):
            declared[name] = list(imagenet_classes())
    return declared


def cell_texts(values: Sequence[Any], classes: Sequence[str] | None, where: str) -> Iterator[str]:
    """Return each value as text. A `ClassLabel` of -1 means that the label is withheld."""
    if classes is None:
        return map(cell_text, values)
    if (largest := max(filter(None, values), default=-1)) >= len(classes):
        raise InputError(f"{where} has the label {largest}, but names only {len(classes)} classes. Correct either.")
    return ("" if value is None or value < 0 else classes[value] for value in values)


def embedded_image(cell: Any, name: str, folder: Path) -> Any:
    if isinstance(cell, list):
        return torch.tensor(cell)
    content, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if content is not None:
        return decode(name, content)
    if path is None:
        raise InputError(f"Row {name} of the data has no image. Remove it.")
    return path if is_url(path) else folder / path
