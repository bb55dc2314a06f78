"""The heatmap methods that `evaluate` compares, ours or a user's, behind one call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitscope import __version__
from vitscope.attribution.base import Request
from vitscope.attribution.registry import DEFAULT, METHODS, Method, choose_method
from vitscope.errors import InputError
from vitscope.metrics.catalogue import Heatmapper
from vitscope.models.model import Model
from vitscope.runs.keys import digest
from vitscope.targets.resolving import Target, Targets
from vitscope.tracing.geometry import spread
from vitscope.tracing.hooks import differentiable

USUAL_METHODS = (DEFAULT, "gated-reslrp", "reslrp", "attnlrp", "legrad", "activation-map", "evidence", "random")


@dataclass(frozen=True)
class Explainer:
    name: str
    heatmapper: Heatmapper
    key: str | None  # what stored results are filed under; None for a user's function, which may have changed

    def identity(self, model: Model, pixels: Tensor, target: Target) -> str:
        """A user's function is known by what it returns for one image."""
        return self.key or digest(self.name, self.heatmapper(model, pixels[None], [target]))


def choose_explainers(model: Model, methods: Any, seed: int, batch_size: int) -> list[Explainer]:
    """From a name, a recipe or a function; a list of them; or a mapping from the names to show.

    None gives the usual methods that apply to the model, and "all" every one that does.
    """
    if methods in (None, "all", ["all"]):
        methods = [name for name in (METHODS if methods else USUAL_METHODS) if not METHODS[name].undefined_for(model)]
    listed = methods if isinstance(methods, list | tuple) else [methods]
    named = list(methods.items()) if isinstance(methods, Mapping) else [(None, method) for method in listed]
    explainers: dict[str, Explainer] = {}
    for name, method in named:
        if callable(method) and not isinstance(method, Method):
            name = name or getattr(method, "__name__", type(method).__name__)
            explainer = Explainer(name, _users(name, method), None)
        else:
            chosen = choose_method(model, method)
            key = digest(__version__, chosen.name, chosen.run if is_dataclass(chosen.run) else None)
            explainer = Explainer(name or chosen.name, _ours(chosen, seed, batch_size), key)
        if explainer.name in explainers:
            raise InputError(
                f"Two methods are called {explainer.name!r}. Name each once; a dict gives them other names."
            )
        explainers[explainer.name] = explainer
    if not explainers:
        raise InputError("The list of methods is empty. Name at least one.")
    return list(explainers.values())


def _ours(method: Method, seed: int, batch_size: int) -> Heatmapper:
    def heatmapper(model: Model, pixels: Tensor, targets: list[Target]) -> Tensor:
        return method(Request(model, pixels, Targets(targets), None, seed, batch_size)).relevance.cpu()

    return heatmapper


def _users(name: str, function: Callable[..., Any]) -> Heatmapper:
    def one(model: Model, pixels: Tensor, target: Target) -> Tensor:
        plain = target.index if target.is_class else lambda outputs: Targets([target])(outputs)
        with differentiable():
            result = function(model, pixels.to(model.device, copy=True), plain)
        result = getattr(result, "relevance", result)
        if not isinstance(result, Tensor | np.ndarray):
            raise InputError(f"{name} returned a {type(result).__name__}. Return a tensor of shape (H, W).")
        relevance = torch.as_tensor(result).detach().float().cpu()
        while relevance.ndim > 2 and len(relevance) in (1, len(pixels)):  # a batch of one, or channels
            relevance = relevance.sum(0)
        if relevance.shape == model.grid(pixels.shape):
            relevance = spread(relevance[None], pixels.shape, model.structure.patch)[0]
        if relevance.shape != pixels.shape[1:] or not relevance.isfinite().all():
            raise InputError(
                f"{name} returned NaN, infinity or the wrong shape, {tuple(result.shape)}. "
                f"Return finite values in {tuple(pixels.shape[1:])} or {model.grid(pixels.shape)}."
            )
        return relevance

    return lambda model, pixels, targets: torch.stack([one(model, *pair) for pair in zip(pixels, targets, strict=True)])
