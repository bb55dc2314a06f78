"""Mixed precision: large matrix products run in bfloat16, and everything else stays in float32.

It is used only for passes whose outputs are never shown as the model's prediction: backward passes under the rules,
passes with parts of the image hidden, and training. bfloat16 has the range of float32, so nothing needs scaling.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitscope.tracing.modes import Args, Kwargs, attention_in_steps

LEAST_SIDE = 192  # for a matrix with a shorter side, converting costs as much as the product saves
LEAST_ON_A_GPU = 2**31  # multiplications. A smaller product takes less time than launching its conversions.
_lowered_to: ContextVar[torch.dtype | None] = ContextVar("lowered_to", default=None)


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. An emulated product is slower than one in float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def prefers_onednn(device: torch.device) -> bool:
    """Whether oneDNN multiplies float32 matrices faster than MKL, which leaves AVX-512 unused on AMD's processors."""
    found = torch.cpu.get_capabilities()
    is_amd_with_avx512 = "AMD" in found.get("cpu_name", "") and bool(found.get("avx512_f"))
    return device.type == "cpu" and is_amd_with_avx512 and torch.backends.mkldnn.is_available()


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with a float32 weight. Only the order of its additions differs."""
    if input.dtype != weight.dtype or torch.is_autocast_enabled("cpu"):
        return F.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    product = F.linear(rows.to_mkldnn(), weight).to_dense().view(*input.shape[:-1], len(weight))
    return product if bias is None else product.add_(bias)  # oneDNN would misread a bias that is not contiguous


@dataclass(frozen=True)
class Precision:
    """The arithmetic that a model runs in. `is_mixed` allows approximations, and is off if the user gave a dtype."""

    device: torch.device
    dtype: torch.dtype
    is_mixed: bool

    @property
    def product_dtype(self) -> torch.dtype | None:
        """The dtype to which large matrix products are lowered. None leaves them as they are."""
        lowers = self.is_mixed and self.dtype == torch.float32 and has_native_bfloat16(self.device)
        return torch.bfloat16 if lowers else None

    @property
    def approximates_magnitudes(self) -> bool:
        """Whether the γ rule may use `rules.magnitudes.RankOne`. On a GPU, testing its fit would stall the queue."""
        return self.is_mixed and self.dtype == torch.float32 and self.device.type == "cpu"

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        return f"{name} mixed with bfloat16" if self.product_dtype else name


def is_worth_lowering(matrix: Tensor) -> bool:
    return matrix.dtype == torch.float32 and matrix.ndim == 2 and min(matrix.shape) >= LEAST_SIDE


def _outlasts_conversions(multiplications: int, device: torch.device) -> bool:
    return device.type == "cpu" or multiplications >= LEAST_ON_A_GPU


@contextmanager
def lowered(dtype: torch.dtype | None) -> Iterator[None]:
    """In this context, large linear layers and fused attention run in `dtype`. None changes nothing."""
    token = _lowered_to.set(dtype or _lowered_to.get())
    try:
        with _Lowered(dtype) if dtype else nullcontext():
            yield
    finally:
        _lowered_to.reset(token)


def lowered_to() -> torch.dtype | None:
    """The dtype of the enclosing `lowered`, for a custom backward pass to follow."""
    return _lowered_to.get()


class _Lowered(TorchFunctionMode):
    """Unlike autocast, this converts results back to float32, so a model never meets a dtype it was not written for."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return attention_in_steps(*args, **kwargs)
        if func is F.linear:
            return self._linear(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._attention(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_large = is_worth_lowering(weight) and _outlasts_conversions(input.numel() * len(weight), input.device)
        if input.dtype != torch.float32 or input.is_mkldnn or not is_large:
            return F.linear(input, weight, bias)
        low_bias = None if bias is None else bias.to(self.dtype)
        return F.linear(input.to(self.dtype), weight.to(self.dtype), low_bias).float()

    def _attention(
        self,
        func: Callable[..., Tensor],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Masked attention stays in float32: masks often hold its lowest number, which overflows in bfloat16."""
        is_wide = query.ndim == 4 and query.shape[1] * query.shape[3] >= LEAST_SIDE
        is_large = is_wide and _outlasts_conversions(2 * query.numel() * key.shape[2], query.device)
        if attn_mask is not None or query.dtype != torch.float32 or not is_large:
            return func(query, key, value, attn_mask, *args, **kwargs)
        return func(query.to(self.dtype), key.to(self.dtype), value.to(self.dtype), None, *args, **kwargs).float()
