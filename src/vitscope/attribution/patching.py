"""Attribution patching (Nanda, 2023): a token's gradient, times how the token differs from that of a blank image.

The difference leaves out what a token holds in every image, such as its position. But a blank image has attention
sinks of its own, which would put spots in the same places of every heatmap. So its unusual tokens count for less.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.attribution.base import Request, token_relevance
from vitscope.attribution.hider import mean_colour
from vitscope.attribution.smoothing import from_neighbours
from vitscope.models.model import Model
from vitscope.tracing.modes import Args, Kwargs
from vitscope.tracing.trace import Trace

UNUSUAL = 0.5  # a blank token counts half if it is this far from the median token, as a share of the median norm


class Patching:
    """Scores patches at the inputs of a share `depth` of the blocks. The blank image runs once, for all gradients."""

    def __init__(self, request: Request, depth: float) -> None:
        model, image = request.model, request.pixels[:1]
        self.model, self.size, self.count = model, image.shape, int(depth * len(model.blocks)) + 1
        blank = mean_colour(model).expand_as(image).to(model.device, model.dtype, copy=True)
        trace = _FirstBlocks(model, self.count)
        with suppress(_Recorded):
            model(blank.requires_grad_(), trace)  # a trace follows only what requires a gradient
        self.blank = [model.structure.tokens_of(stream.detach()) for stream in self.inputs(trace)]
        self.weights = [_weights_of(tokens.float()) for tokens in self.blank]

    def inputs(self, trace: Trace) -> list[Tensor]:
        """The tensors whose gradients `scores` needs."""
        return trace.inputs[: self.count]

    def scores(self, trace: Trace, by_round: Sequence[Sequence[Tensor]], sinks: Tensor) -> Tensor:
        """Return (targets, rows, columns), with a mean magnitude of 1. Every block counts equally."""
        tokens_of, by_block, has_sinks = self.model.structure.tokens_of, [], bool(sinks.any())
        blocks = zip(self.inputs(trace), self.blank, self.weights, *by_round, strict=True)
        for stream, blank, weights, *gradients in blocks:
            change = tokens_of(stream.detach()) - blank
            by_token = weights * torch.cat([token_relevance(change, tokens_of(gradient)) for gradient in gradients])
            cells = self.model.on_grid(by_token, self.size)[:, None]  # coarser than the patches, in Swin's later stages
            cells = F.interpolate(cells, self.model.grid(self.size), mode="bilinear")[:, 0]
            by_block.append(of_unit_size(from_neighbours(cells, sinks) if has_sinks else cells))
        return of_unit_size(torch.stack(by_block).sum(0))


def _weights_of(blank: Tensor) -> Tensor:
    """A weight for each of the (1, tokens, width), which falls from 1 with its distance from the median token."""
    distances = (blank - blank.median(1, keepdim=True).values).norm(dim=-1)
    unusualness = (distances / (UNUSUAL * blank.norm(dim=-1).median())).nan_to_num()
    return 1 / (1 + unusualness**2)


def of_unit_size(cells: Tensor) -> Tensor:
    return (cells / cells.abs().mean((1, 2), keepdim=True)).nan_to_num(0, 0, 0)


class _Recorded(Exception):
    """Unlike `hooks.Finished`, it is not caught by a block that stops its own pass early."""


class _FirstBlocks(Trace):
    """Ends the pass once it has recorded the inputs of `count` blocks."""

    def __init__(self, model: Model, count: int) -> None:
        super().__init__(model.network)
        self.count = count

    def call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if len(self.calls) >= self.count:
            raise _Recorded
        return super().call(func, args, kwargs)
