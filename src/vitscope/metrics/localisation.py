"""Does the heatmap lie on the object? Masks hold OUTSIDE, INSIDE or IGNORE for each pixel."""

import math

import torch
from torch import Tensor

from vitscope.data.example import IGNORE, INSIDE
from vitscope.data.preprocess import Size
from vitscope.tracing.geometry import patch_sums


def mass_inside(weights: Tensor, mask: Tensor) -> float:
    """The share of non-negative `weights` inside the mask. A heatmap of zeros scores as a uniform one does."""
    total = weights[mask != IGNORE].sum()
    return (weights[mask == INSIDE].sum() / total).item() if total > 0 else area(mask)


def area(mask: Tensor) -> float:
    return ((mask == INSIDE).sum() / (mask != IGNORE).sum()).item()


def average_precision(relevance: Tensor, mask: Tensor, patch: Size) -> float:
    """The average precision of the patch ranking. A patch is a positive if at least half of it lies inside the mask.

    Unlike `mass_inside`, it cannot be raised by sharpening a heatmap.
    """
    inside, counted = (patch_sums(pixels.float(), patch).flatten() for pixels in (mask == INSIDE, mask != IGNORE))
    scores = patch_sums(relevance, patch).flatten()[counted > 0]
    positive = (2 * inside >= counted)[counted > 0].double()
    return ranking_precision(scores, positive) if positive.any() else math.nan


def ranking_precision(scores: Tensor, positive: Tensor) -> float:
    """The average precision of scores against labels of 0 and 1."""
    _, level, sizes = torch.unique(-scores, return_inverse=True, return_counts=True)  # ties enter together
    hits = torch.zeros(len(sizes), dtype=torch.float64).index_add_(0, level, positive)
    return ((hits.cumsum(0) / sizes.cumsum(0) * hits).sum() / positive.sum()).item()


def class_switch(for_a: Tensor, for_b: Tensor, mask_a: Tensor, mask_b: Tensor) -> float:
    """How much more of the positive mass lies on object A when A is explained than when B is. From -1 to 1."""
    on_a, on_b = (mask_a == INSIDE) & (mask_b != INSIDE), (mask_b == INSIDE) & (mask_a != INSIDE)
    if not (on_a.any() and on_b.any()):
        return math.nan
    contest = torch.where(on_a | on_b, on_a.to(mask_a.dtype), IGNORE)
    return mass_inside(for_a.relu(), contest) - mass_inside(for_b.relu(), contest)
