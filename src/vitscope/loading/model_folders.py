"""Where a new model may be written."""

from pathlib import Path

from vitscope.errors import InputError
from vitscope.loading.adapters import ADAPTER_CONFIG
from vitscope.models.model import Model
from vitscope.runs.artefacts import Artefact

# The files by which `load` recognises a folder as a model.
MODEL_INDEXES = frozenset(
    {"probe.json", "repair.json", "edit.json", "replacement.json", "compact.json", "config.json", ADAPTER_CONFIG}
)


def check_model_folder(out: Path, kind: Artefact, base: Model | None = None) -> None:
    """Raise unless a model of this kind may be written to `out`.

    It may replace an earlier model of the same kind, unless `base`, the model that it is based on, needs that one.
    """
    if base and not base.provenance.arguments:
        raise InputError(
            "A saved model must name its base model, and a live module has no name. Load the model from a folder."
        )
    needed = base.provenance.folders() if base else []
    if out.resolve() in needed or any((out / name).exists() for name in MODEL_INDEXES - {kind.index}):
        raise InputError(f"{out} holds a model that the new one would hide. Choose another --out.")
    kind.check_replaceable(out)
