"""Checking an export's destination, and moving the files there. Only an earlier export is ever replaced."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import Field

from vitscope.errors import InputError
from vitscope.exporters.onnx_format import is_export, weights_file
from vitscope.models.model import Model
from vitscope.runs.run import WORK, Run
from vitscope.runs.stored_json import Stored, read_stored

REPORT = "export.json"


class ExportedFiles(Stored):
    """What a later export reads of export.json: the SHA-256 of each file, which shows whether it may be replaced."""

    files: dict[str, str] = Field(min_length=1)


def checksums(folder: Path) -> dict[str, str]:
    return {file.name: _sha256(file) for file in sorted(folder.iterdir())}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_not_source(folder: Path, model: Model) -> None:
    """Raise if the model was loaded from this folder."""
    sources = model.provenance.folders()
    for module in model.module.modules():  # a module in memory may record its folder too
        named = getattr(module, "name_or_path", None), (getattr(module, "pretrained_cfg", None) or {}).get("file")
        sources += [Path(name).resolve() for name in named if name and os.path.isdir(name)]
    if folder.resolve() in sources:
        raise InputError(
            f"{model.name} is loaded from {folder}, and the export would replace it. Choose another --out."
        )


def earlier_in_folder(folder: Path) -> list[Path]:
    """Return the files of an earlier export. Raise if they have changed, or if the folder has only other files."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {WORK}
    if not names:
        return []
    if REPORT not in names:
        raise InputError(f"{folder} holds {min(names)}, which is not from an export. Give --out a new or empty folder.")
    listed = read_stored(folder / REPORT, ExportedFiles, "Give --out a new or empty folder.").files
    files = [folder / name for name in sorted(names & listed.keys())]
    for file in files:
        if not file.is_file() or _sha256(file) != listed[file.name]:
            raise InputError(f"{file} has changed since it was exported. Remove it, or choose another --out.")
    return [*files, folder / REPORT]


def earlier_onnx(path: Path) -> list[Path]:
    """Return the files of an earlier ONNX export at this path. Raise if another file is there."""
    if not path.exists():
        return []
    if not is_export(path):
        raise InputError(f"{path} exists, and is not from an export. Remove it, or choose another --out.")
    return [path, weights_file(path)]


@contextmanager
def staging(run: Run) -> Iterator[Path]:
    """Yield an empty folder on the destination's disk. An export never resumes, so the folder is always removed."""
    shutil.rmtree(run.scratch())  # what a killed export left
    folder = run.scratch()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move_into(folder: Path, staged: Path, earlier: list[Path]) -> None:
    """Replace the earlier export with the staged one.

    The file that a library opens first is removed first and added last, so the library never sees a mix of the two.
    """
    files = sorted(staged.iterdir(), key=lambda file: (_is_opened_first(file), file.name != REPORT))
    for target in (folder / file.name for file in files):
        if os.path.lexists(target) and target not in earlier:
            raise InputError(f"{target} exists, and is not from an export. Remove it, or choose another --out.")
    for file in sorted(earlier, key=lambda file: (not _is_opened_first(file), file.name == REPORT)):
        file.unlink(missing_ok=True)
    for file in files:
        file.replace(folder / file.name)


def _is_opened_first(file: Path) -> bool:
    return file.name == "config.json" or file.suffix == ".onnx"
