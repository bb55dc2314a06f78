"""Recognising a model's training images, so that it is never scored on them.

A model stores a key for each training image, as KIND:DIGEST. For a file, the digest is of its bytes, and the kind
includes its size, so that most other files need not be read. For any other image, the digest is of its pixels.
Some stored models have keys with no kind, which are digests of the files' absolute paths.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from vitscope.compact.splits import images_of, without_cases_of
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import named_splits, read_data
from vitscope.data.example import Example
from vitscope.data.listing import case_of
from vitscope.data.source import Data
from vitscope.data.splits import standard_split
from vitscope.errors import InputError
from vitscope.runs.keys import digest


def held_out(data: DataLike, trained_on: list[str], progress: bool = False) -> Sequence[Example]:
    """Return the data's test or validation split, or else all its images, without `trained_on` and their cases."""
    split = min(named_splits(data) & {"val", "test"}, default=None)
    examples, keys = read_data(data, split=split, progress=progress), set(trained_on)
    kinds = {key.rpartition(":")[0] for key in keys}
    by_path = "" in kinds

    def is_training_image(example: Example) -> bool:
        if by_path:
            return _is_file(example) and digest(os.path.realpath(example.source)) in keys
        return _kind(example) in kinds and content_key(example) in keys

    trained, rest = list[Example](), list[Example]()
    for example in examples:
        (trained if is_training_image(example) else rest).append(example)
    if split and any(case_of(example) is not None for example in rest):
        trained += filter(is_training_image, read_data(data, split="train"))
    rest = without_cases_of(trained, rest)
    if not rest:
        raise InputError("The model was trained on all of these images, or on their cases. Give held-out images.")
    is_scored = any(example.label is not None for example in examples)
    if by_path and len(rest) == len(examples) and is_scored and not (split or _is_called_held_out(Data.of(data))):
        raise InputError(
            "This model knows its training images only by their paths, and none matches, so these may include them. "
            "Move the data back, give held-out images in a folder or a table called test, or as --split test, "
            "or skip the scores with --label-column none."
        )
    return rest


def _is_called_held_out(data: Data) -> bool:
    name = Path(data.source).stem if isinstance(data.source, str | os.PathLike) else ""
    return standard_split(data.split or name) in ("val", "test")


def content_key(example: Example) -> str:
    if not _is_file(example):
        return f"{_kind(example)}:{digest(images_of([example]).tobytes())}"
    try:
        with open(example.source, "rb") as file:
            return f"{_kind(example)}:{digest(file.read())}"
    except OSError as error:
        raise InputError(f"Cannot read {example.source}: {error.strerror}. Check the file.") from error


def _kind(example: Example) -> str:
    return f"file-{os.path.getsize(example.source)}" if _is_file(example) else "pixels"


def _is_file(example: Example) -> bool:
    return isinstance(example.source, str | os.PathLike) and os.path.isfile(example.source)
