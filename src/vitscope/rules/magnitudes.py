"""Products with |W|, which the γ rule needs once in each direction.

They add only positive terms, hundreds of them, so they depend on little but the scale of each row and column. For a
large dense matrix, |W| ≈ r·cᵀ / Σ|W| with its row sums r and column sums c. The product then costs next to nothing, and
relevance is conserved as before, since both directions use the same matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.models.identity import weight_key

# The share of ‖W‖² that the outer product must hold. It is 2/π = 0.64 for Gaussian weights and for most trained ones.
# It is lower in a first block, and falls with pruning and with any pattern.
LEAST_SHARE = 0.58
MOST_REMEMBERED = 1024  # fits, of a few kilobytes each


class Exact(NamedTuple):
    matrix: Tensor

    def forward(self, sizes: Tensor, outputs: int) -> Tensor:
        """sizes·|W|ᵀ, for the first `outputs` rows of |W|."""
        return sizes.to(self.matrix.dtype) @ self.matrix[:outputs].T

    def backward(self, g: Tensor) -> Tensor:
        """g·|W|."""
        return (g.to(self.matrix.dtype) @ self.matrix).to(g.dtype)


class RankOne(NamedTuple):
    rows: Tensor
    columns: Tensor  # they sum to 1

    @classmethod
    def of(cls, magnitudes: Tensor) -> "RankOne | None":
        """None if it would be a poor fit."""
        rows, columns = magnitudes.sum(1), magnitudes.sum(0)
        columns /= rows.sum()
        share = rows.square().sum() * columns.square().sum() / torch.dot(magnitudes.view(-1), magnitudes.view(-1))
        return cls(rows, columns) if share >= LEAST_SHARE else None

    def forward(self, sizes: Tensor, outputs: int) -> Tensor:
        return torch.outer(sizes @ self.columns, self.rows[:outputs])

    def backward(self, g: Tensor) -> Tensor:
        return torch.outer(g @ self.rows, self.columns)


Magnitudes = Exact | RankOne
_fits: dict[tuple[torch.Size, str], RankOne | None] = {}


def rank_one_fit(weight: Tensor, magnitudes: Callable[[Tensor], Tensor]) -> RankOne | None:
    """Fit `magnitudes(weight)`. Hashing is far quicker, so fits are remembered by content, and cannot go stale."""
    key = weight.shape, weight_key(weight)
    try:
        return _fits[key]
    except KeyError:
        if len(_fits) >= MOST_REMEMBERED:
            _fits.clear()
        fit = _fits[key] = RankOne.of(magnitudes(weight))
        return fit
