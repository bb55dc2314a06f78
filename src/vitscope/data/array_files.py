"""The numbers in a file of bands, a volume or a video, with its header applied."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vitscope.data import dicom
from vitscope.data.images import check_pixels, dicom_header, measured
from vitscope.errors import InputError, first_line
from vitscope.extras import require

_VIDEOS = {".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ogv", ".webm", ".wmv"}
_POSITION_TOLERANCE = 0.1  # in voxels


class Grid(NamedTuple):
    """The voxels of a whole volume: its (frames, height, width), and for NIfTI, where they lie."""

    shape: tuple[int, ...]
    affine: np.ndarray | None = None


class Stored(NamedTuple):
    """A file's numbers. If `length` is set, the file has that many frames, and `values` holds only the chosen ones."""

    values: np.ndarray
    length: int | None = None
    affine: np.ndarray | None = None

    def grid(self, frames: np.ndarray) -> Grid:
        """`frames` are the values as (frames, channels, H, W)."""
        return Grid((self.length or len(frames), *frames.shape[-2:]), self.affine)


def evenly_spaced(length: int, count: int) -> list[int]:
    return [int(index) for index in np.linspace(0, length - 1, count).round()]


def read_stored(source: Any, frames: int) -> Stored:
    """Read a path or an array, for a model that takes this many `frames`, or 0 if it takes a 2-D image."""
    if not isinstance(source, str | os.PathLike):
        return Stored(np.asarray(source))
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        return _read(path, frames)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each format's decoder fails in ways of its own
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save it as .npy or TIFF.") from error


def read_mask(path: Path, frames: int, grid: Grid) -> Stored:
    """Read a volume's mask. If both are NIfTI files, its axes are turned to match the volume's."""
    mask = read_stored(path, frames)
    if mask.affine is None or grid.affine is None:
        return mask
    from nibabel import orientations

    turn = orientations.ornt_transform(*map(orientations.io_orientation, (mask.affine, grid.affine)))
    voxels = mask.values.T
    to_volume = np.linalg.solve(grid.affine, mask.affine @ orientations.inv_ornt_aff(turn, voxels.shape))
    corner = np.array([*grid.shape[::-1], 1])
    if (np.abs(to_volume - np.eye(4)) @ corner).max() < _POSITION_TOLERANCE:
        return Stored(orientations.apply_orientation(voxels, turn).T)
    if np.array_equal(mask.affine, np.eye(4)):  # a mask that was saved without a position
        return mask
    raise InputError(f"By its affine, the mask {path} lies on other voxels than its volume. Resample it to the volume.")


def _read(path: Path, frames: int) -> Stored:
    suffix, purpose = Path(path.name.lower().removesuffix(".gz")).suffix, f"Reading {path} as bands or frames"
    if suffix == ".npy":
        return Stored(np.asarray(np.load(path, mmap_mode="r")))
    if suffix == ".nii":
        volume = require("nibabel", "volumes", purpose).load(path)
        check_pixels(str(path), math.prod(volume.shape[:2]))
        return Stored(np.asarray(volume.dataobj).T, affine=volume.affine)  # it stores columns first
    if suffix in (".tif", ".tiff"):
        return _read_tiff(require("tifffile", "volumes", purpose), path)
    if suffix in _VIDEOS and frames:
        return _read_video(require("av", "volumes", purpose), path, frames)
    with path.open("rb") as file:
        if dicom.is_dicom(file.read(132)):
            file.seek(0)
            header = dicom_header(file, str(path))
            length = dicom.frame_count(header)
            if frames and length == 1:
                raise InputError(f"{path} is one slice, but the model takes a volume. Save the series as NIfTI.")
            indices = evenly_spaced(length, frames) if frames else range(length)
            return Stored(_stacked(dicom.frames(file, header, indices)), length)
    return Stored(np.asarray(require("imageio.v3", "volumes", purpose).imread(path)))


def _stacked(frames: Iterable[Image.Image]) -> np.ndarray:
    return np.stack([deep.numbers if (deep := measured(frame)) else np.asarray(frame) for frame in frames])


def _read_tiff(tifffile: Any, path: Path) -> Stored:
    with tifffile.TiffFile(path) as file:
        page = file.series[0].keyframe
        check_pixels(str(path), page.imagelength * page.imagewidth)
        values = file.asarray()
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and values.dtype.kind == "u":
        values = 2**page.bitspersample - 1 - values
    return Stored(values)


def _read_video(av: Any, path: Path, count: int) -> Stored:
    """Decode the video twice, to count its frames and to keep the chosen ones. A header's count can be wrong."""
    with av.open(str(path)) as video:
        check_pixels(str(path), video.streams.video[0].width * video.streams.video[0].height)
        length = sum(1 for _ in video.decode(video=0))
    indices = evenly_spaced(length, count)
    with av.open(str(path)) as video:
        upright = {
            index: np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            for index, frame in enumerate(video.decode(video=0))
            if index in indices
        }
    return Stored(np.stack([upright[index] for index in indices]), length)
