"""The γ rule for linear maps with signed inputs.

Each contribution (the bias too) with the sign of the output z counts 1 + γ times. Since such a contribution is
(c + sign(z)·|c|)/2, the rule needs only one more product with |W| in each direction:

    κ = γ/(2 + γ)      t = g·|z| / (|z| + κ·(|W||x| + |b|))      g_x = Wᵀt + κ·sign(x)·|W|ᵀ(sign(z)·t)

The share z / (|z| + κ·(|W||x| + |b|)) is the same for every target, so the first backward pass keeps it for the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from vitscope.models.precision import is_worth_lowering
from vitscope.rules.batched import for_each_target
from vitscope.rules.magnitudes import Exact, Magnitudes, RankOne, rank_one_fit


class Matrices:
    """W and |W| for one layer after another, in buffers that last for a pass. Large matrices are given in `dtype`.

    Caching them for every layer would double the model's memory, and go stale in training. A new tensor for each
    layer costs more in page faults than in arithmetic.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype
        self._buffers: dict[tuple[str, torch.dtype, torch.device], Tensor] = {}

    def lowers(self, weight: Tensor) -> bool:
        return self.dtype is not None and is_worth_lowering(weight)

    def plain(self, weight: Tensor, otherwise: torch.dtype) -> Tensor:
        """`otherwise` is the precision in which the layer ran. Under autocast it is not the weight's."""
        dtype = self.dtype if self.dtype and self.lowers(weight) and otherwise == weight.dtype else otherwise
        return weight if dtype == weight.dtype else self._buffer("plain", weight, dtype).copy_(weight)

    def magnitudes(self, weight: Tensor) -> Tensor:
        return torch.abs(weight, out=self._buffer("magnitudes", weight, weight.dtype))

    def wide_magnitudes(self, weight: Tensor) -> Tensor:
        """In float32 at least, for long sums."""
        return self._buffer("magnitudes", weight, torch.promote_types(weight.dtype, torch.float32)).copy_(weight).abs_()

    def _buffer(self, name: str, like: Tensor, dtype: torch.dtype) -> Tensor:
        key = name, dtype, like.device
        if key not in self._buffers or self._buffers[key].numel() < like.numel():
            self._buffers[key] = like.new_empty(like.numel(), dtype=dtype)
        return self._buffers[key][: like.numel()].view(like.shape)


class GammaRule:
    """The backward step of one z = x·Wᵀ + b.

    With `values_only`, W may be packed as (Q, K, V). If Q and K get no gradient, that saves two thirds of the work.
    With `rank_one`, |W| may be approximated by an outer product; see `rules.magnitudes`.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        gamma: float,
        matrices: Matrices,
        values_only: bool = False,
        rank_one: bool = False,
    ) -> None:
        self.weight, self.bias, self.matrices = weight, bias, matrices
        self.values_only, self.rank_one = values_only, rank_one
        self.kappa = gamma / (2 + gamma)
        self._shared_from = len(weight)  # from this column on, the copy of z has become the share
        self._outer: dict[int, RankOne | None] = {}  # by the first row

    def copy_of(self, z: Tensor) -> Tensor:
        """What the step needs of z, as (rows, outputs). The model may change z itself in place."""
        return _rows(z.clone(memory_format=torch.contiguous_format)) if self.kappa else z.new_empty(0)

    def __call__(self, x: Tensor, z: Tensor, g: Tensor) -> Tensor:
        """g_x as (targets, rows, inputs), from x as (rows, inputs), `copy_of(z)`, and g as (targets, ..., outputs)."""
        targets, g, start = len(g), _rows(g), 2 * len(self.weight) // 3
        start = start if self.values_only and not g[:, :start].count_nonzero() else 0
        g, weight = g[:, start:], self.matrices.plain(self.weight[start:], g.dtype)
        if not self.kappa:
            return (g.to(weight.dtype) @ weight).to(g.dtype).unflatten(0, (targets, -1))
        magnitudes = self._magnitudes(weight, start)
        share = self._share(x, z, magnitudes, start)
        signed = g.unflatten(0, (targets, -1)) * share
        agreeing = magnitudes.backward(_rows(signed)).unflatten(0, (targets, -1))
        t = _rows(signed.mul_(share.sign())).to(weight.dtype)
        return (t @ weight).to(g.dtype).view_as(agreeing).addcmul_(agreeing, x.sign(), value=self.kappa)

    def _magnitudes(self, weight: Tensor, start: int) -> Magnitudes:
        """|W| for `weight`, which holds W's rows from `start` on."""
        if self.rank_one and start not in self._outer:
            self._outer[start] = rank_one_fit(weight, self.matrices.wide_magnitudes)
        return self._outer.get(start) or Exact(self.matrices.magnitudes(weight))

    def _share(self, x: Tensor, z: Tensor, magnitudes: Magnitudes, start: int) -> Tensor:
        """The share for the outputs from `start` on, to which the `magnitudes` belong."""
        if start < self._shared_from:
            new, self._shared_from = slice(start, self._shared_from), start
            part = z.data[:, new]  # through `data`, or autograd would refuse the next pass
            total = part.abs().add_(magnitudes.forward(x.abs(), part.shape[1]), alpha=self.kappa)
            if self.bias is not None:
                total.add_(self.bias[new].abs(), alpha=self.kappa)
            part.div_(total).nan_to_num_(0.0)
        return z[:, start:]


class LinearGamma(torch.autograd.Function):
    """The `rule` around `compute`, which returns x·Wᵀ + b."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: GammaRule, compute: Callable[[], Tensor]) -> Tensor:
        z = _own(compute())
        ctx.rule, ctx.shape = rule, x.shape
        ctx.save_for_backward(x if rule.kappa else x.new_empty(0, x.shape[-1]), rule.copy_of(z))
        return z

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        x, z = ctx.saved_tensors
        return for_each_target(partial(ctx.rule, _rows(x), z), g).reshape(ctx.shape), None, None


class PatchGamma(torch.autograd.Function):
    """The γ rule around a convolution whose stride equals its `kernel`, which is a linear map on patches."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rule: GammaRule, kernel: tuple[int, int], compute: Callable[[], Tensor]) -> Tensor:
        z = _own(compute())
        ctx.rule, ctx.kernel = rule, kernel
        ctx.save_for_backward(x, rule.copy_of(z.movedim(1, -1)))
        return z

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None, None]:
        (x, z), (height, width) = ctx.saved_tensors, ctx.kernel
        patches = x.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        images, rows, columns, channels = patches.shape[:4]
        flat = patches.reshape(images * rows * columns, -1)
        gradient = for_each_target(partial(ctx.rule, flat, z), g.movedim(1, -1)).view(patches.shape)
        gradient = gradient.permute(0, 3, 1, 4, 2, 5).reshape(images, channels, rows * height, columns * width)
        return F.pad(gradient, (0, x.shape[3] - columns * width, 0, x.shape[2] - rows * height)), None, None, None


class ConvolutionGamma(torch.autograd.Function):
    """The γ rule around any other 2-D convolution. `options` are its stride, padding, dilation and groups."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gamma: float, options: Any) -> Tensor:
        z = F.conv2d(x, weight, bias, *options)
        ctx.kappa, ctx.options = gamma / (2 + gamma), options
        magnitude = F.conv2d(x.abs(), weight.abs(), None if bias is None else bias.abs(), *options)
        share = (z / (z.abs() + ctx.kappa * magnitude)).nan_to_num_(0.0)  # with the sign of z
        ctx.save_for_backward(x.sign(), weight, share)
        return z

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        signs, weight, share = ctx.saved_tensors
        plain, agreeing = (
            conv2d_input(signs.shape, kernel.to(g.dtype), g * factor, *ctx.options)
            for kernel, factor in ((weight, share.abs()), (weight.abs(), share))
        )
        return plain + ctx.kappa * signs * agreeing, *[None] * 4


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _own(result: Tensor) -> Tensor:
    """Autograd forbids in-place changes to a view made inside a custom function, and F.linear can return one."""
    return result.detach()
