"""Recognising images: by their stamp, which is quick, or by their contents, which survive a copy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import xxhash

from vitscope.data.dataset import read_batches, readers
from vitscope.data.example import Composed, Example
from vitscope.data.preprocess import Preprocess
from vitscope.runs.keys import digest, stamp
from vitscope.runs.workers import WORKERS

_SAMPLED = 64  # the most images in memory that a stamp reads


def images_stamp(examples: Sequence[Example], preprocess: Preprocess) -> str:
    """Return a key for resuming a pass. It changes when an image is added, moved or rewritten.

    It opens no file, and reads only a sample of the images that are not files.
    """
    sampled = _sampled(examples)

    def identity(index: int, example: Example) -> object:
        if file := example.file:
            return example.name, *stamp(file)
        return _pixels_key(example, preprocess) if index in sampled else example.name

    return digest([identity(*pair) for pair in enumerate(examples)])


def with_sample_composed(examples: Sequence[Example], preprocess: Preprocess) -> Sequence[Example]:
    """Compose the images that a stamp will read, so that a pass over them need not compose them again."""
    places = [index for index in _sampled(examples) if isinstance(examples[index].source, Composed)]
    if not places:
        return examples
    composed = list(examples)
    for place, read in zip(places, readers([examples[place] for place in places], preprocess, WORKERS), strict=True):
        composed[place] = replace(examples[place], source=read().pixels)
    return composed


def _sampled(examples: Sequence[Example]) -> range:
    return range(0, len(examples), len(examples) // _SAMPLED + 1)


def contents_key(example: Example, preprocess: Preprocess) -> str:
    """Return a key of the file's bytes, or of the model's input if the image is not a file."""
    if file := example.file:
        return xxhash.xxh3_64_hexdigest(file.read_bytes())
    return _pixels_key(example, preprocess)


class ImageKey(NamedTuple):
    """What a stored result keeps of an image that it will read again. The image is unchanged if either key is.

    Attributes:
        pixels: A key of the model's input. It stays the same if the file is saved again without loss.
        file: A key of the file and the preprocessing, or None if the image is not a file. It stays the same if another
            version of an image library rounds differently.
    """

    pixels: str
    file: str | None


def image_keys(examples: Sequence[Example], preprocess: Preprocess) -> list[ImageKey]:
    """Read every image, and return its keys."""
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
        if not is_same_file and key.pixels != _pixels_key(example, preprocess):
            return example
    return None


def _pixels_key(example: Example, preprocess: Preprocess) -> str:
    return digest(example.read(preprocess).pixels)


def _file_key(example: Example, preprocess: Preprocess) -> str | None:
    return digest(replace(preprocess, origin=""), contents_key(example, preprocess)) if example.file else None
