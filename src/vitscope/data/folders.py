"""The images in a folder. It imports no torch."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from vitscope.data.dicom import is_dicom
from vitscope.data.images import ARRAYS, SUFFIXES
from vitscope.data.outputs import is_our_picture
from vitscope.errors import InputError

_OURS = re.compile(r"vitscope-out.*|vitscope-(work|uploads|copies)|atlas-data-[0-9a-f]{12}")


def is_ignored_folder(folder: str) -> bool:
    """Whether the folder is hidden, or is one that vitscope writes."""
    return folder.startswith((".", "__MACOSX")) or bool(_OURS.fullmatch(folder))


class Files(NamedTuple):
    """Each list is sorted, and relative to the folder."""

    images: list[Path]
    others: list[Path]


def list_images(root: Path) -> list[Path]:
    return list_files(root).images


def list_files(root: Path) -> Files:
    """Links to folders are followed, except one that leads back up. Hidden files and vitscope's own are left out."""
    images, others = [], []
    for folder, subfolders, files in os.walk(root, onerror=_refuse, followlinks=True):
        above = {parent.resolve() for parent in (Path(folder), *Path(folder).parents)}
        subfolders[:] = [
            name for name in subfolders if not is_ignored_folder(name) and Path(folder, name).resolve() not in above
        ]
        for path in (Path(folder, name) for name in files if name[0] != "."):
            if not _is_image(path):
                _check_link(path)
                others.append(path.relative_to(root))
            elif not (path.suffix == ".png" and is_our_picture(path)):
                images.append(path.relative_to(root))
    if photos := [path for path in images if _suffix(path) not in ARRAYS]:
        images, others = photos, [*others, *(path for path in images if _suffix(path) in ARRAYS)]
    return Files(sorted(images), sorted(others))


def list_subfolders(root: Path) -> list[str]:
    _, subfolders, files = next(os.walk(root, onerror=_refuse))
    for name in files:
        if name[0] != ".":
            _check_link(root / name)
    return sorted(name for name in subfolders if not is_ignored_folder(name))


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}. Check its permissions.") from error


def _check_link(path: Path) -> None:
    """Raise for a broken link with no extension, which may have been a class folder. A broken image fails when read."""
    if not _has_extension(path) and path.is_symlink() and not os.path.exists(path):
        raise InputError(f"{path} is a link to {os.readlink(path)}, which does not exist. Fix or remove the link.")


def _has_extension(path: Path) -> bool:
    return any(letter.isalpha() for letter in path.suffix)


def _suffix(path: Path) -> str:
    return ".nii" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def _is_image(path: Path) -> bool:
    if _has_extension(path):
        return _suffix(path) in SUFFIXES
    if path.name == "DICOMDIR" or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:  # scanners name their files IM0001 or 1.2.840.7
        return is_dicom(file.read(132))
