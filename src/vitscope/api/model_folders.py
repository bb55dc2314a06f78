"""The kinds of folder that hold a model, what each stands on, and where a new one may be written."""

from collections.abc import Callable, Sequence
from pathlib import Path

from vitscope.circuits import edits
from vitscope.compact import stored as compacts
from vitscope.errors import InputError
from vitscope.features.owner import Owner
from vitscope.features.transcoders import stored as replacements
from vitscope.models import probe
from vitscope.models.model import Model


def _read_edit(folder: Path) -> tuple[Owner, Callable[[Model], Model]]:
    owner, changes = edits.read_edits(folder)
    return owner, lambda model: edits.with_edits(model, changes)


# Folders that hold a change to another model: their index, and what reads that model's description and the change.
CHANGES = {edits.CONFIG: _read_edit, replacements.CONFIG: replacements.read_replacement}
_INDEXES = {*CHANGES, probe.CONFIG, compacts.CONFIG, "config.json"}


def change_in(folder: str | Path) -> str | None:
    return next((index for index in CHANGES if (Path(folder) / index).is_file()), None)


def source_folders(model: Model) -> list[Path]:
    """The folder that a model was loaded from, and then those on which it stands, as an edit does on a probe."""
    source, found = model.arguments.get("model"), []
    while source and Path(source).is_dir() and (folder := Path(source).resolve()) not in found:
        found.append(folder)
        if index := change_in(folder):
            source = CHANGES[index](folder)[0].arguments["model"]
        elif (folder / probe.CONFIG).is_file():
            source = probe.read_probe(folder)[0]["model"]["name"]
    return found


def check_model_folder(out: Path, index: str, needed: Sequence[Path] = ()) -> None:
    """A new model may replace an earlier one with the same `index`, unless it stands on that one."""
    if out.resolve() in needed or any((out / name).exists() for name in _INDEXES - {index}):
        raise InputError(f"{out} holds a model that the new one would hide. Choose another --out.")


def check_change_folder(out: Path, index: str, original: Model) -> None:
    if not original.arguments:
        raise InputError("The folder must name its model, and a live module has no name. Load it from a folder.")
    check_model_folder(out, index, source_folders(original))
