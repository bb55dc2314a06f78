"""Where an export may go, and moving it there once it has passed its checks. It replaces only an earlier export."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vitscope.errors import InputError
from vitscope.exporters.onnx_format import is_export, weights_file
from vitscope.models.model import Model
from vitscope.runs.files import read_json
from vitscope.runs.run import WORK, Run

REPORT = "export.json"  # it lists a folder's files with their checksums, by which a later export knows them


def checksums(folder: Path) -> dict[str, str]:
    return {file.name: _sha256(file) for file in sorted(folder.iterdir())}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_not_source(folder: Path, model: Model) -> None:
    sources = model.provenance.folders()
    for module in model.module.modules():  # a live module may know its folder too
        named = getattr(module, "name_or_path", None), (getattr(module, "pretrained_cfg", None) or {}).get("file")
        sources += [Path(name).resolve() for name in named if name and os.path.isdir(name)]
    if folder.resolve() in sources:
        raise InputError(
            f"{model.name} is loaded from {folder}, and the export would replace it. Choose another --out."
        )


def earlier_in_folder(folder: Path) -> list[Path]:
    """The files of an earlier export. It is an error if they have changed, or if the folder holds only others."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(".")} - {WORK}
    listed: dict[str, str] = {}
    with suppress(InputError, KeyError, TypeError, ValueError):
        listed = dict(read_json(folder / REPORT)["files"])
    if names and not listed:
        raise InputError(f"{folder} holds {min(names)}, which is not from an export. Give --out a new or empty folder.")
    files = [folder / name for name in sorted(names & listed.keys())]
    for file in files:
        if not file.is_file() or _sha256(file) != listed[file.name]:
            raise InputError(f"{file} has changed since it was exported. Remove it, or choose another --out.")
    return [*files, folder / REPORT] if listed else []


def earlier_onnx(path: Path) -> list[Path]:
    """The same for an ONNX file."""
    if not path.exists():
        return []
    if not is_export(path):
        raise InputError(f"{path} exists, and is not from an export. Remove it, or choose another --out.")
    return [path, weights_file(path)]


@contextmanager
def staging(run: Run) -> Iterator[Path]:
    """An empty folder on the same disk as the run's. Nothing resumes, so it goes however the export ends."""
    shutil.rmtree(run.scratch())  # what a killed export left
    folder = run.scratch()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def move_into(folder: Path, staged: Path, earlier: list[Path]) -> None:
    """The file that a library opens first goes first and comes last, so that it never sees parts of two exports."""
    files = sorted(staged.iterdir(), key=lambda file: (_is_entry(file), file.name != REPORT))
    for target in (folder / file.name for file in files):
        if os.path.lexists(target) and target not in earlier:
            raise InputError(f"{target} exists, and is not from an export. Remove it, or choose another --out.")
    for file in sorted(earlier, key=lambda file: (not _is_entry(file), file.name == REPORT)):
        file.unlink(missing_ok=True)
    for file in files:
        file.replace(folder / file.name)


def _is_entry(file: Path) -> bool:
    return file.name == "config.json" or file.suffix == ".onnx"
