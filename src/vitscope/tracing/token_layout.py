"""Which token belongs to which patch, measured on the autograd graph of one pass.

Send a gradient back from the tokens to the pixels, and then send it again with the sign flipped for some tokens. If a
patch feeds a single token, its gradient flips when that token's does. So one random choice of signs tests a guessed
layout, and one choice for each bit of the token's index reveals that index. The same works between two blocks.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vitscope.data.preprocess import Size
from vitscope.tracing.forward import from_pixels
from vitscope.tracing.geometry import patch_sums
from vitscope.tracing.hooks import Finished, Hooks, stream_in
from vitscope.tracing.network import Network
from vitscope.tracing.structure import Structure
from vitscope.tracing.trace import Trace

MIN_AGREEMENT = 0.5  # a cell's gradient must follow its token's sign by more than this share of its size


class Dependence:
    """How `tokens`, of shape (1, tokens, width), depend on the cells of `source`.

    `by_cell` sums a tensor with the shape of `source` over each cell, in reading order.
    """

    def __init__(self, tokens: Tensor, source: Tensor, by_cell: Callable[[Tensor], Tensor]) -> None:
        self.tokens, self.source, self.by_cell = tokens, source, by_cell
        self._generator = torch.Generator().manual_seed(0)
        self._direction = torch.randn(tokens.shape, generator=self._generator).to(tokens)
        self._plain = self._gradient(torch.ones(tokens.shape[1]))

    @classmethod
    def from_pixels(cls, tokens: Tensor, pixels: Tensor, patch: Size) -> "Dependence":
        return cls(tokens, pixels, partial(_by_patch, patch))

    def matches(self, expected: Tensor) -> bool:
        """Whether each cell feeds the `expected` token."""
        signs = torch.randint(2, self.tokens.shape[1:2], generator=self._generator) * 2.0 - 1
        return bool((self._sign_agreement(signs) * signs[expected] > MIN_AGREEMENT).all())

    def read(self) -> Tensor | None:
        """The token that each cell feeds, or None if some feed several or none."""
        numbers, order = torch.arange(self.tokens.shape[1]), torch.tensor(0)
        for bit in range(int(numbers[-1]).bit_length()):
            agreement = self._sign_agreement((numbers >> bit & 1) * 2.0 - 1)
            if not (agreement.abs() > MIN_AGREEMENT).all():
                return None
            order = order + ((agreement > 0).long() << bit)
        return order if order.ndim and order.max() < len(numbers) and self.matches(order) else None

    def _sign_agreement(self, signs: Tensor) -> Tensor:
        return (self.by_cell(self._gradient(signs) * self._plain) / self.by_cell(self._plain.square())).cpu()

    def _gradient(self, signs: Tensor) -> Tensor:
        seed = self._direction * signs.to(self._direction)[:, None]
        return torch.autograd.grad(self.tokens, self.source, seed, retain_graph=True, materialize_grads=True)[0].float()


def _by_patch(patch: Size, pixels: Tensor) -> Tensor:
    return patch_sums(pixels.sum((0, 1)), patch).flatten()


def _merged_grid(grid: Size) -> tuple[Size, Tensor]:
    """The grid after each 2×2 tokens have become one, and the new token of each old one."""
    rows, columns = torch.arange(grid[0]) // 2, torch.arange(grid[1]) // 2
    halved = int(rows[-1]) + 1, int(columns[-1]) + 1
    return halved, (rows[:, None] * halved[1] + columns).flatten()


def with_token_layout(network: Network, trace: Trace, pixels: Tensor, has_patches: bool) -> Structure:
    """The structure with the token layout that a traced pass on `pixels` shows, or with the reason that it has none."""
    structure, reason = _measure_layout(network, trace, pixels, has_patches)
    if reason is None:
        return structure
    return replace(structure, token_order=None).with_limit(reason, "grid", "order", "attention")


def _measure_layout(network: Network, trace: Trace, pixels: Tensor, has_patches: bool) -> tuple[Structure, str | None]:
    structure = network.structure
    if len(trace.calls) > len(network.blocks):
        return structure, "its blocks run more than once on an image"
    if not has_patches:
        return structure, "its first layers do not cut the image into separate patches"
    grid = structure.grid(pixels.shape)
    first, cells = trace.inputs[0], grid[0] * grid[1]
    structure = replace(structure, tokens_first=first.ndim == 3 and len(first) > 1 == first.shape[1])
    if any(stream.ndim < 3 or len(structure.by_image(stream)) > 1 for stream in (*trace.inputs, *trace.outputs)):
        return structure, "its blocks take an image in several parts"
    tokens = structure.tokens_of(first)
    structure = replace(structure, num_prefix_tokens=max(tokens.shape[1] - cells, 0))
    if "gradient" in structure.limits:  # nothing can be measured, so the usual layout is assumed
        return structure, None if tokens.shape[1] >= cells else "it has fewer tokens than patches"
    dependence = Dependence.from_pixels(tokens, pixels, structure.patch)
    if tokens.shape[1] < cells or not dependence.matches(torch.arange(cells) + structure.num_prefix_tokens):
        if (order := dependence.read()) is None:
            return structure, "its patches do not each feed one token"
        if not _is_deterministic(network, pixels, first):
            return structure, "it shuffles its tokens on every pass"
        structure = replace(structure, token_order=order.view(grid), num_prefix_tokens=int(order.min()))
    return _follow_through_blocks(structure, trace, grid)


def _is_deterministic(network: Network, pixels: Tensor, first_input: Tensor) -> bool:
    """Whether a second pass gives the first block the same tokens."""
    inputs = []

    def stop(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs.append(stream_in(args, kwargs))
        raise Finished

    with Hooks() as hooks, torch.no_grad(), suppress(Finished):
        hooks.before(network.blocks[0], stop)
        from_pixels(network, pixels)
    return network.agree(inputs[0], first_input)


def _follow_through_blocks(structure: Structure, trace: Trace, grid: Size) -> tuple[Structure, str | None]:
    """Check that between blocks the tokens stay in place, or merge as in Swin. Otherwise there is no grid."""
    tokens_of, windowed = structure.tokens_of, False
    for given, returned, following in zip(trace.inputs, trace.outputs, [*trace.inputs[1:], None], strict=True):
        count = tokens_of(returned).shape[1]
        if tokens_of(given).shape[1] != count:
            return structure, "its blocks drop or merge tokens"
        if following is None or following is returned:
            continue
        tokens, expected = tokens_of(following), torch.arange(count)
        if tokens.shape[1] != count:
            (grid, expected), windowed = _merged_grid(grid), True
            if structure.token_order is not None or (len(expected), int(expected[-1]) + 1) != (count, tokens.shape[1]):
                return structure, "its tokens are dropped or pooled between blocks"
        if not Dependence(tokens, returned, lambda stream: tokens_of(stream)[0].sum(-1)).matches(expected):
            return structure, "its tokens are mixed or reordered between blocks"
    if windowed:
        parts = replace(structure.parts, family=replace(structure.family, windowed=True))
        structure = replace(structure, parts=parts)
    return structure, None
