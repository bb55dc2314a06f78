"""The backward passes of several targets, as one batch through one graph."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Gradients = tuple[Tensor, ...]


def gradients_of_each(scores: Sequence[Tensor], tensors: Sequence[Tensor], at_once: int) -> list[Gradients]:
    """For each score, its gradient at each tensor, or zero if it does not depend on it. The graph is kept."""
    results: list[Gradients] = []
    for start in range(0, len(scores), at_once):
        some = scores[start : start + at_once]
        if len(some) > 1 and (batch := _as_a_batch(torch.stack(tuple(some)), tensors)):
            results += zip(*batch, strict=True)
        else:
            results += [_gradients(score, tensors, None) for score in some]
    return results


def _gradients(scores: Tensor, tensors: Sequence[Tensor], weights: Tensor | None) -> Gradients:
    return torch.autograd.grad(scores, tensors, weights, retain_graph=True, materialize_grads=True)


def _as_a_batch(scores: Tensor, tensors: Sequence[Tensor]) -> Gradients | None:
    """None if the batch does not fit in memory, or if a custom autograd function cannot be batched."""
    one_each = torch.eye(len(scores), dtype=scores.dtype, device=scores.device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # torch then loops over that one operation
        try:
            return torch.vmap(partial(_gradients, scores, tensors))(one_each)
        except RuntimeError:
            return None


def for_each_target(step: Callable[[Tensor], Tensor], g: Tensor) -> Tensor:
    """Run a backward `step` on an ordinary (targets, *g.shape) tensor, which it may inspect or change in place."""
    result: Tensor = _Step.apply(g, step)
    return result


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(g: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
        return step(g[None])[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It is never differentiated."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int, None], g: Tensor, step: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
        return step(g.movedim(in_dims[0], 0)), 0
