"""Keys by which a saved audit notices that any pixel of an image has changed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vitscope.data.dataset import read_batches
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.runs.keys import digest


class ImageKey(NamedTuple):
    """An image is unchanged if either of its keys is.

    Attributes:
        pixels: A key of the model's input. It stays the same if the file is saved again without loss.
        file: A key of the file and the preprocessing, or None if the image is not a file. It stays the same if another
            version of an image library rounds differently.
    """

    pixels: str
    file: str | None


def image_keys(examples: Sequence[Example], preprocess: Preprocess) -> list[ImageKey]:
    batches = read_batches(examples, preprocess, 8)
    return [
        ImageKey(digest(pixels), _file_key(example, preprocess))
        for batch, _, stacked in batches
        for example, pixels in zip(batch, stacked, strict=True)
    ]


def first_changed(examples: Sequence[Example], preprocess: Preprocess, keys: Sequence[ImageKey]) -> Example | None:
    """Return the first image that no longer has its key, if there is one."""
    for example, key in zip(examples, keys, strict=True):
        is_same_file = key.file is not None and key.file == _file_key(example, preprocess)
        if not is_same_file and key.pixels != digest(example.read(preprocess).pixels):
            return example
    return None


def _file_key(example: Example, preprocess: Preprocess) -> str | None:
    if file := example.file:
        return digest(replace(preprocess, origin=""), file.read_bytes())
    return None
