"""A locator is a linear classifier on patch tokens. Taught on a few images, it outlines the same thing in any image."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.audits.tokens import Tokens, with_neighbours
from vitscope.models.refit import fit_logistic

UNKNOWN = -1
SMOOTHING = 0.35


class Lesson(NamedTuple):
    """What is known about some images.

    Attributes:
        images: Their indices in the tokens.
        cells: 1 on the thing, 0 off it, or UNKNOWN, as (images, rows, columns).
        penalty: The L2 penalty. The less reliable the cells are, the larger it is.
        is_drawn: The cells that a user drew on. Together they count as much as all the others.
    """

    images: list[int]
    cells: Tensor
    penalty: float
    is_drawn: Tensor | None = None


@dataclass(frozen=True)
class Locator:
    """The `weight` and `bias` of a cell's logit, from its early and its late token."""

    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, tokens: Tokens, lesson: Lesson) -> "Locator":
        known = lesson.cells != UNKNOWN
        features = _features(tokens.of(lesson.images))[known]
        inside = lesson.cells[known].long()
        if len(inside.unique()) == 1:
            return cls(torch.zeros(features.shape[1]), 2.0 * inside[0] - 1)
        is_drawn = torch.zeros_like(inside) if lesson.is_drawn is None else lesson.is_drawn[known]
        weight, bias = fit_logistic(features, inside, is_drawn, lesson.penalty)
        return cls(weight[1] - weight[0], bias[1] - bias[0])

    def locate(self, tokens: Tokens) -> Tensor:
        """Return whether each cell lies on the thing, as (images, rows, columns)."""
        return self.shares(tokens, SMOOTHING) > 0.5

    def shares(self, tokens: Tokens, smoothing: float) -> Tensor:
        """Return the probability of that, mixed with the neighbours' by `smoothing`."""
        shares = (_features(tokens) @ self.weight + self.bias).sigmoid()
        return with_neighbours(shares[..., None], smoothing)[..., 0]


def _features(tokens: Tokens) -> Tensor:
    return torch.cat([tokens.early, tokens.late], dim=-1).float()
