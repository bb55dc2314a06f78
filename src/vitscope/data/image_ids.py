"""Ids that name an image by what it is, so that a link or a drawing never comes to mean another image.

An id is CONTENTS-SIZE-NAME. The contents identify the image. A file's size finds it again after it has moved, without
reading any other file. The name tells copies apart, and finds an image that is not a file.
"""

import os
from collections.abc import Sequence
from functools import cached_property

from vitscope.data.example import Example
from vitscope.data.image_keys import contents_key
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.runs.keys import digest

_UNREADABLE = "unreadable"


def image_id(example: Example, preprocess: Preprocess) -> str:
    return f"{_contents(example, preprocess)}-{_size(example)}-{_name(example)}"


def contents_of(identifier: str) -> str:
    """Return the part of an id that stays the same when its image moves."""
    return identifier.partition("-")[0]


class ImageIndex:
    """Finds images among `examples` by their ids."""

    def __init__(self, examples: Sequence[Example], preprocess: Preprocess) -> None:
        self._examples, self._preprocess = examples, preprocess

    def in_place(self, wanted: str) -> Example | None:
        """Return the image if it still has the name that it had."""
        return self._among(self._by_name.get(wanted.rpartition("-")[2], []), wanted)

    def moved(self, wanted: str) -> Example | None:
        """Return any file with the image's contents."""
        size = wanted.partition("-")[2].partition("-")[0]
        return self._among(self._by_size.get(size, []) if size else [], wanted)

    def find(self, wanted: str) -> Example | None:
        return self.in_place(wanted) or self.moved(wanted)

    def _among(self, rows: Sequence[int], wanted: str) -> Example | None:
        candidates, contents = (self._examples[row] for row in rows), contents_of(wanted)
        return next((each for each in candidates if _contents(each, self._preprocess) == contents), None)

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        return _rows_by([_name(example) for example in self._examples])

    @cached_property
    def _by_size(self) -> dict[str, list[int]]:
        return _rows_by([_size(example) for example in self._examples])


def _rows_by(keys: Sequence[str]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    return rows


def _contents(example: Example, preprocess: Preprocess) -> str:
    """A photo that is not a file counts by its own pixels, so that its id is the same for every model."""
    try:
        if example.file:
            return contents_key(example, preprocess)
        image = example.read(preprocess)
    except (InputError, OSError):  # whoever reads the image reports why that fails
        return _UNREADABLE
    return digest(image.photo.tobytes() if image.photo else image.pixels)


def _size(example: Example) -> str:
    return f"{example.file.stat().st_size:x}" if example.file else ""


def _name(example: Example) -> str:
    is_path = isinstance(example.source, os.PathLike)
    return digest(os.path.abspath(example.source) if is_path else example.name)[:6]
