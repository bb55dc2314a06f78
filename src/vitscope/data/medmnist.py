"""MedMNIST's .npz files: train_images and train_labels, and the same for val and test."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from vitscope.data.example import Example
from vitscope.errors import InputError, first_line
from vitscope.runs.memory import check_memory

MAX_BYTES = 32 * 10**9  # of one array, unpacked; the largest of MedMNIST, PathMNIST at 224 px, has 14 GB


def splits_of(path: Path) -> set[str]:
    with _opened(path) as archive:
        return {name.removesuffix("_images.npy") for name in archive.namelist() if name.endswith("_images.npy")}


def read_npz(path: Path, split: str) -> list[Example]:
    """Shapes are checked in the arrays' headers, before anything is unpacked."""
    names = [f"{split}_images", f"{split}_labels"]
    with _opened(path) as archive:
        present = [name.removesuffix(".npy") for name in archive.namelist()]
        if not set(names) <= set(present):
            raise InputError(
                f"{path} is not a MedMNIST file: it holds {', '.join(present[:8]) or 'nothing'}. "
                f"Save the arrays as {' and '.join(names)}."
            )
        (shape, dtype), (labels_shape, _) = (_header(path, archive, name) for name in names)
        if not (len(shape) == 3 or (len(shape) == 4 and shape[3] in (1, 3))):
            raise InputError(
                f"{path} has 3-D images, or another shape than (N, H, W) or (N, H, W, 3): {shape}. Use a 2-D set."
            )
        if math.prod(labels_shape) != shape[0]:
            raise InputError(
                f"{path} has several labels for each image, or too few: {labels_shape} for {shape[0]} images. "
                "Use a set with one label for each image."
            )
        if dtype != np.uint8:
            raise InputError(f"{path} has images of {dtype}. Save them as uint8, from 0 to 255.")
        with np.load(path) as arrays:
            images, labels = (arrays[name] for name in names)
    if labels.dtype.kind in "fb" and (labels == labels.round()).all():
        labels = labels.astype(int)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8", "replace")
    return [Example(f"{split}_{i}", image, str(labels.flat[i])) for i, image in enumerate(images)]


def _header(path: Path, archive: zipfile.ZipFile, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with archive.open(f"{name}.npy") as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    if (size := math.prod(shape) * dtype.itemsize) > MAX_BYTES:
        raise InputError(
            f"{name} in {path} unpacks to {size / 1e9:,.0f} GB, over the limit of {MAX_BYTES / 1e9:.0f}. "
            "Save the images as files in class folders."
        )
    check_memory(torch.device("cpu"), size, f"Use a smaller size of {path.name}, or save its images in class folders.")
    return shape, dtype


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a MedMNIST file ({first_line(error)}). Download it again.") from error
