"""The image reader. It turns every supported kind of image into upright 8-bit RGB."""

import io
import os
import sys
import urllib.request
import warnings
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vitscope.data import dicom
from vitscope.errors import InputError, first_line
from vitscope.extras import require

SAMPLE = Path(__file__).parent / "samples" / "chelsea.png"
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".apng", ".dcm", ".dicom", ".heic", ".heif", ".hif", ".jp2", ".jpe"}
SUFFIXES |= {".dib", ".j2c", ".j2k", ".jpc", ".jpf", ".jpx", ".mpo", ".pbm", ".pcx", ".pfm", ".pnm", ".psd"}
SUFFIXES |= {".dds", ".qoi", ".ras", ".sgi", ".tga"}
# These count as images only in a folder with no photos. Beside photos, they are often labels or by-products.
ARRAYS = {".avi", ".mkv", ".mov", ".mp4", ".nii", ".npy", ".webm"}
SUFFIXES |= ARRAYS
MAX_DOWNLOAD = 200 * 2**20
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
_HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
_PHOTOMETRIC = 262  # a TIFF tag
_DARK = 8192  # of 16 bits
_OTHER_BYTE = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA")
    for order, other in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
}

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def read_image(source: ImageSource) -> Image.Image:
    """Read a path, a URL, a PIL image or a uint8 array of shape (H, W), (H, W, C) or (C, H, W)."""
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    if isinstance(source, Image.Image):
        return _to_rgb(_upright(source))
    if isinstance(source, str | os.PathLike):
        return _to_rgb(decode(source))
    raise InputError(f"A {type(source).__name__} is not an image. Give a path, a URL, a PIL image or a uint8 array.")


def decode(source: str | os.PathLike[str], content: bytes | None = None) -> Image.Image:
    """The upright first frame of a file or a URL, in its own colour mode. The contents decide the format.

    With `content`, those bytes are decoded, and `source` only names them.
    """
    try:
        content = _download(str(source)) if content is None and is_url(source) else content
        with open(source, "rb") if content is None else io.BytesIO(content) as file:
            image, frames = _first_frame(file, str(source))
    except (InputError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{source} does not exist. Check the path.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{source} is not an image in a supported format. Save it as PNG or JPEG.") from error
    except Image.DecompressionBombError as error:
        raise _too_large(str(source)) from error
    except Exception as error:  # each format's decoder fails in ways of its own
        raise InputError(f"Cannot read {source}: {first_line(error)}. Replace it with a good copy.") from error
    if frames > 1:
        warnings.warn(f"{source} has {frames} frames; the first is used.", stacklevel=1)
    return image


def _first_frame(file: IO[bytes], name: str) -> tuple[Image.Image, int]:
    start = file.read(132)
    file.seek(0)
    if dicom.is_dicom(start):
        header = dicom.read_header(file, name)
        if "Rows" not in header:
            raise InputError(f"{name} is a DICOM file with no image. Leave it out.")
        check_pixels(name, header.Rows * header.Columns)
        return dicom.first_frame(file, header), int(header.get("NumberOfFrames") or 1)
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start[:40]:
        require("pillow_heif", "formats", f"Reading the HEIC file {name}").register_heif_opener()
    with Image.open(file) as image:
        check_pixels(name, image.width * image.height)
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a phone's JPEG also holds previews
        is_deep = bool(image.tile) and _raw_mode(image.tile[0]) in _OTHER_BYTE
        image.load()
        upright = _upright(image)
    return _deep_colour(file, upright) if is_deep else upright, frames


def _upright(image: Image.Image) -> Image.Image:
    """Pillow inverts a TIFF whose zero is white only if it has 8 bits or fewer, so deeper ones are marked."""
    upright = ImageOps.exif_transpose(image)
    if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0:
        upright.info["white_is_zero"] = True
    return upright


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _deep_colour(file: IO[bytes], high: Image.Image) -> Image.Image:
    """Pillow keeps only the `high` bytes of 16-bit colour.

    Dark images and transparent colours need the low ones too.
    """
    clear = high.info.get("transparency")
    if clear is None and np.asarray(high)[..., :3].max() >= _DARK >> 8:
        return high
    with Image.open(file) as low:
        for number, tile in enumerate(low.tile):
            other = _OTHER_BYTE[_raw_mode(tile)]
            low.tile[number] = tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        low.load()
        values = 256 * np.asarray(high, np.float32)[..., :3] + np.asarray(ImageOps.exif_transpose(low))[..., :3]
    colours = _eight_bits(values, "I;16", clear=(values == clear).all(2) if clear else None)
    return Image.fromarray(np.dstack([colours, np.asarray(high)[..., 3:]]))


def check_pixels(name: str, count: int) -> None:
    if count > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> InputError:
    return InputError(f"{name} has more than the limit of {MAX_PIXELS // 10**6} million pixels. Shrink or crop it.")


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"User-Agent": "vitscope"}), timeout=30
        ) as reply:
            size = reply.length or 0
            content: bytes = b"" if size > MAX_DOWNLOAD else reply.read(MAX_DOWNLOAD + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"Cannot download {url}: {first_line(error)}. Check it, or give a local file.") from error
    if max(size, len(content)) > MAX_DOWNLOAD:
        raise InputError(f"{url} is larger than {MAX_DOWNLOAD >> 20} MB. Download it and give the file.")
    return content


def _from_array(array: np.ndarray) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if (
        array.dtype != np.uint8
        or not array.size
        or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels))
    ):
        raise InputError(
            f"An array of {array.dtype} with shape {array.shape} is not an image. "
            "Give uint8 (H, W, 3), or a preprocessed float tensor (3, H, W)."
        )
    return Image.fromarray(array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        clear = values == image.info["transparency"] if "transparency" in image.info else None
        greys = _eight_bits(values, image.mode, clear)
        image = Image.fromarray(255 - greys if image.info.get("white_is_zero") else greys)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(values: np.ndarray, mode: str, clear: np.ndarray | None) -> np.ndarray:
    """Scale to 8 bits. Transparent (`clear`) pixels become white, and do not affect the range."""
    black, white = _levels(values if clear is None or clear.all() else values[~clear], mode)
    scaled = ((values - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
    if clear is not None:
        scaled[clear] = 255
    return scaled


def _levels(values: np.ndarray, mode: str) -> tuple[float, float]:
    """Guess the values of black and white, which a file does not state. Warn if the guess is unusual."""
    low, high = float(values.min()), float(values.max())
    usual = float(np.quantile(values.ravel()[:: values.size // 10**5 + 1], 0.999))  # a few may overshoot
    if low < -0.25 * max(high, 0) or usual > 65535:
        warnings.warn(
            "An image has values below 0 or above 16 bits; its own range is stretched to 8 bits.", stacklevel=1
        )
        return low, high if high > low else low + 1
    if mode == "F" and usual <= 1.5:
        return 0, 1
    if mode in ("I", "F") and usual < 384:
        return 0, 255
    if high < 4096 and (values % 257).any() and (values % 256).any():
        warnings.warn("A 16-bit or float image has no value above 4,095; it is read as 12-bit.", stacklevel=1)
        return 0, 4095
    if usual < _DARK and (values % 257).any():
        warnings.warn("An image uses little of its 16 bits, so it is nearly black. Scale it first.", stacklevel=1)
    return 0, 65535
