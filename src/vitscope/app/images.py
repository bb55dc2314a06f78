"""The images that the server may show. Each is known by a key, which is its id from `data.image_ids`."""

import io
import os
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitscope.app.pictures import whole_picture
from vitscope.data.arrays import is_taken_as_stored
from vitscope.data.dataset import sample
from vitscope.data.example import Example, Input
from vitscope.data.image_ids import ImageIndex, image_id
from vitscope.data.images import ARRAYS, MAX_DOWNLOAD, SUFFIXES, decode, is_url, measured, read_image
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.runs.files import write_bytes
from vitscope.runs.keys import digest, stamp

THUMBNAIL = 200  # pixels, on the longer side
UNNAMED = "IMAGE"  # the placeholder in a command for a tensor, which has no file
UPLOADS, COPIES = "vitscope-uploads", "vitscope-copies"  # never read as data, even if --out is inside the data folder
_LONGEST_NAME = 50  # characters of an upload's name

Version = tuple[int, int] | None


class Images:
    """Looks up images by their key.

    Args:
        examples: The images of the data.
        others: Functions that return further images that a link may name, such as the test images.
        out: Uploads are saved in it. So are images of the data that have no file, so that a command can name them.
        preprocess: The model's preprocessing, which also turns a multi-band array into a picture.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        others: Sequence[Callable[[], Sequence[Example]]],
        out: Path,
        preprocess: Preprocess,
    ) -> None:
        self.examples, self.preprocess, self._out = examples, preprocess, out
        self._others, self._of_data = others, ImageIndex(examples, preprocess)
        self._known: dict[str, tuple[Example, Version]] = {}
        self.reading = threading.RLock()  # one read at a time: a shard has one reader, and photos can be large

    def key(self, example: Example) -> str:
        with self.reading:
            key = image_id(example, self.preprocess)
        self._known[key] = example, version(example)
        return key

    def example(self, key: str) -> Example:
        if (known := self._known.get(key)) and version(known[0]) == known[1]:
            return known[0]
        with self.reading:
            example = self._of_data.in_place(key) or self._search(key)
        self._known[key] = example, version(example)
        return example

    def _search(self, key: str) -> Example:
        """An image that is still in its place comes before any copy of it."""
        indexes = [self._of_data, ImageIndex(self.uploads(), self.preprocess), *self._of_others]
        for find in ImageIndex.in_place, ImageIndex.moved:
            for index in indexes:
                if example := find(index, key):
                    return example
        raise InputError(
            "The server has no such image: it was changed or removed, or is from other data. Choose one under Images."
        )

    @cached_property
    def _of_others(self) -> list[ImageIndex]:
        return [ImageIndex(read(), self.preprocess) for read in self._others]

    def source(self, key: str) -> Any:
        """Return the image to pass to the library. It is a file wherever possible, so that a command gets the same."""
        source = self.example(key).source
        source = self._call(source) if callable(source) else source
        if isinstance(source, Tensor) and not source.is_floating_point():
            source = source.cpu().numpy()
        if isinstance(source, str | os.PathLike):
            return source if is_url(source) else os.path.abspath(source)
        if isinstance(source, Tensor):
            return source
        content = io.BytesIO()
        if isinstance(source, Image.Image) and (deep := measured(source)) and is_taken_as_stored(deep, self.preprocess):
            source = deep.numbers
        if isinstance(source, np.ndarray) and (source.dtype != np.uint8 or self.preprocess.channels not in (1, 3)):
            np.save(content, source)
            return self._copy(content.getvalue(), ".npy")
        read_image(source, self.preprocess.levels).save(content, "png")
        return self._copy(content.getvalue(), ".png")

    def sample(self, limit: int, seed: int) -> list[Example]:
        """Return a sample of the data, which is safe to read while thumbnails are being read."""
        with self.reading:
            chosen = sample(self.examples, limit, seed)
        return [
            replace(each, source=partial(self._call, each.source)) if callable(each.source) else each for each in chosen
        ]

    def word(self, key: str) -> str:
        """Return the image's name in a command."""
        source = self.source(key)
        return source if isinstance(source, str) else UNNAMED

    def read(self, key: str, preprocess: Preprocess) -> Input:
        with self.reading:
            return self.example(key).read(preprocess)

    def thumbnail(self, key: str) -> bytes:
        picture = whole_picture(self.read(key, self.preprocess), self.preprocess)
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        content = io.BytesIO()
        picture.save(content, "jpeg", quality=85)
        return content.getvalue()

    def uploads(self) -> list[Example]:
        """Return the newest first. A file's name is a hash, a hyphen, and the name that it was uploaded under."""
        files = sorted((self._out / UPLOADS).glob("[!.]*-*"), key=os.path.getmtime, reverse=True)
        return [Example(file.name.partition("-")[2], file) for file in files]

    def add_upload(self, name: str, content: bytes) -> str:
        """Save an upload and return its key. An unreadable image is not saved."""
        with self.reading:
            decode(name, content)
        stem, suffix = re.sub(r"[^\w -]", "_", PurePath(name).stem)[:_LONGEST_NAME], PurePath(name).suffix.lower()
        safe_name = stem + (suffix if suffix in SUFFIXES - ARRAYS else "")
        file = self._out / UPLOADS / f"{digest(content)[:8]}-{safe_name}"
        write_bytes(file, content)
        return self.key(Example(safe_name, file))

    def remove_upload(self, key: str) -> None:
        file = self.example(key).file
        if not file or file.parent != self._out / UPLOADS:
            raise InputError("That image is not an upload, so the workbench leaves its file alone.")
        file.unlink()

    def _call(self, read: Callable[[], Any]) -> Any:
        with self.reading:
            return read()

    def _copy(self, content: bytes, suffix: str) -> str:
        path = self._out / COPIES / f"{digest(content)}{suffix}"
        if not path.is_file():
            write_bytes(path, content)
        return str(path)


def version(example: Example) -> Version:
    """Return a value that changes when the image's file is rewritten."""
    return stamp(example.file) if example.file else None


def check_upload_size(name: str, size: int) -> None:
    if size > MAX_DOWNLOAD:
        raise InputError(f"{name} is larger than {MAX_DOWNLOAD >> 20} MB. Shrink or crop it.")
