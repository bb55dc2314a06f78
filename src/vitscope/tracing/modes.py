"""The base of every mode that watches a forward pass. Parameters are constants, and compound calls run step by step."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

ADDITIONS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__, Tensor.add_, Tensor.__iadd__)
MULTIPLICATIONS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.multiply)
SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm, torch.mm, Tensor.mm)


def _without_dispatch(function: Any) -> Callable[..., Any]:
    """Copy a Python function of torch's so that a mode sees each call in its body, and not the function itself."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _scaled_sum(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return input + value * (tensor1 * tensor2)


def _cosine(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    first, second = (F.normalize(x, dim=dim, eps=eps) for x in torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _gated(input: Tensor, dim: int = -1) -> Tensor:
    signal, gate = input.chunk(2, dim)
    return signal * gate.sigmoid()


attention_in_steps = _without_dispatch(F.multi_head_attention_forward)
_IN_STEPS: dict[Any, Callable[..., Any]] = {
    F.multi_head_attention_forward: attention_in_steps,
    torch.addcmul: _scaled_sum,
    Tensor.addcmul: _scaled_sum,
    F.cosine_similarity: _cosine,
    F.glu: _gated,
}


class Watcher(TorchFunctionMode):
    """Under it a tensor requires a gradient exactly when it depends on the input. Subclasses override `watch`."""

    sequence_first = False  # inside nn.MultiheadAttention, tokens come before images

    def watch(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        args = tuple(map(_constant, args))
        kwargs = {name: _constant(value) for name, value in kwargs.items()} if kwargs else {}
        if (steps := _IN_STEPS.get(func)) is None:
            return self.watch(func, args, kwargs)
        self.sequence_first = func is F.multi_head_attention_forward
        with self:
            result = steps(*args, **kwargs)
        self.sequence_first = False
        return result


def _constant(value: Any) -> Any:
    if isinstance(value, nn.Parameter):
        return value.detach()
    if type(value) in (list, tuple) and any(isinstance(item, nn.Parameter) for item in value):
        return type(value)(map(_constant, value))
    return value


def live(value: object) -> bool:
    """Whether a value under a `Watcher` depends on the input."""
    return isinstance(value, Tensor) and value.requires_grad


def operands(args: Args, kwargs: Kwargs) -> list[Tensor]:
    """A call's tensors, with those of a list such as einsum takes."""
    values = (
        item for value in (*args, *kwargs.values()) for item in (value if type(value) in (list, tuple) else [value])
    )
    return [value for value in values if isinstance(value, Tensor)]
