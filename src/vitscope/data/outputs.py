"""Where each image's picture goes. It imports no torch."""

import os
import re
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from vitscope.errors import InputError
from vitscope.runs.keys import digest, stamp
from vitscope.runs.ownership import are_our_arrays, check_outputs, head, is_our_page, is_our_picture

_SOURCE = b"tEXtSource\0"  # opens the chunk, in a PNG's header, that says which image it shows
_AFTER_IHDR = 33  # bytes into a PNG
FORMATS = (".png", ".jpg", ".jpeg", ".svg", ".pdf", ".webp")


def picture_paths(images: Sequence[tuple[str, Any]], out: Path) -> list[Path]:
    """Return a path for each (name, source). None overwrites an input, a user's file or another image's picture."""
    taken = {_identity(source) for _, source in images if isinstance(source, str | Path)}
    if out.suffix.lower() in FORMATS and not out.is_dir():
        if len(images) > 1:
            raise InputError(f"{out} is one file, and there are {len(images)} images. Give --out a folder.")
        if _identity(out) in taken:
            raise InputError(f"{out} is the input image. Choose another --out.")
        check_outputs(out.parent, [out.name])
        return [out]
    paths = []
    for given, source in images:
        name = PurePosixPath(given)
        folder = () if given == str(source) else name.parts[-2:-1]  # a class folder, within DATA
        stem = re.sub(r"[^\w. -]", "_", "-".join([*folder, name.stem])).lstrip("./_-")[-60:] or "image"
        path, copies = out / f"{stem}.png", 1
        while _identity(path) in taken or _belongs_to_user(path) or _shows_another_image(path, given, source):
            copies += 1
            path = out / f"{stem}-{copies}.png"
        taken.add(_identity(path))
        paths.append(path)
    return paths


def index_path(pictures: Sequence[Path]) -> Path:
    """index.html beside the pictures, or another name if that is a picture's own page or a file of the user's."""
    taken = {picture.stem.casefold() for picture in pictures}
    paths = (pictures[0].with_name(f"index{f'-{copy}' * (copy > 1)}.html") for copy in count(1))
    return next(path for path in paths if path.stem not in taken and (not path.exists() or is_our_page(path)))


def picture_key(name: str, source: Any, picture: Path | None) -> str | None:
    """Return a key that changes when the image or its picture is rewritten, or None if the picture is missing."""
    if picture and not picture.is_file():
        return None
    source = _fetched(source)
    files = [file for file in (source, picture) if isinstance(file, str | Path) and os.path.isfile(file)]
    return digest(name, _content(source), [(file, stamp(file)) for file in files])


def with_source(png: bytes, name: str, source: Any) -> bytes:
    """Return the PNG with a key for the image that it shows, so that another image of that name cannot replace it."""
    chunk = _SOURCE + _source_key(name, source)
    framed = (len(chunk) - 4).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
    return png[:_AFTER_IHDR] + framed + png[_AFTER_IHDR:]


def remove_twins(picture: Path, keep: Collection[Path]) -> None:
    """Remove the arrays and the page that vitscope wrote for an earlier picture at this path."""
    for suffix, is_ours in ((".npz", are_our_arrays), (".html", is_our_page)):
        if (companion := picture.with_suffix(suffix)) not in keep and is_ours(companion):
            companion.unlink(missing_ok=True)


def _shows_another_image(picture: Path, name: str, source: Any) -> bool:
    _, has_key, rest = head(picture, 128).partition(_SOURCE)
    return bool(has_key) and not rest.startswith(_source_key(name, source))


def _source_key(name: str, source: Any) -> bytes:
    """A file is identified by its path, so that it can be edited and explained again. Others go by their pixels."""
    if isinstance(source, str | os.PathLike):
        return digest(os.path.realpath(source) if os.path.exists(source) else source).encode()
    return digest(name, _content(_fetched(source))).encode()


def _fetched(source: Any) -> Any:
    """What a function gives, which may be an image or its path. Whoever reads the image reports any error."""
    with suppress(InputError):
        return source() if callable(source) else source
    return None


def _content(source: Any) -> Any:
    return source.tobytes() if hasattr(source, "tobytes") else source if hasattr(source, "detach") else None


def _belongs_to_user(picture: Path) -> bool:
    """Whether writing this picture, or the arrays or the page beside it, would replace what vitscope did not write."""
    return any(picture.with_suffix(end).exists() for end in (".png", ".npz", ".html")) and not is_our_picture(picture)


def _identity(path: str | Path) -> str:
    return os.path.realpath(path).casefold()  # macOS and Windows ignore case
