"""Gives built-in methods and a user's own functions one interface, so that `evaluate` can compare them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitscope import __version__
from vitscope.attribution.base import Request
from vitscope.attribution.registry import CONTRASTIVE, DEFAULT, METHODS, Method, MethodLike, choose_method
from vitscope.errors import InputError
from vitscope.metrics.catalogue import Heatmapper
from vitscope.models.model import Model
from vitscope.runs.keys import digest
from vitscope.targets.resolving import Target, Targets
from vitscope.tracing.geometry import spread
from vitscope.tracing.hooks import differentiable

USUAL_METHODS = (
    DEFAULT,
    CONTRASTIVE,
    "gated-reslrp",
    "reslrp",
    "attnlrp",
    "legrad",
    "activation-map",
    "evidence",
    "random",
)

# A name, a recipe or a function; a list of these; or a mapping from the names to show.
_OneMethod = MethodLike | Callable[..., Any]
MethodsLike = _OneMethod | Sequence[_OneMethod] | Mapping[str, _OneMethod]


@dataclass(frozen=True)
class Explainer:
    name: str
    heatmapper: Heatmapper
    key: str | None  # the key of its stored scores; None for a user's function, which may have been edited
    measures: bool = False  # see `Method`

    def identity(self, model: Model, pixels: Tensor, target: Target) -> str:
        """The key of its stored scores. A user's function is identified by its heatmap of one image."""
        return self.key or digest(self.name, self.heatmapper(model, pixels[None], [target]))


def choose_explainers(model: Model, methods: Any, seed: int, batch_size: int) -> list[Explainer]:
    """From a `MethodsLike`. None gives the usual methods that apply to the model, and "all" every one that does."""
    if methods in (None, "all", ["all"]):
        methods = [name for name in (METHODS if methods else USUAL_METHODS) if not METHODS[name].undefined_for(model)]
    listed = methods if isinstance(methods, list | tuple) else [methods]
    named = list(methods.items()) if isinstance(methods, Mapping) else [(None, method) for method in listed]
    explainers: dict[str, Explainer] = {}
    for name, method in named:
        if callable(method) and not isinstance(method, Method):
            name = name or getattr(method, "__name__", type(method).__name__)
            explainer = Explainer(name, _user_heatmapper(name, method), None)
        else:
            chosen = choose_method(model, method)
            key = digest(__version__, chosen.name, chosen.run if is_dataclass(chosen.run) else None)
            heatmapper = _built_in_heatmapper(chosen, seed, batch_size)
            explainer = Explainer(name or chosen.name, heatmapper, key, chosen.measures(model))
        if explainer.name in explainers:
            raise InputError(f"Two methods are called {explainer.name!r}. List each once, or name them in a dict.")
        explainers[explainer.name] = explainer
    if not explainers:
        raise InputError("The list of methods is empty. Name at least one.")
    return list(explainers.values())


def _built_in_heatmapper(method: Method, seed: int, batch_size: int) -> Heatmapper:
    def heatmapper(model: Model, pixels: Tensor, targets: list[Target]) -> Tensor:
        return method(Request(model, pixels, Targets(targets), None, seed, batch_size)).relevance.cpu()

    return heatmapper


def _user_heatmapper(name: str, function: Callable[..., Any]) -> Heatmapper:
    def one(model: Model, pixels: Tensor, target: Target) -> Tensor:
        index_or_function = target.index if target.is_class else lambda outputs: Targets([target])(outputs)
        with differentiable():
            result = function(model, pixels.to(model.device, copy=True), index_or_function)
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
                f"Return finite values of shape {tuple(pixels.shape[1:])} or {model.grid(pixels.shape)}."
            )
        return relevance

    return lambda model, pixels, targets: torch.stack([one(model, *pair) for pair in zip(pixels, targets, strict=True)])
