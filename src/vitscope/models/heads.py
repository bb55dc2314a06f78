"""A classifier's last linear layer, wherever it lies, and a model with other weights in some of its layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.text import ZeroShotHead
from vitscope.runs.keys import digest
from vitscope.tracing.hooks import Hooks, stream_in
from vitscope.tracing.twins import twin_of

Weights = dict[str, Tensor]  # by their names in `Model.as_module()`


@dataclass(frozen=True)
class LinearHead:
    """logits = features · weightᵀ + bias. Made by `linear_head`.

    path:  the layer's name in `model.as_module()`.
    """

    model: Model
    path: str
    layer: nn.Linear | ZeroShotHead

    @property
    def weight(self) -> Tensor:
        return self.layer.weight.detach().float().cpu()

    @property
    def bias(self) -> Tensor:
        bias = self.layer.bias
        return torch.zeros(len(self.layer.weight)) if bias is None else bias.detach().float().cpu()

    def features(self, pixels: Tensor) -> Tensor:
        """What the layer reads of each image, as (images, width) on the CPU."""
        read: list[Tensor] = []
        with Hooks() as hooks, torch.no_grad():
            hooks.before(self.layer, lambda args, kwargs: read.append(stream_in(args, kwargs)))
            self.model(pixels)
        features = read[-1].float().flatten(1).cpu()
        return F.normalize(features) if isinstance(self.layer, ZeroShotHead) else features

    def named(self, weight: Tensor, bias: Tensor) -> Weights:
        """New values for the layer, as `with_weights` takes them."""
        return {f"{self.path}.weight": weight, f"{self.path}.bias": bias}


def linear_head(model: Model) -> LinearHead:
    """It is an error unless the last linear layer alone makes the logits, or the probabilities through a softmax."""
    layers = {name: layer for name, layer in model.as_module().named_modules() if _could_be_head(layer, model)}
    ran: list[str] = []
    pixels = model.network.noise(2)
    with Hooks() as hooks:
        for name, layer in layers.items():
            hooks.after(layer, partial(lambda path, _: ran.append(path), name))
        outputs = model.predict(pixels).cpu()
    if ran and model.labels:
        head = LinearHead(model, ran[-1], layers[ran[-1]])
        features = head.features(pixels)
        if features.shape[1] == head.weight.shape[1]:
            logits = F.linear(features, head.weight, head.bias)
            expected = logits.softmax(1) if model.link == "identity" else logits
            tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps) * outputs.abs().max()
            if (expected - outputs).abs().max() <= tolerance:
                return head
    raise InputError(
        f"{model.name} has no linear head: no one linear layer makes its logits. "
        "Fit one with 'vitscope probe DATA --model ID', and use that."
    )


def _could_be_head(layer: nn.Module, model: Model) -> bool:
    return isinstance(layer, nn.Linear | ZeroShotHead) and len(layer.weight) == model.num_outputs


def with_weights(model: Model, weights: Mapping[str, Tensor], name: str) -> Model:
    """A model called `name` that has these weights, and shares all others with `model`."""
    changed = _with_parameters(model.as_module(), weights)
    key = digest(model.provenance.change, *(part for entry in sorted(weights.items()) for part in entry))
    module = None if changed.network is model.module else changed.network
    # A refitted zero-shot head chooses among its classes, and new prompts would know nothing of the change.
    link = "softmax" if model.text else model.link
    return model.derive(module=module, change=key, head=changed.head, name=name, link=link, text=None)


def _with_parameters(module: Any, weights: Mapping[str, Tensor]) -> Any:
    """A twin of `module`. Only the layers on the way to these parameters are copied."""
    twin = twin_of(module)
    twin._parameters, twin._modules = dict(module._parameters), dict(module._modules)
    by_child: dict[str, Weights] = {}
    for path, value in weights.items():
        child, dot, rest = path.partition(".")
        if dot:
            by_child.setdefault(child, {})[rest] = value
        else:
            twin._parameters[path] = nn.Parameter(value.detach().to(next(module.parameters())), requires_grad=False)
    for child, of_child in by_child.items():
        twin._modules[child] = _with_parameters(module._modules[child], of_child)
    return twin
