"""Removes the relevance that all classes share.

A head computes w·f from a pooled feature vector f. Under the γ rules, much of a heatmap is the same for every class: it
explains the norm of f, not its direction. Explaining w·f / ‖f‖^α removes a share α of that part, in the same pass:

    g ← g − α·(g·f / f·f)·f

The relevance g·f that enters the backbone falls to 1 − α of what it was. No rival class is needed, so it works for a
single prompt or a regression output too.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vitscope.models.model import Model
from vitscope.rules.mode import Function, Rules
from vitscope.rules.recipe import LRP


class ContrastRules(Rules):
    """Records the input of each linear layer and each L2 normalisation in the head."""

    def __init__(self, model: Model, recipe: LRP) -> None:
        super().__init__(model, recipe)
        self._head_inputs: dict[Tensor, torch.Size | None] = {}  # each with the shape of its layer's weight
        self._last: list[torch.Size | None] = []  # those shapes, in the order in which gradients arrive

    def linear(self, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        self._note(input, weight.shape)
        return super().linear(func, input, weight, bias)

    def normalize(self, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        self._note(input, None)
        return super().normalize(func, input, *args, **kwargs)

    def _note(self, features: Tensor, shape: torch.Size | None) -> None:
        by_image = features.ndim > 1 and (self.in_target or len(features) == self.images)
        if self.place == "head" and not self.attending and by_image and features.requires_grad:
            self._head_inputs[features] = shape

    @property
    def has_common(self) -> bool:
        """False for a feature's activation, which is not a class score, and for a dense output, with no single f."""
        is_dense = self.model.structure.task in ("segmentation", "depth", "detection")
        return bool(self._head_inputs) and not (self.model.outputs_are_activations or is_dense)

    @contextmanager
    def taking_out_common(self, share: float, scores: Sequence[Tensor]) -> Iterator[None]:
        """Enter this after the forward pass, around the backward passes that start from the `scores`.

        f is the input of the last recorded layer before the target, or of both heads of a distilled DeiT. If that layer
        reads every token, f is their mean.
        """
        with ExitStack() as hooks:
            for start in scores:
                hooks.enter_context(start.register_hook(partial(_forget, self._last)))
            for features, shape in self._head_inputs.items() if self.has_common else ():
                take_out = partial(_if_last, self._last, shape, features.detach(), share)
                hooks.enter_context(features.register_hook(take_out))
            yield


def _forget(last: list[torch.Size | None], gradient: Tensor) -> None:
    last.clear()


def _if_last(
    last: list[torch.Size | None], shape: torch.Size | None, features: Tensor, share: float, gradient: Tensor
) -> Tensor:
    last.append(shape)
    return without_common(features, share, gradient) if shape == last[0] else gradient


def without_common(features: Tensor, share: float, gradient: Tensor) -> Tensor:
    rows = features.float().reshape(len(features), -1, features.shape[-1])  # (images, tokens, width)
    pooled, relevance = rows.mean(1, keepdim=True), (gradient.reshape(rows.shape) * rows).sum((1, 2), keepdim=True)
    along = (relevance / pooled.square().sum(-1, keepdim=True)).nan_to_num() / rows.shape[1]
    return gradient - (share * along * pooled).expand_as(rows).reshape(gradient.shape).to(gradient.dtype)
