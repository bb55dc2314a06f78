"""The rules of AttnLRP (Achtibat et al., arXiv 2402.05602) and CP-LRP (Ali et al., arXiv 2202.07304)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.rules.batched import for_each_target
from vitscope.tracing.attention import Fused


class ScaleGradient(torch.autograd.Function):
    """The identity, with its gradient multiplied by `factor`: how a product shares relevance among its operands."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        return g * ctx.factor, None


class IdentityRule(torch.autograd.Function):
    """y = x·gate with the gate held constant, so each element's relevance passes through unchanged.

    The gate is y/x, which is Φ(x) for GELU and σ(x) for SiLU and serves any other activation too. It is
    `at_zero` where x is 0. An epsilon in the denominator would underflow in float16 and give NaN.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, at_zero: float, compute: Callable[[], Tensor]) -> Tensor:
        y = compute()
        ctx.save_for_backward((y / x).nan_to_num_(at_zero, 0.0, 0.0))
        return y.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        (gate,) = ctx.saved_tensors
        return g * gate, None, None


class NormRule(torch.autograd.Function):
    """LayerNorm (`centre`) or RMSNorm with the standard deviation held constant. The mean keeps its gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shape: list[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float | None,
        centre: bool,
    ) -> Tensor:
        ctx.axes, ctx.centre = tuple(range(-len(shape), 0)), centre
        if centre:
            assert eps is not None
            y, _, inverse = torch.native_layer_norm(x, shape, weight, bias, eps)
        else:
            y = F.rms_norm(x, shape, weight, eps)
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            inverse = (
                wide.square().mean(ctx.axes, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)
            ).rsqrt()
        ctx.save_for_backward(inverse, weight)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inverse, weight = ctx.saved_tensors
        g = g * inverse
        if weight is not None:
            g *= weight
        if ctx.centre:
            g -= g.mean(ctx.axes, keepdim=True)
        return g, *[None] * 5


class ConstantWeights(torch.autograd.Function):
    """Fused attention with its weights held constant.

    The fused kernel's own backward pass would also work out the gradients of Q and K, at over twice the cost.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, fused: Fused) -> Tensor:
        ctx.is_causal, ctx.scale = fused.is_causal, fused.scale
        ctx.save_for_backward(fused.query, fused.key, fused.attn_mask)
        return F.scaled_dot_product_attention(**vars(fused)).detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        query, key, mask = ctx.saved_tensors
        weights = Fused(query, key, g, mask, is_causal=ctx.is_causal, scale=ctx.scale).scores().softmax(-1)
        return for_each_target(partial(_mixed_back, weights.to(g.dtype)), g), None


def _mixed_back(weights: Tensor, g: Tensor) -> Tensor:
    """Aᵀg for each target. The targets lie side by side in one product, so the weights are read once."""
    side_by_side = g.movedim(0, -2).flatten(-2)
    return (weights.mT @ side_by_side).unflatten(-1, (len(g), -1)).movedim(-2, 0)
