"""The encoder and decoder of a TopK layer, with gradients that touch only the active features.

Only the encoder's forward product is dense. Decoding is a weighted sum of rows, which `embedding_bag` computes. Both
weight gradients are such sums too, once the entries are sorted by feature, so that each feature is a bag of tokens.
If a large fraction of the features is active, dense products are faster and are used instead.

An "entry" is one active feature of one token, so a tensor of entries is (tokens, k).
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.models.precision import is_worth_lowering, lowered_to

# Dense products are faster while features / k is at most this. The figure for a GPU is an estimate, based on its far
# higher ratio of arithmetic to memory traffic.
DENSE_UP_TO = {"cpu": 4, "cuda": 128}
LOWERED_DOTS_UP_TO = 24  # the same for `Active.dots` on a CPU, if it may multiply in bfloat16


def takes_dense_products(features: int, k: int, device: torch.device) -> bool:
    return features <= k * DENSE_UP_TO.get(device.type, features)


class Active:
    """The features that are active on each token, as (tokens, k) indices that are below `features`."""

    def __init__(self, indices: Tensor, features: int) -> None:
        self.indices, self.features = indices, features
        self.is_dense = takes_dense_products(features, indices.shape[1], indices.device)

    @cached_property
    def _by_feature(self) -> tuple[Tensor, Tensor, Tensor]:
        """The order that sorts the flat entries by feature, their tokens in that order, and each feature's start."""
        flat = self.indices.flatten()
        order, counts = _sorted(flat, self.features - 1), torch.bincount(flat, minlength=self.features)
        return order, order.int().div(self.indices.shape[1], rounding_mode="trunc"), (counts.cumsum(0) - counts).int()

    @cached_property
    def _by_block(self) -> tuple[Tensor, Tensor, Tensor]:
        """An order of the flat entries, and their features and tokens. On a CPU, 64 features share the cache."""
        flat = self.indices.flatten()
        order = _sorted(flat >> 6, self.features >> 6) if flat.is_cpu else torch.arange(len(flat), device=flat.device)
        return order, flat.index_select(0, order), order.div(self.indices.shape[1], rounding_mode="trunc")

    def spread(self, weights: Tensor) -> Tensor:
        """Scatter (tokens, k) weights into a dense (tokens, features)."""
        return weights.new_zeros(len(weights), self.features).scatter_add_(1, self.indices, weights)

    def mix(self, weights: Tensor, rows: Tensor) -> Tensor:
        """(tokens, width): for each token, the sum of its features' rows of (features, width), times the weights."""
        if self.is_dense:
            return self.spread(weights.detach()) @ rows.detach()
        tokens, k = self.indices.shape
        starts = torch.arange(0, tokens * k, k, dtype=torch.int32, device=rows.device)
        return _bag_sums(rows, self.indices.flatten().int(), starts, weights.flatten())

    def collect(self, weights: Tensor, vectors: Tensor) -> Tensor:
        """(features, width): for each feature, the weighted sum of its tokens' vectors. The transpose of `mix`."""
        if self.is_dense:
            return self.spread(weights.detach()).T @ vectors.detach()
        order, tokens, starts = self._by_feature
        return _bag_sums(vectors, tokens, starts, weights.flatten().index_select(0, order))

    def dots(self, vectors: Tensor, rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """(tokens, k): ⟨vectors[token], rows[feature]⟩ for each entry. A large product may be lowered to `dtype`."""
        tokens, k = self.indices.shape
        if dtype and rows.is_cpu and is_worth_lowering(rows) and self.features <= LOWERED_DOTS_UP_TO * k:
            return (vectors.to(dtype) @ rows.to(dtype).T).gather(1, self.indices).to(vectors.dtype)
        if self.is_dense:
            return (vectors @ rows.T).gather(1, self.indices)
        starts = torch.arange(0, tokens * k, k, device=vectors.device)
        order, features, owners = self._by_block
        dots: Tensor = torch.ops.aten._embedding_bag_per_sample_weights_backward(
            vectors.detach().contiguous(), rows.detach(), features, starts, owners, 0
        )
        return torch.empty_like(dots).scatter_(0, order, dots).view(tokens, k)

    def pick(self, values: Tensor) -> Tensor:
        """(tokens, k): for each entry, its feature's value in (features,). The transpose of `totals`."""
        return values.index_select(0, self.indices.flatten()).view_as(self.indices)

    def totals(self, weights: Tensor) -> Tensor:
        """(features,): for each feature, the sum of its entries in (tokens, k)."""
        return weights.new_zeros(self.features).scatter_add_(0, self.indices.flatten(), weights.flatten())


def _sorted(keys: Tensor, largest: int) -> Tensor:
    if keys.is_cpu and largest < 2**15:  # NumPy sorts 16-bit keys by radix, several times as fast
        return torch.from_numpy(keys.short().numpy().argsort(kind="stable"))
    return keys.argsort(stable=True)


def _bag_sums(table: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """`embedding_bag`. On a CPU it takes a strip of columns at a time, so that the rows fit in the cache."""
    strips = table.detach().split((128 if len(table) <= 2048 else 64) if table.is_cpu else table.shape[1], dim=1)
    options: dict[str, Any] = {"per_sample_weights": weights.detach(), "mode": "sum"}
    return torch.cat([F.embedding_bag(indices, strip.contiguous(), starts, **options) for strip in strips], dim=1)


class Codes(NamedTuple):
    """Sparse activations: the active features of each token, and their values."""

    values: Tensor  # (tokens, k); a value is 0 where fewer than k features are positive
    active: Active

    def dense(self) -> Tensor:
        """(tokens, features), with zeros for the inactive features."""
        return self.active.spread(self.values)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest values in each row of (rows, columns), and their indices, both as unsorted (rows, k).

    The columns are divided into groups. The k largest values all lie in the k groups with the largest maxima, and two
    short selections are faster than one long one.
    """
    rows, columns = scores.shape
    size = max(
        (size for size in (1, 2, 3, 4, 6, 8, 12, 16) if columns % size == 0 and size**2 * k <= columns), default=1
    )
    if size == 1 or not scores.is_cpu:
        return _largest(scores, k)
    grouped, groups = scores.view(rows, size, -1), columns // size
    best = _largest(grouped.amax(1), k)[1]
    values, places = _largest(grouped.gather(2, best[:, None].expand(-1, size, -1)).flatten(1), k)
    member = places.int().div_(k, rounding_mode="trunc")
    return values, best.gather(1, places.sub_(member, alpha=k)).add_(member, alpha=groups)


def _largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """NumPy selects with SIMD instructions, over twice as fast as torch, but on only one thread."""
    if not (scores.is_cpu and scores.dtype == torch.float32 and torch.get_num_threads() <= 2):
        values, indices = scores.topk(k, sorted=False)
        return values, indices
    indices = torch.from_numpy(scores.detach().numpy().argpartition(-k, axis=1)[:, -k:].copy())
    return scores.gather(1, indices), indices


def encode(x: Tensor, weight: Tensor, bias: Tensor, k: int | None, signed: bool = False) -> Codes:
    """TopK(ReLU(x·weightᵀ + bias)), for x of (tokens, width) and a weight of (features, width).

    If k is None, every positive score is kept. `signed` keeps the k largest magnitudes instead, with their signs.
    """
    # A few hundred rows of scores at a time stay in the cache between the product and the selection.
    rows = 512 if x.is_cpu and k else max(len(x), 1)
    with torch.no_grad():
        selected = []
        for part in x.split(rows):
            scores = F.linear(part, weight, bias)
            values, indices = top_k(scores.abs() if signed else scores, k or max(int((scores > 0).sum(1).max()), 1))
            selected.append((scores.gather(1, indices) if signed else values, indices))
        values, indices = (torch.cat(parts) for parts in zip(*selected, strict=True))
    active = Active(indices, len(weight))
    values = _Selected.apply(x, weight, bias, values, active)
    return Codes(values if signed else values.relu(), active)


def decode(codes: Codes | Tensor, rows: Tensor) -> Tensor:
    """(tokens, width): the codes, which may be dense, times the decoder's (features, width) rows."""
    if isinstance(codes, Tensor):
        return codes @ rows
    result: Tensor = _Decode.apply(codes.values, rows, codes.active)
    return result


class _Selected(torch.autograd.Function):
    """Attaches the gradient to entries of x·weightᵀ + bias that have already been computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, values: Tensor, active: Active) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.active = active
        return values.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), active, needed = ctx.saved_tensors, ctx.active, ctx.needs_input_grad
        return (
            active.mix(g.contiguous(), weight) if needed[0] else None,
            active.collect(g, x) if needed[1] else None,
            active.totals(g) if needed[2] else None,
            None,
            None,
        )


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Tensor, active: Active) -> Tensor:
        ctx.save_for_backward(values, rows)
        ctx.active, ctx.dtype = active, lowered_to()
        return active.mix(values, rows)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (values, rows), active, needed = ctx.saved_tensors, ctx.active, ctx.needs_input_grad
        at_values = active.dots(g, rows, ctx.dtype) if needed[0] else None
        return at_values, active.collect(values, g) if needed[1] else None, None
