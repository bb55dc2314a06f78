"""The kinds of folder that hold a model, and where a new one may be written."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vitscope.audits.stored import REPAIR, read_repair
from vitscope.circuits.edits import EDIT, read_edit
from vitscope.compact.stored import COMPACT
from vitscope.errors import InputError
from vitscope.loading.adapters import ADAPTER_CONFIG
from vitscope.loading.sources.names import is_code
from vitscope.models.model import Model
from vitscope.models.probe import PROBE, read_probe
from vitscope.models.provenance import Provenance
from vitscope.runs.artefacts import Artefact
from vitscope.transcoders.stored import REPLACEMENT, read_replacement

# Folders that hold a model derived from another. Each reader gives that other's provenance, and what derives from it.
DERIVED: dict[Artefact, Callable[[Path], tuple[Provenance, Callable[[Model], Model]]]] = {
    PROBE: read_probe,
    REPAIR: read_repair,
    EDIT: read_edit,
    REPLACEMENT: read_replacement,
}
_INDEXES = {*(kind.index for kind in (*DERIVED, COMPACT)), "config.json", ADAPTER_CONFIG}


def check_model_folder(out: Path, kind: Artefact, base: Model | None = None) -> None:
    """A new model may replace an earlier one of its kind, unless it stands on that one, through `base`."""
    if base and not base.provenance.arguments:
        raise InputError("The folder must name its model, and a live module has no name. Load it from a folder.")
    needed = base.provenance.folders() if base else []
    if out.resolve() in needed or any((out / name).exists() for name in _INDEXES - {kind.index}):
        raise InputError(f"{out} holds a model that the new one would hide. Choose another --out.")
    kind.check_replaceable(out)


def check_code_was_named(stored: Mapping[str, Any], folder: str | Path) -> None:
    """`stored` are the arguments of `load` that `folder` alone gives. It may be a stranger's, so it runs no code."""
    for name in ("model", "base_model"):
        if is_code(stored.get(name)):
            raise InputError(
                f"{folder} stands on a model that code builds, which runs only when you name it. "
                f"If you trust that file, give --base-model {stored[name]}"
            )


def check_still_there(base: Provenance, folder: str | Path) -> None:
    """Something in `folder` stands on the model `base`."""
    for name, flag in (("model", "--base-model"), ("weights", "--weights")):
        path = base.arguments.get(name)
        if path and os.path.isabs(path) and not os.path.exists(path) and not is_code(path):
            raise InputError(f"{folder} was made from {path}, which has moved. Say where it is now, with {flag}.")
