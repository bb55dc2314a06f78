"""Other papers' rule sets, as changes to `Rules`."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscope.models.model import Model
from vitscope.rules.mode import Function, Rules
from vitscope.rules.recipe import ATTNLRP, CP_LRP
from vitscope.rules.simple import IdentityRule, ScaleGradient
from vitscope.tracing.attention import Fused
from vitscope.tracing.modes import live


class Bias(NamedTuple):
    """A bias, and the output that it was added to."""

    value: Tensor
    output: Tensor
    sequence_first: bool


class LibraGradients(Rules):
    """LibraGrad (Mehri et al., arXiv 2411.16760): CP-LRP, except that the two branches of a gated MLP share evenly."""

    may_tune_arithmetic = False  # a circuit's edges must add up to its nodes

    def __init__(self, model: Model) -> None:
        super().__init__(model, CP_LRP)

    @property
    def _detaches_gates(self) -> bool:
        return False


class LibraRules(LibraGradients):
    """LibraGrad, which also records every bias that is added."""

    may_tune_arithmetic = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.biases: list[Bias] = []

    def add(self, func: Function, input: Any, other: Any, alpha: float = 1) -> Tensor | None:
        if live(input) and live(other):
            return super().add(func, input, other, alpha)
        constant = alpha * other if live(input) else input
        output = func(input, other, alpha=alpha) if alpha != 1 else func(input, other)
        return self._with_bias(output, torch.as_tensor(constant, device=output.device))

    def linear(self, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        output = super().linear(func, input, weight, bias)
        return self._with_bias(func(input, weight, bias) if output is None else output, bias)

    def layer_norm(
        self,
        func: Function,
        input: Tensor,
        normalized_shape: list[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        cudnn_enable: bool = True,
    ) -> Tensor | None:
        output = super().layer_norm(func, input, normalized_shape, weight, bias, eps)
        assert output is not None
        return self._with_bias(output, bias)

    def _with_bias(self, output: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None or self.in_target or self.place == "patch":  # the first block's input includes patch biases
            return output
        self.biases.append(Bias(bias, output, self.sequence_first))
        return output.clone()  # the model may change it in place


class PositiveContributions(torch.autograd.Function):
    """A linear map that shares relevance by its positive contributions, without the bias (α = 1, β = 0)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, z: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias, z)
        return z.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        exact = torch.promote_types(g.dtype, torch.float32)
        x, weight, bias, z = (None if tensor is None else tensor.to(exact) for tensor in ctx.saved_tensors)
        assert x is not None and weight is not None and z is not None
        magnitude = weight.abs()
        twice_positive = (x.abs() @ magnitude.T).add_(z if bias is None else z - bias)
        t = (g * z).div_(twice_positive).nan_to_num_(0.0, 0.0, 0.0)
        return (t @ magnitude).mul_(x.sign()).add_(t @ weight), None, None, None


class BalancedResidual(torch.autograd.Function):
    """a + b, with each image's two relevance totals rescaled to |S_a| : |S_b| and their sum kept."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a.clone(), b)
        return a + b

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, Tensor]:
        axes = tuple(range(1, g.ndim))
        first, second = ((term.float() * g).sum(axes, keepdim=True) for term in ctx.saved_tensors)
        scale = ((first + second) / (first.abs() + second.abs())).nan_to_num(0.0)
        return g * (scale * first.sign()), g * (scale * second.sign())


class CheferRules(Rules):
    """The relevance pass of Chefer et al. (arXiv 2012.09838), written so that relevance is activation × gradient."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, ATTNLRP)

    def residual(self, a: Tensor, b: Tensor) -> Tensor:
        return BalancedResidual.apply(a, b)

    def add(self, func: Function, input: Any, other: Any, alpha: float = 1) -> Tensor | None:
        if self.place == "head" and live(input) and not live(other) and alpha == 1:  # a bias takes no share
            return self._pass(func, input, other)
        return super().add(func, input, other, alpha)

    def linear(self, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        return PositiveContributions.apply(input, weight, bias, func(input.detach(), weight, bias))

    def fused_attention(self, func: Function, *args: Any, **kwargs: Any) -> Tensor:
        fused = Fused(*args, **kwargs)
        scores = ScaleGradient.apply(fused.scores(), 1 / max(live(fused.query) + live(fused.key), 1))
        return ScaleGradient.apply(self._pass(torch.softmax, scores, -1) @ fused.value, 0.5)

    def _pass(self, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return IdentityRule.apply(input, 0.0, partial(func, input, *args, **kwargs))

    softmax = layer_norm = rms_norm = normalize = _pass
