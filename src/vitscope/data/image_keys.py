"""Recognising images: by their stamp, which is quick, or by their contents, which survive a copy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash

from vitscope.data.dataset import readers
from vitscope.data.example import Embedded, Example
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.runs.keys import digest, stamp
from vitscope.runs.progress import progress_bar
from vitscope.runs.workers import WORKERS

_READ_TWICE = 16  # images


def quick_stamp(example: Example) -> object:
    """Return what changes with an image and takes no decoding, or None if its source has no such thing."""
    source = example.source
    if file := example.file:
        return example.name, *stamp(file)
    if isinstance(source, Embedded) and (version := source.version()):
        return example.name, version
    if isinstance(source, np.ndarray):
        return source.shape, str(source.dtype), xxhash.xxh3_64_hexdigest(source.tobytes())
    return None


def images_stamp(examples: Sequence[Example], preprocess: Preprocess, progress: bool = False) -> str:
    """Return a key for resuming a pass. It changes when any image is added, moved or rewritten.

    It reads the images that have no `quick_stamp`, such as those of a torch `Dataset`.
    """
    stamps = list(map(quick_stamp, examples))
    if unstamped := [place for place, known in enumerate(stamps) if known is None]:
        reads = readers((examples[place] for place in unstamped), preprocess, WORKERS)
        with progress_bar("Recognising the images", len(unstamped), progress) as advance:
            for place, read in zip(unstamped, reads, strict=True):
                stamps[place] = digest(read().pixels)
                advance(1)
    return digest(stamps)


def check_repeatable(examples: Sequence[Example], preprocess: Preprocess) -> None:
    """Raise if the source gives another image at each reading, as a `Dataset` with random transforms does."""
    for example in examples[:_READ_TWICE]:
        if callable(example.source) and _pixels_key(example, preprocess) != _pixels_key(example, preprocess):
            raise InputError(
                f"Image {example.name} of the data differs each time that it is read, so its cues cannot be located. "
                "Leave out the data's random transforms."
            )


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


def file_keys(examples: Sequence[Example], preprocess: Preprocess) -> list[str | None]:
    return [_file_key(example, preprocess) for example in examples]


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
