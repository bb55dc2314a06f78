"""The images that the server may show. An image of the data is known by its number, and an upload by a hash."""

import io
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitscope.data.arrays import is_taken_as_stored
from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.data.images import ARRAYS, MAX_DOWNLOAD, SUFFIXES, decode, is_url, measured, read_image
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.runs.files import write_bytes
from vitscope.runs.keys import digest, stamp

THUMBNAIL = 200  # pixels, on the longer side
UNNAMED = "IMAGE"  # the placeholder in a command for a tensor, which has no file


class Images:
    """Looks up images by their key.

    Attributes:
        examples: The images of the data.
        folder: Where uploads are saved. Images of the data that have no file of their own are saved there too, so that
            a command can name them.
        preprocess: The model's preprocessing, which also turns a multi-band array into a picture.
    """

    def __init__(self, examples: Sequence[Example], folder: Path, preprocess: Preprocess) -> None:
        self.examples, self.folder, self.preprocess = examples, folder, preprocess
        self._uploads: dict[str, Example] = {}
        self.reading = threading.RLock()  # one read at a time: a shard has one reader, and photos can be large

    def example(self, key: str) -> Example:
        if key in self._uploads:
            return self._uploads[key]
        if key.isdecimal() and len(key) < 12 and int(key) < len(self.examples):
            with self.reading:
                return self.examples[int(key)]
        raise InputError("The server has no such image. Choose one under Images, or open it again.")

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
            return self._keep(content.getvalue(), ".npy")
        read_image(source, self.preprocess.levels).save(content, "png")
        return self._keep(content.getvalue(), ".png")

    def version(self, key: str) -> tuple[Any, ...]:
        """Return a value that changes when the image's file is rewritten."""
        source = self.example(key).source
        return key, stamp(source) if isinstance(source, str | Path) and os.path.isfile(source) else None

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

    def thumbnail(self, key: str) -> bytes:
        with self.reading:
            image = self.example(key).read(self.preprocess)
        picture: Image.Image = image.photo or self.preprocess.restore(image.pixels)
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        content = io.BytesIO()
        picture.save(content, "jpeg", quality=85)
        return content.getvalue()

    def add_upload(self, name: str, content: bytes) -> str:
        """Save an upload and return its key. `name` is never used as a path, and an unreadable image is not saved."""
        with self.reading:
            decode(name, content)
        suffix = PurePath(name).suffix.lower()
        key = f"upload-{digest(name, content)}"
        self._uploads[key] = Example(name, Path(self._keep(content, suffix if suffix in SUFFIXES - ARRAYS else "")))
        return key

    def _call(self, read: Callable[[], Any]) -> Any:
        with self.reading:
            return read()

    def _keep(self, content: bytes, suffix: str) -> str:
        path = self.folder / f"{digest(content)}{suffix}"
        if not path.is_file():
            write_bytes(path, content)
        return str(path)


def check_upload_size(name: str, size: int) -> None:
    if size > MAX_DOWNLOAD:
        raise InputError(f"{name} is larger than {MAX_DOWNLOAD >> 20} MB. Shrink or crop it.")
