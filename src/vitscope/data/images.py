"""The one image reader: anything a user calls an image becomes upright 8-bit RGB."""

import io
import os
import urllib.request
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vitscope.errors import InputError, first_line

SAMPLE = Path(__file__).parent / "samples" / "chelsea.png"
SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".dcm", ".heic", ".heif"}  # Pillow alone cannot read these; they are named, not passed over
MAX_DOWNLOAD = 200 * 2**20

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.startswith(("http://", "https://"))


def read_image(source: ImageSource) -> Image.Image:
    """Read a path, a URL, a PIL image or a uint8 array of shape (H, W), (H, W, C) or (C, H, W)."""
    if isinstance(source, np.ndarray):
        return _to_rgb(_from_array(source))
    if isinstance(source, Image.Image):
        return _to_rgb(ImageOps.exif_transpose(source))
    if isinstance(source, str | os.PathLike):
        return _to_rgb(decode(source))
    raise InputError(f"A {type(source).__name__} is not an image. Give a path, a URL, a PIL image or a uint8 array.")


def decode(source: str | os.PathLike[str]) -> Image.Image:
    """The upright image in a file or at a URL, in the file's own colour mode."""
    file = io.BytesIO(_download(str(source))) if is_url(source) else source
    try:
        with Image.open(file) as image:
            image.load()
            return ImageOps.exif_transpose(image)
    except FileNotFoundError as error:
        raise InputError(f"{source} does not exist. Check the path.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{source} is not an image that can be read. Save it as PNG or JPEG.") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {source}: {first_line(error)}. Replace it with a good copy.") from error


def _download(url: str) -> bytes:
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, headers={"User-Agent": "vitscope"}), timeout=30
        ) as reply:
            content: bytes = reply.read(MAX_DOWNLOAD + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot download {url}: {first_line(error)}. Check it, or give a local file.") from error
    if len(content) > MAX_DOWNLOAD:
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
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        unit_range = image.mode == "F" and values.max() <= 1
        white = 1.0 if unit_range else 255.0 if image.mode in "IF" and values.max() <= 255 else 65535.0
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
