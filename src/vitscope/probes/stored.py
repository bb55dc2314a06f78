"""A probe's folder. It holds the head, and names the backbone."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitscope.models.model import Link, Model
from vitscope.models.provenance import Provenance, StoredModel
from vitscope.probes.head import linear_layer, with_probe
from vitscope.runs.artefacts import Artefact, TensorFile
from vitscope.runs.stored_json import Json, Stored


class ProbeIndex(TensorFile):
    model: StoredModel
    labels: list[str]
    link: Link = "softmax"
    skips_activation: bool = False  # an earlier probe was fitted through its backbone's final softmax or sigmoid


class _Format1Model(Stored):
    name: str
    weights: str | None = None
    image_size: Any = None
    edit: str | None = None


class _Format1(Stored):
    model: _Format1Model
    preprocess: Json
    head_sha256: str


def _from_format_1(index: Json) -> Json:
    """Format 1 describes its backbone in other fields, has no sketch of the weights, and uses a fixed file name."""
    old = _Format1.model_validate(index)
    arguments = {"model": old.model.name, **old.model.model_dump(include={"weights", "image_size"}, exclude_unset=True)}
    model = {"name": old.model.name, "arguments": arguments, "edit": old.model.edit, "preprocess": old.preprocess}
    return index | {"model": model, "file": "head.safetensors", "sha256": old.head_sha256}


PROBE = Artefact("probe.json", "probe", ProbeIndex, (_from_format_1,))


def backbone_snapshot(model: Model) -> Provenance:
    assert model.probed is not None
    backbone = model.probed.derive(preprocess=model.preprocess)
    return replace(backbone.snapshot(whole=True), labels_key=None, head_key=None)  # a probe has its own


def save_probe(folder: Path, model: Model, details: dict[str, Any]) -> None:
    assert model.head is not None
    with PROBE.writing(folder) as stored:
        stored.index = {
            "model": backbone_snapshot(model).to_json(folder),
            "labels": model.labels,
            "link": model.link,
            "skips_activation": model.call.stop_before is not None,
            "file": stored.add_tensors("head", model.head.state_dict()),
            **details,
        }


def read_probe(folder: Path) -> tuple[Provenance, Callable[[Model], Model]]:
    """Return the backbone's provenance, and a function that puts the stored head on that backbone."""
    stored = PROBE.read(folder)
    index, state = stored.index, stored.tensors(stored.index)
    if "weight" not in state or len(state["weight"]) != len(index.labels):
        raise stored.mismatch(index)
    return index.model.provenance(folder), lambda model: with_probe(
        model, linear_layer(state), index.labels, index.link, index.skips_activation
    )
