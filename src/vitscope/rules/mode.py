"""The mode that gives each torch function its backward rule.

`OPERATIONS` maps every spelling of an operation to one method of `Rules`. A method is called only when an argument
depends on the input, and returns None to leave the function its ordinary gradient.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.models.model import Model
from vitscope.models.precision import is_worth_lowering, onednn_linear, prefers_onednn
from vitscope.rules.linear import ConvolutionGamma, GammaRule, LinearGamma, Matrices, PatchGamma
from vitscope.rules.recipe import LRP
from vitscope.rules.residual import ResidualGamma
from vitscope.rules.simple import ConstantWeights, IdentityRule, NormRule, ScaleGradient
from vitscope.tracing.attention import Fused
from vitscope.tracing.hooks import Hooks, stream_in, with_stream_in
from vitscope.tracing.modes import MATMULS, MULTIPLICATIONS, SOFTMAXES, Args, Kwargs, live, operands
from vitscope.tracing.trace import Trace

Function = Callable[..., Any]

# Each activation's gate at 0.
ACTIVATIONS: dict[Any, float] = {
    **dict.fromkeys((F.gelu, F.silu, F.hardswish), 0.5),
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu, F.relu6, F.leaky_relu, F.prelu), 0.0),
    **dict.fromkeys((torch.tanh, Tensor.tanh, F.elu, F.celu, F.selu, F.hardtanh), 1.0),
    **dict.fromkeys((torch.clamp, Tensor.clamp), 1.0),
    F.mish: 0.6,
}
# Modules that spell an activation as several operations, and so count as one unit.
WRITTEN_OUT = {
    "AccurateGELUActivation", "ClippedGELUActivation", "FastGELUActivation", "GELUActivation", "GELUTanh",
    "NewGELUActivation", "QuickGELU", "QuickGELUActivation", "ReLUSquaredActivation",
}  # fmt: skip
OPERATIONS: dict[Function, str] = {
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__), "add"),
    **dict.fromkeys(MULTIPLICATIONS, "multiply"),
    **dict.fromkeys((torch.div, Tensor.div, Tensor.__truediv__, torch.divide, torch.true_divide), "divide"),
    **dict.fromkeys((torch.rsqrt, Tensor.rsqrt), "inverse_root"),
    **dict.fromkeys((F.layer_norm, torch.layer_norm), "layer_norm"),
    **dict.fromkeys((F.rms_norm, torch.rms_norm), "rms_norm"),
    **dict.fromkeys(MATMULS, "matmul"),
    **dict.fromkeys(SOFTMAXES, "softmax"),
    **dict.fromkeys(ACTIVATIONS, "activation"),
    **dict.fromkeys((torch.pow, Tensor.pow, Tensor.__pow__), "power"),
    **dict.fromkeys((torch.square, Tensor.square), "square"),
    F.group_norm: "group_norm",
    torch.einsum: "einsum",
    torch.baddbmm: "masked_matmul",
    F.linear: "linear",
    F.conv2d: "convolution",
    F.conv3d: "video_convolution",
    F.normalize: "normalize",
    F.scaled_dot_product_attention: "fused_attention",
}
IN_PLACE: dict[Function, Function] = {
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), torch.add),
    **dict.fromkeys((Tensor.mul_, Tensor.__imul__), torch.mul),
    **dict.fromkeys((Tensor.div_, Tensor.__itruediv__), torch.div),
    **dict.fromkeys((Tensor.relu_, torch.relu_), torch.relu),
}
# Above this many attention weights, the fused kernel's flat memory matters more than its speed.
MAX_WEIGHTS = 2**25
# Up to this linear γ, |W| affects the heatmap so little that an outer product may approximate it.
MAX_RANK_ONE_GAMMA = 0.05


def _origin(tensor: Tensor) -> str | None:
    """The name of the operation that made it, before any change of shape."""
    node = tensor.grad_fn
    while node and node.name().startswith(("Expand", "Unsqueeze", "View", "Repeat", "Upsample")):
        node = node.next_functions[0][0]
    return node.name() if node else None


def _is_shifted_step(tensor: Tensor) -> bool:
    """Whether it is a constant plus a multiple of a tanh or an erf. That is a sigmoid, as in a written-out GELU."""
    node: Any = tensor.grad_fn
    is_shifted = False
    while node and node.name().startswith(("AddBackward", "MulBackward", "DivBackward")):
        is_shifted |= node.name().startswith("Add")
        parents = [parent for parent, _ in node.next_functions if parent]
        node = parents[0] if len(parents) == 1 else None
    return is_shifted and node is not None and (node.name() == "ErfBackward0" or "is_tanh" in node.metadata)


def _is_length(tensor: Tensor) -> bool:
    """Whether it comes from a norm or a square root, unlike other divisors such as that of a softmax."""
    node = tensor.grad_fn
    while node and not node.name().startswith(("LinalgVectorNorm", "Norm", "Sqrt")):
        parents = [parent for parent, _ in node.next_functions if parent]
        node = parents[0] if len(parents) == 1 and not node.name().startswith(("Sum", "Mean")) else None
    return node is not None


class Rules(Trace):
    """One forward pass under a recipe. `channel_gammas` gives chosen additions a residual γ for each channel."""

    may_tune_arithmetic = True  # with bfloat16 and approximations in the backward pass, and oneDNN in the forward one

    def __init__(self, model: Model, recipe: LRP, channel_gammas: Mapping[int, Tensor] | None = None) -> None:
        super().__init__(model.network)
        self.model = model
        self.recipe = recipe
        self.channel_gammas = channel_gammas or {}
        self.residual_count = 0
        self._matrices = Matrices(model.precision.product_dtype if self.may_tune_arithmetic else None)
        self._approximates = self.may_tune_arithmetic and model.precision.approximates_magnitudes
        self._uses_onednn = self.may_tune_arithmetic and prefers_onednn(model.device)
        self._unit_input: Tensor | None = None

    def attach(self, hooks: Hooks) -> None:
        super().attach(hooks)
        for module in self.model.module.modules():
            if type(module).__name__ in WRITTEN_OUT:
                hooks.before(module, self._enter_unit)
                hooks.after(module, self._leave_unit)

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        plain = IN_PLACE.get(func, func)
        name = OPERATIONS.get(plain)
        if name is None or not torch.is_grad_enabled() or not any(map(live, operands(args, kwargs))):
            return func(*args, **kwargs)
        in_place = plain is not func or kwargs.get("inplace")
        result = getattr(self, name)(plain, *args, **{key: value for key, value in kwargs.items() if key != "inplace"})
        if result is None:
            return func(*args, **kwargs)
        return args[0].copy_(result) if in_place else result

    def gamma(self, kind: str) -> float:
        return 0 if self.in_language else self.recipe.gamma(kind, self.block, len(self.model.blocks))

    @property
    def attention_rule(self) -> str:
        return self.recipe.language_attention if self.in_language else self.recipe.attention

    def add(self, func: Function, input: Any, other: Any, alpha: float = 1) -> Tensor | None:
        if not (self.at_junction and live(input) and live(other)):
            return None
        self.residual_count += 1
        return self.residual(input, other if alpha == 1 else alpha * other)

    def residual(self, a: Tensor, b: Tensor) -> Tensor:
        gamma = self.channel_gammas.get(self.residual_count - 1, self.gamma("residual"))
        return ResidualGamma.apply(a, b, gamma) if isinstance(gamma, Tensor) or gamma else a + b

    def linear(self, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if live(weight) or live(bias) or weight.ndim != 2:
            return self.matmul(torch.matmul, input, weight.t()) if bias is None and weight.ndim == 2 else None
        gamma = self.gamma(self.place)
        packed = self.place == "attention" and self.attention_rule == "cp" and len(weight) == 3 * weight.shape[1]
        in_onednn = self._uses_onednn and func is F.linear and is_worth_lowering(weight)
        if not (gamma or packed or in_onednn or self._matrices.lowers(weight)):
            return None
        in_blocks = self.place in ("attention", "mlp")
        rank_one = self._approximates and in_blocks and gamma <= MAX_RANK_ONE_GAMMA and is_worth_lowering(weight)
        rule = GammaRule(weight, bias, gamma, self._matrices, packed, rank_one)
        return LinearGamma.apply(input, rule, partial(onednn_linear if in_onednn else func, input, weight, bias))

    def convolution(
        self,
        func: Function,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        strides = (stride, stride) if isinstance(stride, int) else tuple(stride)
        on_patches = strides == weight.shape[2:] and padding in (0, (0, 0), "valid") and dilation in (1, (1, 1))
        cuts_patches = on_patches and groups == 1 and strides[0] > 1
        gamma = self.gamma("mlp" if self.place == "patch" and not cuts_patches else self.place)
        if cuts_patches:  # also for γ = 0, where a product is faster than conv's own backward
            compute = partial(func, input, weight, bias, stride, padding, dilation, groups)
            return PatchGamma.apply(input, GammaRule(weight.flatten(1), bias, gamma, self._matrices), strides, compute)
        if not gamma or isinstance(padding, str) or live(weight):
            return None
        return ConvolutionGamma.apply(input, weight, bias, gamma, (stride, padding, dilation, groups))

    def video_convolution(
        self, func: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor | None:
        """Qwen's patch embedding, which is given its patches already cut. Any other keeps its plain gradient."""
        if input.shape[1:] != weight.shape[1:]:
            return None
        rule = GammaRule(weight.flatten(1), bias, self.gamma(self.place), self._matrices)
        flat = LinearGamma.apply(input.flatten(1), rule, lambda: func(input, weight, bias, *args, **kwargs).flatten(1))
        return flat[..., None, None, None]

    def matmul(
        self, func: Function, input: Tensor, other: Tensor | None = None, mat2: Tensor | None = None
    ) -> Tensor | None:
        other = mat2 if other is None else other
        assert other is not None
        if live(input) and live(other):
            return None if self._plain_attention else ScaleGradient.apply(func(input, other), 0.5)
        if live(input) and other.ndim == 2:  # a linear map, spelled x @ W
            return self.linear(lambda *_: func(input, other), input, other.T)
        return None

    def einsum(self, func: Function, equation: str, *factors: Any) -> Tensor | None:
        count = sum(map(live, operands(factors, {})))
        return None if count < 2 or self._plain_attention else ScaleGradient.apply(func(equation, *factors), 1 / count)

    def masked_matmul(
        self, func: Function, input: Tensor, batch1: Tensor, batch2: Tensor, **scales: Any
    ) -> Tensor | None:
        if self._plain_attention or not (live(batch1) and live(batch2)):
            return None
        return func(input, ScaleGradient.apply(batch1, 0.5), ScaleGradient.apply(batch2, 0.5), **scales)

    def softmax(self, func: Function, *args: Any, **kwargs: Any) -> Tensor | None:
        if not self.attending:
            return None
        weights = func(*args, **kwargs)
        weights.grad_fn.metadata["has_rule"] = True
        return weights.detach() if self.attention_rule == "cp" else weights

    def fused_attention(self, func: Function, *args: Any, **kwargs: Any) -> Tensor | None:
        fused = Fused(*args, **kwargs)
        query, key, value = fused.query, fused.key, fused.value
        if self.attention_rule == "plain":
            return None
        if self.attention_rule == "cp":
            fused = replace(fused, query=query.detach(), key=key.detach())
            if not fused.enable_gqa and query[..., 0].numel() * key.shape[-2] <= MAX_WEIGHTS:
                return ConstantWeights.apply(value, fused)
        elif live(query) or live(key):
            # Each product shares evenly among the operands that depend on the input: a pooler's query does not.
            share = 0.5 if live(value) else 1.0
            each = share / (live(query) + live(key))
            query, key, value = (ScaleGradient.apply(*pair) for pair in ((query, each), (key, each), (value, share)))
            fused = replace(fused, query=query, key=key, value=value)
        return func(**vars(fused))

    def activation(self, func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Any = IdentityRule.apply(input, ACTIVATIONS[func], partial(func, input, *args, **kwargs))
        if func in (torch.tanh, Tensor.tanh) and output.grad_fn:
            output.grad_fn.metadata["is_tanh"] = True
        return cast(Tensor, output)

    def multiply(self, func: Function, input: Any, other: Any) -> Tensor | None:
        if not (live(input) and live(other)):
            return None
        for step, gated in ((input, other), (other, input)):
            if _is_shifted_step(step):
                return func(step.detach(), gated)
        # A sigmoid only gates. Under CP-LRP, so does the activated branch of a gated MLP.
        gates = ("SigmoidBackward0", "HardsigmoidBackward0", "IdentityRuleBackward")[: 2 + self._detaches_gates]
        origins = _origin(input), _origin(other)
        if gate := next((name for name in gates if name in origins), None):
            return func(input.detach(), other) if origins[0] == gate else func(other.detach(), input)
        if "RsqrtBackward0" in origins:  # a written-out norm, in a recipe without the norm rule
            return None
        return ScaleGradient.apply(func(input, other), 0.5)

    def divide(self, func: Function, input: Any, other: Any, **kwargs: Any) -> Tensor | None:
        is_norm = self.recipe.norm and live(input) and live(other) and (not self.in_target or _is_length(other))
        return func(input, other.detach(), **kwargs) if is_norm else None

    def inverse_root(self, func: Function, input: Tensor) -> Tensor | None:
        return func(input.detach()) if self.recipe.norm else None

    def power(self, func: Function, input: Any, exponent: Any) -> Tensor | None:
        """A negative power is part of a written-out norm. Any other is an activation, as in a squared ReLU."""
        if not self.recipe.norm or self.in_target or isinstance(exponent, Tensor):
            return None
        if exponent < 0:
            return func(input.detach(), exponent)
        return ScaleGradient.apply(IdentityRule.apply(input, 0.0, partial(func, input, exponent)), 1)  # and no gate

    def square(self, func: Function, input: Tensor) -> Tensor | None:
        return self.power(torch.pow, input, 2)

    def group_norm(
        self,
        func: Function,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor | None:
        if not self.recipe.norm:
            return None
        groups, by_channel = input.reshape(len(input), num_groups, -1), (-1, *[1] * (input.ndim - 2))
        normed = NormRule.apply(groups, groups.shape[-1:], None, None, eps, True).view(input.shape)
        scaled = normed if weight is None else normed * weight.view(by_channel)
        return scaled if bias is None else scaled + bias.view(by_channel)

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
        return NormRule.apply(input, normalized_shape, weight, bias, eps, True) if self.recipe.norm else None

    def rms_norm(
        self,
        func: Function,
        input: Tensor,
        normalized_shape: list[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor | None:
        return NormRule.apply(input, normalized_shape, weight, None, eps, False) if self.recipe.norm else None

    def normalize(
        self, func: Function, input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
    ) -> Tensor | None:
        return input / input.detach().norm(p, dim, keepdim=True).clamp_min(eps) if self.recipe.norm else None

    @property
    def _plain_attention(self) -> bool:
        return self.attending and self.attention_rule == "plain"

    @property
    def _detaches_gates(self) -> bool:
        return self.attention_rule == "cp"

    def _enter_unit(self, args: Args, kwargs: Kwargs) -> Any:
        self._unit_input = stream_in(args, kwargs)
        return with_stream_in(args, kwargs, self._unit_input.detach())

    def _leave_unit(self, output: Tensor) -> Tensor:
        x, self._unit_input = self._unit_input, None
        return IdentityRule.apply(x, 0.5, lambda: output) if live(x) else output
