"""The residual γ rule of ResLRP (Berend et al., arXiv 2609.17152)."""

from typing import Any

import torch
from torch import Tensor


class ResidualGamma(torch.autograd.Function):
    """y = a + b, where a term with the sign of y counts 1 + γ times.

        w_a = 1 + γ·[a·y > 0]      g_a = g·w_a·y / (w_a·a + w_b·b)

    Relevance is conserved, and two terms that cancel can no longer blow it up. γ may be a tensor over channels.
    It takes both terms: a hook on the stream would also rescale what returns through the branch.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, gamma: float | Tensor) -> Tensor:
        y = a + b
        exact = torch.promote_types(y.dtype, torch.float32)
        sign = y.sign().to(exact)
        size = sign * y
        agree_a, agree_b = (a * sign).relu_(), (b * sign).relu_()
        ratio = size.div_((agree_a + agree_b).mul_(gamma).add_(size)).nan_to_num_(0.0)
        boost = ratio * gamma
        ctx.save_for_backward(*(torch.addcmul(ratio, agree.sign_(), boost).to(y.dtype) for agree in (agree_a, agree_b)))
        return y

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor, None]:
        factor_a, factor_b = ctx.saved_tensors
        return g * factor_a, g * factor_b, None
