"""The architecture name and the arguments from which timm can rebuild a network."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

VIT = "vit_base_patch16_224"  # it only sets sizes, so with other arguments it builds any VisionTransformer
_SET_BY_THE_EXPORT = "num_classes", "img_size"


class Architecture(NamedTuple):
    name: str
    args: dict[str, Any]


def architectures_of(network: Any) -> Iterator[Architecture]:
    """Yield the architecture that the network was created as, and then one that is inferred from its layers."""
    if name := getattr(network, "pretrained_cfg", {}).get("architecture"):
        given = getattr(network, "_model_args", {})  # timm 1.0.30 does not record them
        args = {key: value for key, value in given.items() if key not in _SET_BY_THE_EXPORT and _is_json(value)}
        pooling = getattr(network, "global_pool", None)
        yield Architecture(name, args | ({"global_pool": pooling} if isinstance(pooling, str) else {}))
    if type(network).__name__ in _READERS:
        name, read = _READERS[type(network).__name__]
        with suppress(AttributeError):  # a layer of another kind
            yield Architecture(name, read(network))


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def mlp_ratio(layer: nn.Linear) -> float:
    """Return the ratio for an MLP with this first layer, allowing for timm rounding width × ratio down."""
    ratio = layer.out_features / layer.in_features
    return ratio if int(layer.in_features * ratio) == layer.out_features else ratio + 1e-9


def _sizes(network: Any) -> dict[str, Any]:
    block = network.blocks[0]
    return {
        "patch_size": network.patch_embed.patch_size,
        "embed_dim": network.embed_dim,
        "depth": len(network.blocks),
        "num_heads": block.attn.num_heads,
        "mlp_ratio": mlp_ratio(block.mlp.fc1),
        "qkv_bias": block.attn.qkv.bias is not None,
    }


def _vit(network: Any) -> dict[str, Any]:
    block = network.blocks[0]
    return _sizes(network) | {
        "global_pool": network.global_pool,
        "class_token": network.has_class_token,
        "reg_tokens": network.num_reg_tokens,
        "no_embed_class": network.no_embed_class,
        "init_values": 1.0 if _has_weights(block.ls1) else None,
        "qk_norm": _has_weights(block.attn.q_norm),
        "pre_norm": _has_weights(network.norm_pre),
        "fc_norm": _has_weights(network.fc_norm),
        "norm_layer": "rmsnorm" if "rms" in type(block.norm1).__name__.lower() else "layernorm",
    }


def _swin(network: Any) -> dict[str, Any]:
    firsts = [stage.blocks[0] for stage in network.layers]
    return {
        "patch_size": network.patch_embed.patch_size[0],
        "embed_dim": network.embed_dim,
        "depths": [len(stage.blocks) for stage in network.layers],
        "num_heads": [block.attn.num_heads for block in firsts],
        "window_size": firsts[0].window_size[0],
        "mlp_ratio": mlp_ratio(firsts[0].mlp.fc1),
    }


def _has_weights(layer: nn.Module) -> bool:
    return bool(list(layer.parameters()))


_READERS: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "VisionTransformer": (VIT, _vit),
    "VisionTransformerDistilled": ("deit_base_distilled_patch16_224", _sizes),
    "SwinTransformer": ("swin_tiny_patch4_window7_224", _swin),
    "SwinTransformerV2": ("swinv2_tiny_window8_256", _swin),
}
