"""Fitting a linear head on a frozen backbone, and storing it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.models.heads import with_head
from vitscope.models.model import Link, Model
from vitscope.models.provenance import Provenance, StoredModel
from vitscope.runs.artefacts import Artefact, TensorFile
from vitscope.runs.stored_json import Json, Stored
from vitscope.tracing.hooks import Hooks, differentiable
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import with_replaced_forwards


class ProbeIndex(TensorFile):
    model: StoredModel
    labels: list[str]
    link: Link = "softmax"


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
PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)


def without_head(model: Model) -> Model:
    """Return a model whose outputs are the features that its classifier would read."""
    if model.structure.task == "tokens":
        call = replace(model.call, pooled_after=model.num_prefix_tokens)
        pooled = model.derive(call=call, structure=replace(model.structure, task="classes"))
        return pooled.derive(num_outputs=pooled.predict(pooled.network.noise()).shape[1])
    module = with_replaced_forwards(model.module, dict.fromkeys(classifier_layers(model), nn.Identity()))
    return as_headless(model, module=module)


def as_headless(model: Model, **changes: Any) -> Model:
    """Apply `changes` that make the model return features, and drop its labels and any added head."""
    structure = replace(model.structure, headless=True)
    return model.derive(structure=structure, head=None, labels=None, text=None, **changes)


def classifier_layers(model: Model) -> list[nn.Linear]:
    """Return the network's last linear layer, or a distilled DeiT's two. A model that returns features has none."""
    if model.structure.headless:
        return []
    if model.structure.task != "classes":
        raise InputError(f"{model.name} has no single embedding for an image. Give its backbone, or another --output.")
    linears: list[nn.Linear] = []  # those of the head, in the order in which they run
    trace = Trace(model.network)

    def note(layer: nn.Linear, _: Any) -> None:
        if trace.place == "head":
            linears.append(layer)

    with Hooks() as hooks, differentiable():
        for layer in model.module.modules():
            if isinstance(layer, nn.Linear):
                hooks.after(layer, partial(note, layer))
        model(torch.zeros(1, *model.preprocess.shape, requires_grad=True), trace)
    heads = [layer for layer in linears[-2:] if layer.out_features == linears[-1].out_features != layer.in_features]
    return heads or linears[-1:]


def with_probe(backbone: Model, head: nn.Linear, labels: Sequence[str], link: Link = "softmax") -> Model:
    """Return an unsaved model that is `backbone` with this head."""
    provenance = Provenance(change=backbone.provenance.change, base=backbone.provenance)
    return with_head(without_head(backbone), head, labels, link).derive(provenance=provenance, probed=backbone)


def class_targets(labels: Sequence[object]) -> tuple[list[str], Tensor]:
    """Return the class names, and each image's class index."""
    names = _sorted_names(map(str, labels))
    if len(names) < 2:
        raise InputError(f"Every image has the label {names[0]!r}. A probe needs two classes or more.")
    index = {name: position for position, name in enumerate(names)}
    return names, torch.tensor([index[str(label)] for label in labels])


def multi_label_targets(labels: Sequence[object]) -> tuple[list[str], Tensor]:
    """Return the label names, and (images, labels) of 0 or 1. Labels are separated by ; or |, or else by commas."""
    cells = ["" if label is None else str(label) for label in labels]
    separator = "[;|]" if any(re.search("[;|]", cell) for cell in cells) else ","
    present = [{name.strip() for name in re.split(separator, cell)} - {""} for cell in cells]
    if not (names := _sorted_names(name for of_image in present for name in of_image)):
        raise InputError(
            "No image has a label. Give a table whose label column lists each image's labels, as in cat;dog."
        )
    if everywhere := set.intersection(*present):
        raise InputError(f"Every image has the label {min(everywhere)!r}. Add images without it, or leave it out.")
    return names, torch.tensor([[float(name in of_image) for name in names] for of_image in present])


def _sorted_names(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (name.isdecimal() and len(name), name))


def accuracy(logits: Tensor, classes: Tensor) -> float:
    """Return the accuracy. With several labels for each image, it is the share of correct yes-or-no decisions."""
    return ((logits > 0 if classes.ndim == 2 else logits.argmax(1)) == classes).float().mean().item()


def _loss(logits: Tensor, classes: Tensor) -> Tensor:
    if classes.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, classes, reduction="none").sum(1).mean()
    return F.cross_entropy(logits, classes)


def fit_head(features: Tensor, classes: Tensor, penalty: float) -> nn.Linear:
    """L2-regularised logistic regression. The features' centring and scale are folded into the layer.

    `classes` comes from `class_targets` or `multi_label_targets`.
    """
    outputs = classes.shape[1] if classes.ndim == 2 else int(classes.max()) + 1
    mean, scale = features.mean(0), features.std(0).square().mean().sqrt().clamp_min(1e-12)
    inputs = (features - mean) / scale
    with differentiable():
        weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
        bias = torch.zeros(len(weight), requires_grad=True)
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = _loss(F.linear(inputs, weight, bias), classes) + penalty / 2 * weight.square().sum()
            value.backward()
            return value

        optimiser.step(loss)
    folded = weight.detach() / scale
    return _linear({"weight": folded, "bias": bias.detach() - folded @ mean})


def choose_penalty(features: Tensor, classes: Tensor, seed: int) -> tuple[float, float | None]:
    """Return the penalty with the lowest loss on a held-out fifth of each class or set of labels, and its accuracy."""
    strata = classes.unique(dim=0, return_inverse=True)[1]
    held_out = torch.zeros(len(classes), dtype=torch.bool)
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))
    for stratum in strata.unique():
        held_out[order[strata[order] == stratum][4::5]] = True
    if classes.ndim == 2:  # most sets of labels may be rare
        held_out[order[strata.bincount()[strata[order]] < 5][4::5]] = True
    if not held_out.any():
        return PENALTIES[1], None
    logits = {
        penalty: fit_head(features[~held_out], classes[~held_out], penalty)(features[held_out]) for penalty in PENALTIES
    }
    best = min(PENALTIES, key=lambda penalty: _loss(logits[penalty], classes[held_out]).item())
    return best, accuracy(logits[best], classes[held_out])


def save_probe(folder: Path, model: Model, details: dict[str, Any]) -> None:
    assert model.head is not None and model.probed is not None
    backbone = model.probed.derive(preprocess=model.preprocess)
    with PROBE.writing(folder) as stored:
        stored.index = {
            "model": backbone.snapshot(whole=True).to_json(folder),
            "labels": model.labels,
            "link": model.link,
            "file": stored.add_tensors("head", model.head.state_dict()),
            **details,
        }


def read_probe(folder: Path) -> tuple[Provenance, Callable[[Model], Model]]:
    """Return the backbone's provenance, and a function that puts the stored head on that backbone."""
    stored = PROBE.read(folder)
    index, state = stored.index, stored.tensors(stored.index)
    if "weight" not in state or len(state["weight"]) != len(index.labels):
        raise stored.mismatch(index)
    return index.model.provenance(folder), lambda model: with_probe(model, _linear(state), index.labels, index.link)


def _linear(state: dict[str, Tensor]) -> nn.Linear:
    classes, width = state["weight"].shape
    layer = nn.Linear(width, classes, device="meta")
    layer.load_state_dict(state, assign=True)
    return layer.requires_grad_(False)
