"""Finding feature edits and transcoders in a network, and giving a transcoder a dense form that can be traced.

This package does not import their classes, so it recognises them by their attributes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.tracing.twins import replaced


def _is_transcoded(module: nn.Module) -> bool:
    return hasattr(module, "replaces") and hasattr(getattr(module, "layer", None), "decoders")


def has_sparse_layers(network: nn.Module) -> bool:
    return any(hasattr(module, "feature_edits") or _is_transcoded(module) for module in network.modules())


def with_dense_transcoder(network: nn.Module) -> nn.Module:
    codes: dict[int, Tensor] = {}
    return replaced(network, {part: DenseTranscoded(part, codes) for part in network.modules() if _is_transcoded(part)})


class DenseTranscoded(nn.Module):
    """`transcoders.cascade.Transcoded` as dense matrix products. `codes` passes activations on to later layers."""

    def __init__(self, sparse: Any, codes: dict[int, Tensor]) -> None:
        super().__init__()
        self.sparse, self.codes = sparse, codes

    def forward(self, x: Tensor) -> Tensor:
        sparse, layer = self.sparse, self.sparse.layer
        if sparse.state is None or layer.offsets is not None:
            raise RuntimeError("the model is a control, which is only meant for scoring a transcoder")
        start, stop, _ = sparse.tokens.indices(int(x.shape[1]))
        self.codes[layer.index] = _encode(layer, x[:, start:stop])
        if not sparse.replaces:
            return sparse.mlp(x)
        decoded = (self.codes[source] @ rows for source, rows in zip(layer.sources, layer.decoders, strict=True))
        before = [sparse.mlp(x[:, :start])] if start else []
        after = [sparse.mlp(x[:, stop:])] if stop < x.shape[1] else []
        return torch.cat([*before, sum(decoded, layer.decoder_bias), *after], dim=1)


def _encode(layer: Any, x: Tensor) -> Tensor:
    scores = F.linear(x, layer.encoder, layer.bias)
    if layer.thresholds is not None:
        return scores * (scores > layer.thresholds)
    sizes = scores.abs() if layer.activation == "abs-topk" else scores.relu()
    return scores * (sizes >= sizes.topk(layer.k).values[..., -1:]) * (sizes > 0)
