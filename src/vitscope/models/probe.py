"""A linear head on a frozen backbone: fitting it, and its folder."""

import copy
import hashlib
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor, nn

from vitscope.data.files import check_version, read_json, replacing, write_json
from vitscope.errors import InputError
from vitscope.models.hooks import Hooks, shadow
from vitscope.models.model import Model, differentiable
from vitscope.models.trace import Trace

FORMAT_VERSION = 1
CONFIG, HEAD = "probe.json", "head.safetensors"
PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)


def without_head(model: Model) -> Model:
    """The model with the features before its classifier as outputs."""
    bare = copy.copy(model)
    bare.head, bare.labels = None, None
    if not model.headless:
        linears: list[nn.Linear] = []  # in the order in which they run; a read-out runs no block
        with Hooks() as hooks, torch.no_grad():
            trace = Trace(model)
            model(torch.zeros(1, 3, *model.preprocess.size), trace)
            for layer in model.module.modules():
                if isinstance(layer, nn.Linear):
                    hooks.after(layer, partial(lambda ran, _: linears.append(ran), layer))
            model.read_out(trace.outputs[-1], model.preprocess.size)
        # A distilled DeiT has two classifiers.
        heads = [layer for layer in linears[-2:] if layer.out_features == linears[-1].out_features != layer.in_features]
        bare.module = shadow(model.module, dict.fromkeys(heads or linears[-1:], nn.Identity()))
        bare.headless = True
    return bare


def fit_head(features: Tensor, classes: Tensor, penalty: float) -> nn.Linear:
    """L2-regularised logistic regression. The features' centring and scale are folded into the layer."""
    mean, scale = features.mean(0), features.std(0).square().mean().sqrt().clamp_min(1e-12)
    inputs = (features - mean) / scale
    with differentiable():
        weight = torch.zeros(int(classes.max()) + 1, features.shape[1], requires_grad=True)
        bias = torch.zeros(len(weight), requires_grad=True)
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = F.cross_entropy(F.linear(inputs, weight, bias), classes) + penalty / 2 * weight.square().sum()
            value.backward()
            return value

        optimiser.step(loss)
    folded = weight.detach() / scale
    return _linear({"weight": folded, "bias": bias.detach() - folded @ mean})


def choose_penalty(features: Tensor, classes: Tensor, seed: int) -> tuple[float, float | None]:
    """The penalty with the least loss on a held-out fifth of each class, and its accuracy there."""
    held = torch.zeros(len(classes), dtype=torch.bool)
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))
    for label in classes.unique():
        held[order[classes[order] == label][4::5]] = True
    if not held.any():
        return PENALTIES[1], None
    logits = {penalty: fit_head(features[~held], classes[~held], penalty)(features[held]) for penalty in PENALTIES}
    best = min(PENALTIES, key=lambda penalty: F.cross_entropy(logits[penalty], classes[held]).item())
    return best, (logits[best].argmax(1) == classes[held]).float().mean().item()


def save_probe(folder: Path, model: Model, details: dict[str, Any]) -> None:
    assert model.head is not None
    tensors = save({name: value.cpu().contiguous() for name, value in model.head.state_dict().items()})
    config = {
        "format_version": FORMAT_VERSION,
        "model": model.recipe,
        "preprocess": asdict(model.preprocess),
        "labels": model.labels,
        "head_sha256": hashlib.sha256(tensors).hexdigest(),
        **details,
    }
    with replacing(folder / HEAD) as temporary:  # both files are whole before the older head is replaced
        temporary.write_bytes(tensors)
        write_json(folder / CONFIG, config)


def read_probe(folder: Path) -> tuple[dict[str, Any], nn.Linear]:
    config = read_json(folder / CONFIG)
    check_version(config, FORMAT_VERSION, folder / CONFIG)
    tensors = (folder / HEAD).read_bytes() if (folder / HEAD).is_file() else b""
    if hashlib.sha256(tensors).hexdigest() != config.get("head_sha256"):
        raise InputError(f"{folder / HEAD} is missing or damaged. Restore it, or run vitscope probe again.")
    return config, _linear(load(tensors))


def _linear(state: dict[str, Tensor]) -> nn.Linear:
    classes, width = state["weight"].shape
    layer = nn.Linear(width, classes, device="meta")
    layer.load_state_dict(state, assign=True)
    return layer.requires_grad_(False)
