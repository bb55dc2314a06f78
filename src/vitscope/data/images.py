"""The image reader. It turns every supported kind of image into upright 8-bit RGB."""

import io
import os
import sys
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from vitscope.data import dicom
from vitscope.data.levels import MEASURED, Levels, Measured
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
UPRIGHT_ON_WHITE = (
    "As vitscope does, first rotate each photo as its EXIF tag says, place any transparency on white, "
    "and convert it to RGB, or to grey for a model of one channel."
)
MAX_DOWNLOAD = 200 * 2**20
MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
_WITH_PRIMARY_IMAGE = "HEIF", "MPO", "PSD"  # these formats say which of their images is the picture
_HEIF_BRANDS = b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1"
_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262  # TIFF tags
_OTHER_BYTE = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA")
    for order, other in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
}

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def read_image(source: ImageSource, levels: Levels | None = None, stretched: bool = False) -> Image.Image:
    """Read a path, a URL, a PIL image or a uint8 array of shape (H, W), (H, W, C) or (C, H, W).

    `levels` are black and white for an image of more than 8 bits, in place of those that its file implies.
    `stretched` says that it is for a model whose release stretched each windowless DICOM image, so those are refused.
    """
    image, name = open_image(source), name_of(source)
    if stretched and image.info.get(dicom.WINDOWLESS):
        raise scaled_differently(name)
    return to_rgb(image, name, levels)


def scaled_differently(name: str) -> InputError:
    return InputError(
        f"This model was stored by an earlier release, which scaled files such as {name} differently. "
        "Make it again with this release."
    )


def name_of(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return str(source)
    return "The array" if isinstance(source, np.ndarray) else "The image"


def open_image(source: ImageSource) -> Image.Image:
    """Return the upright image, in its own colour mode."""
    if isinstance(source, np.ndarray):
        return _from_array(source)
    if isinstance(source, Image.Image):
        return _upright(source)
    if isinstance(source, str | os.PathLike):
        return decode(source)
    raise InputError(f"A {type(source).__name__} is not an image. Give a path, a URL, a PIL image or a uint8 array.")


def measured(image: Image.Image) -> Measured | None:
    """Return the values of an opened image, or None if it has 8 bits."""
    if MEASURED in image.info:
        known: Measured = image.info[MEASURED]
        return known
    if not image.mode.startswith(("I", "F")):
        return None
    values = np.asarray(image, dtype=np.float32)
    white = 1 if image.mode == "F" else image.info.get("white", 65535)
    clear = values == image.info["transparency"] if "transparency" in image.info else None
    return Measured(values, (0, white), "white_is_zero" in image.info, padding=clear, alpha=_opacity(clear))


def to_rgb(image: Image.Image, name: str, levels: Levels | None = None) -> Image.Image:
    """Convert an opened image to 8-bit RGB."""
    if deep := measured(image):  # Pillow's own conversion clips these at 255
        image = deep.photo(name, levels)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode(source: str | os.PathLike[str], content: bytes | None = None) -> Image.Image:
    """Return the upright image of a file or a URL, in its own colour mode. The contents decide the format.

    With `content`, those bytes are decoded, and `source` only names them.
    """
    try:
        content = _download(str(source)) if content is None and is_url(source) else content
        with open(source, "rb") if content is None else io.BytesIO(content) as file:
            return _decode_file(file, str(source))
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


def _decode_file(file: IO[bytes], name: str) -> Image.Image:
    start = file.read(132)
    file.seek(0)
    if dicom.is_dicom(start):
        header = dicom_header(file, name)
        _check_single(name, dicom.frame_count(header))
        return next(dicom.frames(file, header, [0]))
    if start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS and b"avif" not in start[:40]:
        require("pillow_heif", "formats", f"Reading the HEIC file {name}").register_heif_opener()
    with Image.open(file) as image:
        check_pixels(name, image.width * image.height)
        _check_single(name, _count_pictures(image))
        is_deep = bool(image.tile) and _raw_mode(image.tile[0]) in _OTHER_BYTE
        image.load()
        upright = _upright(image)
    return _deep_colour(file, upright) if is_deep else upright


def _count_pictures(image: Image.Image) -> int:
    """Count the images of a file that could be meant. An animated PNG may have a still apart from its frames."""
    if image.format in _WITH_PRIMARY_IMAGE or image.info.get("default_image"):
        return 1
    return _count_pages(image) if image.format == "TIFF" else getattr(image, "n_frames", 1)


def _count_pages(tiff: Image.Image) -> int:
    """Count the pages that could be meant. A thumbnail or a pyramid's level has at most half the first one's area."""
    half = tiff.width * tiff.height / 2
    count = sum(page.width * page.height > half for page in ImageSequence.Iterator(tiff))
    tiff.seek(0)
    return count


def _check_single(name: str, count: int) -> None:
    if count > 1:
        raise InputError(
            f"{name} holds {count} images, and only one can be read here. Save the one that you mean, or their "
            "projection, as its own file. If they are colour channels, save them as one RGB image."
        )


def dicom_header(file: IO[bytes], name: str) -> Any:
    header = dicom.read_header(file, name)
    if "Rows" not in header:
        raise InputError(f"{name} is a DICOM file with no image. Leave it out.")
    check_pixels(name, header.Rows * header.Columns)
    return header


def _upright(image: Image.Image) -> Image.Image:
    """Pillow applies a TIFF's inversion and depth only if it has 8 bits or fewer, so deeper ones are marked."""
    upright, tags = ImageOps.exif_transpose(image), getattr(image, "tag_v2", {})
    if tags.get(_PHOTOMETRIC) == 0:
        upright.info["white_is_zero"] = True
    if tags.get(_BITS_PER_SAMPLE) == (12,):
        upright.info["white"] = 4095
    return upright


def _raw_mode(tile: Any) -> Any:
    return tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args


def _deep_colour(file: IO[bytes], high: Image.Image) -> Image.Image:
    """Return `high` with its whole values. Pillow keeps only the high bytes of 16-bit colour."""
    with Image.open(file) as low:
        for number, tile in enumerate(low.tile):
            other = _OTHER_BYTE[_raw_mode(tile)]
            low.tile[number] = tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
        low.load()
        values = 256 * np.asarray(high, np.float32)[..., :3] + np.asarray(ImageOps.exif_transpose(low))[..., :3]
    clear = (values == high.info["transparency"]).all(2) if "transparency" in high.info else None
    alpha = np.asarray(high)[..., 3] if high.mode == "RGBA" else _opacity(clear)
    high.info[MEASURED] = Measured(values, (0, 65535), padding=clear, alpha=alpha)
    return high


def _opacity(clear: np.ndarray | None) -> np.ndarray | None:
    return None if clear is None else np.where(clear, 0, 255).astype(np.uint8)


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
