"""The kinds of folder that hold a derived model, and the checks on opening one."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vitscope.audits.stored import REPAIR, read_repair
from vitscope.circuits.edits import EDIT, read_edit
from vitscope.errors import InputError
from vitscope.loading.sources.names import is_code
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance
from vitscope.probes.stored import PROBE, read_probe
from vitscope.runs.artefacts import Artefact
from vitscope.transcoders.stored import REPLACEMENT, read_replacement

# Folders that hold a derived model. Each reader returns the base model's provenance, and a function that
# turns the base model into the derived one.
DERIVED: dict[Artefact, Callable[[Path], tuple[Provenance, Callable[[Model], Model]]]] = {
    PROBE: read_probe,
    REPAIR: read_repair,
    EDIT: read_edit,
    REPLACEMENT: read_replacement,
}


def check_code_was_named(stored: Mapping[str, Any], folder: str | Path) -> None:
    """Raise if `stored`, the arguments of `load` that came from `folder` and not from the user, would run code.

    The folder may come from a stranger.
    """
    for name in ("model", "base_model"):
        if is_code(stored.get(name)):
            raise InputError(
                f"{folder} is based on a model that is built by code, and vitscope runs code only when you name it. "
                f"If you trust that file, give --base-model {stored[name]}"
            )


def check_still_there(base: Provenance, folder: str | Path) -> None:
    """Raise if the base model of `folder`, or its weights file, no longer exists."""
    for name, flag in (("model", "--base-model"), ("weights", "--weights")):
        path = base.arguments.get(name)
        if path and os.path.isabs(path) and not os.path.exists(path) and not is_code(path):
            raise InputError(f"{folder} was made from {path}, which has moved. Say where it is now, with {flag}.")
