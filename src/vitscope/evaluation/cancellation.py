"""Cancellation and amplification at the residual additions y = a + b (Berend et al., arXiv 2609.17152).

    C = Σ(|a| + |b|) / Σ|y|            A = Σ(|R_a| + |R_b|) / Σ|R_y|

Both are ratios of sums, so several images are combined by adding their sums.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.attribution.lrp import ruled_pass
from vitscope.models.model import Model
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import LRP
from vitscope.targets.viewers import viewer_of
from vitscope.tracing.hooks import differentiable


class Addition(NamedTuple):
    block: int | None  # None in a pooling head
    a: Tensor
    b: Tensor
    y: Tensor


class RecordedAdditions(Rules):
    """LRP rules that also keep the terms of every residual addition."""

    may_tune_arithmetic = False  # differences of large numbers need full precision

    def __init__(self, model: Model, recipe: LRP) -> None:
        super().__init__(model, recipe)
        self.additions: list[Addition] = []

    def residual(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = a.clone(), b.clone()  # so that their gradients hold only what comes through this addition
        y = super().residual(a, b)
        self.additions.append(Addition(None if self.place == "head" else self.block, a, b, y))
        return y.clone()


@dataclass
class Sums:
    """The sums at one addition. In each tensor, index 0 is the numerator and index 1 is the denominator."""

    block: int | None
    channels: Tensor  # (2, channels), for C
    relevance: Tensor  # (2,), for A

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.block, self.channels + other.channels, self.relevance + other.relevance)

    @property
    def cancellation(self) -> float:
        return ratio(self.channels.sum(1)).item()

    @property
    def amplification(self) -> float:
        return ratio(self.relevance).item()


def ratio(sums: Tensor) -> Tensor:
    """The numerator divided by the denominator, or 1 where the denominator is 0."""
    return torch.where(sums[1] > 0, sums[0] / sums[1], 1.0)


def measure(request: Request, recipe: LRP) -> tuple[list[Sums], list[Tensor]]:
    """The sums over a batch at each addition, and for each addition in a block a map of C on the first image."""
    model, size = request.model, request.pixels.shape
    rules = RecordedAdditions(model, recipe)
    with differentiable():
        run = ruled_pass(request, rules, all_tokens=True)
        gradients = run.gradients([tensor for addition in rules.additions for tensor in addition[1:]])
    sums, maps = [], []
    for index, (block, *terms) in enumerate(rules.additions):
        a, b, y = (term.detach().float() for term in terms)
        g_a, g_b, g_y = gradients[3 * index : 3 * index + 3]
        if y.ndim == 2:  # Qwen's tower has no axis for images
            a, b, y = a[None], b[None], y[None]
        sizes = torch.stack([a.abs() + b.abs(), y.abs()])
        relevance = torch.stack([((a * g_a).abs() + (b * g_b).abs()).sum(), (y * g_y).abs().sum()])
        sums.append(Sums(block, sizes.flatten(1, -2).sum(1).cpu().double(), relevance.cpu().double()))
        if block is not None and block < len(model.blocks):
            cells = model.on_grid(ratio(sizes[:, :1].sum(-1)), size)
            maps.append(F.interpolate(cells[None], viewer_of(model).tower_grid(size))[0, 0].cpu())
    return sums, maps


def channel_gammas(sums: list[Sums], low: float, high: float, gamma: float = 1.0) -> dict[int, Tensor]:
    """γ on the (addition, channel) pairs whose rank by C lies between two quantiles, and 0 on the rest."""
    by_channel = [ratio(addition.channels) for addition in sums]
    ranks = torch.cat(by_channel).argsort().argsort()
    chosen = (ranks >= int(low * len(ranks))) & (ranks < int(high * len(ranks)))
    return dict(enumerate((gamma * chosen.float()).split([len(channels) for channels in by_channel])))
