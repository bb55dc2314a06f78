"""Quantisation-aware training, written as the deployed graph computes it.

y = (q(x/s_x)·q(W/s_W)ᵀ)·(s_x·s_W) + b        q rounds half to even and clamps to [−128, 127]

s_x is a single static scale, so an image's result does not depend on its batch. s_W has a scale per output channel.
The integer sums stay under 2²⁴, so float32 holds them exactly.

The paper's weights have 8 bits, and narrow weights have 7. The reason is that an x86 processor without VNNI adds each
pair of u8 × s8 products in 16 bits, which can hold 2·255·63 but not 2·255·127.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOMENTUM = 0.1
LARGEST_WEIGHT, LARGEST_NARROW_WEIGHT = 127, 63


class Quantised(NamedTuple):
    values: Tensor
    scale: Tensor | None  # None where the values are not quantised


def integers(x: Tensor, scale: Tensor) -> Tensor:
    """Round x / scale to integers, with the straight-through gradient. QuantizeLinear also divides by the scale."""
    scaled = x / scale
    rounded = scaled.detach().round().clamp_(-128, 127)
    return straight_through(rounded, scaled)


def straight_through(rounded: Tensor, x: Tensor) -> Tensor:
    """Return the value of `rounded`, with the gradient of `x`."""
    return rounded + (x - x.detach()) if x.requires_grad else rounded


class Quantiser(nn.Module):
    """Quantises an activation. In training, its range is a moving average of each batch's largest magnitude."""

    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    @property
    def scale(self) -> Tensor:
        return self.largest.float().clamp_min(1e-8) / 127

    def forward(self, x: Tensor, quantised: bool) -> Quantised:
        if not quantised:
            return Quantised(x, None)
        if self.training:
            batch_max = torch.stack(torch.aminmax(x.detach())).abs().max()
            self.largest.copy_(torch.where(self.largest > 0, self.largest.lerp(batch_max, MOMENTUM), batch_max))
        scale = self.scale
        return Quantised(integers(x, scale), scale)


class Projection(nn.Linear):
    """A linear layer on the output of a `Quantiser`. Weights start Glorot-uniform, and biases at zero."""

    largest_integer = LARGEST_WEIGHT

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        nn.init.xavier_uniform_(self.weight, generator=generator or torch.Generator())
        nn.init.zeros_(self.bias)

    def float_weight(self) -> Tensor:
        return self.weight

    def integer_weight(self) -> tuple[Tensor, Tensor]:
        """Return the weight rounded to integers, and the scale of each output channel."""
        weight = self.float_weight()
        scales = weight.detach().abs().amax(1).clamp_min(1e-8) / self.largest_integer
        return integers(weight, scales[:, None]), scales

    def forward(self, x: Quantised) -> Tensor:  # type: ignore[override]
        if x.scale is None:
            return F.linear(x.values, self.float_weight(), self.bias)
        weight, scales = self.integer_weight()
        return F.linear(x.values, weight) * (x.scale * scales).to(weight) + self.bias
