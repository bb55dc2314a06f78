"""One attention operation, whether it ran fused or was written out."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Fused:
    """The arguments of `scaled_dot_product_attention`, under its own names."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def scores(self) -> Tensor:
        """Return the scores that the softmax is applied to."""
        scale = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = (self.query * scale) @ self.key.transpose(-2, -1)
        mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril() if self.is_causal else self.attn_mask
        if mask is None:
            return scores
        return scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask


@dataclass(frozen=True)
class Attention:
    """output = weights @ values. Results have the shape (images, heads, queries, keys)."""

    source: Tensor | Fused
    values: Tensor
    output: Tensor
    images: int

    def by_head(self, tensor: Tensor) -> Tensor:
        """nn.MultiheadAttention folds images and heads into one axis."""
        return tensor.reshape(self.images, -1, *tensor.shape[-2:])

    @torch.no_grad()
    def weights(self) -> Tensor:
        weights = self.source if isinstance(self.source, Tensor) else self.source.scores().softmax(-1)
        return self.by_head(weights.detach()).float()

    def weight_gradient(self, output_gradient: Tensor) -> Tensor:
        """∂s/∂weights from ∂s/∂output. It needs no attention matrix, so it works around a fused kernel."""
        return self.by_head(output_gradient).float() @ self.by_head(self.values.detach()).float().transpose(-2, -1)
