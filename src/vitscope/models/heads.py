"""Finding a classifier's last linear layer, and deriving a model in which some weights are replaced."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.models.model import Link, Model
from vitscope.models.text import ZeroShotHead
from vitscope.runs.keys import digest
from vitscope.tracing.hooks import Hooks, stream_in
from vitscope.tracing.twins import twin_of

Weights = dict[str, Tensor]  # by their names in `Model.as_module()`


@dataclass(frozen=True)
class LinearHead:
    """A layer that computes logits = features · weightᵀ + bias. Made by `linear_head`.

    Attributes:
        path: The layer's name in `model.as_module()`.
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
        """Return the layer's input for each image, as (images, width) on the CPU."""
        with self.watching(len(pixels)) as read, torch.no_grad():
            self.model(pixels)
        return read()

    @contextmanager
    def watching(self, images: int) -> Iterator[Callable[[], Tensor]]:
        """Yield a function that returns the `features` of the caller's last pass within the block."""
        inputs: list[Tensor] = []
        calls = 1 if self.model.structure.takes_batches else images

        def read() -> Tensor:
            features = torch.cat([each.reshape(-1, self.layer.weight.shape[1]) for each in inputs[-calls:]])
            features = features.float().cpu()
            return F.normalize(features) if isinstance(self.layer, ZeroShotHead) else features

        with Hooks() as hooks:
            hooks.before(self.layer, lambda args, kwargs: inputs.append(stream_in(args, kwargs)))
            yield read

    def named(self, weight: Tensor, bias: Tensor) -> Weights:
        """Return new values for the layer in the form that `with_weights` takes."""
        return {f"{self.path}.weight": weight, f"{self.path}.bias": bias}


def linear_head(model: Model) -> LinearHead:
    """Return the last linear layer. Raise unless the outputs are its logits, or their softmax or sigmoid."""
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
        if len(features) == len(pixels):  # and not one row for each patch, or for each of several views
            logits = F.linear(features, head.weight, head.bias)
            expected = _activated(model, logits)
            tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps) * outputs.abs().max()
            if (expected - outputs).abs().max() <= tolerance:
                return head
    remedy = "Fit one with 'vitscope probe DATA --model ID', and use that."
    if model.labels and model.link == "none":
        remedy = "Fold any scaling into the last layer, or train it yourself on vitscope.Swaps."
    raise InputError(f"{model.name} has no linear head: its logits do not come from a single linear layer. {remedy}")


def _activated(model: Model, logits: Tensor) -> Tensor:
    if model.link != "identity":
        return logits
    return logits.sigmoid() if model.structure.ends_in_sigmoid else logits.softmax(1)


def _could_be_head(layer: nn.Module, model: Model) -> bool:
    return isinstance(layer, nn.Linear | ZeroShotHead) and len(layer.weight) == model.num_outputs


def with_head(model: Model, head: nn.Module, labels: Sequence[str], link: Link = "softmax") -> Model:
    """Return a model that applies `head` to the features of `model`. The two share their backbone."""
    head = head.requires_grad_(False).to(model.device)
    return model.derive(head=head, labels=list(labels), link=link, num_outputs=len(labels))


def with_weights(model: Model, weights: Mapping[str, Tensor], name: str) -> Model:
    """Return a model called `name` that has these weights, and shares all others with `model`."""
    changed = _with_parameters(model.as_module(), weights)
    key = digest(model.provenance.change, *(part for entry in sorted(weights.items()) for part in entry))
    module = None if changed.network is model.module else changed.network
    # A refitted zero-shot head has fixed classes. New prompts would not reflect the refit, so the text side is dropped.
    link = "softmax" if model.text else model.link
    return model.derive(module=module, change=key, head=changed.head, name=name, link=link, text=None)


def _with_parameters(module: Any, weights: Mapping[str, Tensor]) -> Any:
    """Return a shallow copy of `module` with these parameters. Only the layers that contain them are copied."""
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
