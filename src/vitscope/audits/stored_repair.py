"""Saving and opening a repair: its new weights, and a description of the model that they belong to."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitscope.errors import InputError
from vitscope.models.heads import Weights, with_weights
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance, StoredModel
from vitscope.runs.artefacts import Artefact, TensorFile


class RepairIndex(TensorFile):
    model: StoredModel
    helped: bool = True
    outcome: str | None = None

    @property
    def has_new_head(self) -> bool:
        return self.helped or self.outcome == "unconfirmed"


# A repair that failed holds the original head, so the next attempt may replace it.
REPAIR = Artefact("repair.json", "repair", RepairIndex, is_worth_keeping=lambda index: index.has_new_head)


def save_repair(folder: Path, original: Model, weights: Weights, figures: Mapping[str, Any]) -> None:
    snapshot = replace(original.snapshot(whole=True), head_key=None)  # the new head takes the place of that one
    with REPAIR.writing(folder) as stored:
        stored.index = {
            **figures,
            "model": snapshot.to_json(folder),
            "file": stored.add_tensors("repair", weights),
        }


def read_repair(folder: Path) -> tuple[Provenance, Callable[[Model], Model]]:
    """Return the original model's provenance, and a function that gives that model the new weights."""
    stored = REPAIR.read(folder)
    weights, original = stored.tensors(stored.index), stored.index.model.provenance(folder)
    if not original.arguments:
        raise InputError(
            f"{folder} repairs a module in memory, which cannot be loaded by name. Use vitscope.export instead."
        )
    return original, lambda model: with_weights(model, weights, str(folder))


def repaired_model(folder: Path, original: Model) -> Model:
    """Give the new weights to an original model that is already loaded."""
    stored = REPAIR.read(folder)
    return with_weights(original, stored.tensors(stored.index), str(folder))
