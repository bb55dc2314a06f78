"""Converting a plain ViT of transformers, torchvision or open_clip to timm's VisionTransformer, by renaming weights.

The class token, the registers and the position embeddings are read from the tokens of a blank image. So they are
correct for the input size in use, however the library resamples them.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from vitscope.exporters.base import SourceModel, Unsupported, Weights
from vitscope.exporters.classifier import head_of, linear_weights, listed_backbone
from vitscope.exporters.timm_architectures import VIT, Architecture, mlp_ratio
from vitscope.tracing.families import part
from vitscope.tracing.hooks import Hooks, stream_in
from vitscope.tracing.parts import first_layer, patch_size


@dataclass(frozen=True)
class Layout:
    """The paths at which a model family keeps the layers of timm's VisionTransformer.

    Attributes:
        norm1: The norm before attention, within a block.
        norm2: The norm before the MLP, within a block.
        fc1: The MLP's first layer, within a block.
        fc2: The MLP's second layer, within a block.
        norm: The final norm, within the backbone.
        classifier: The head, within the network. None if the family's head reads other features than timm's does.
        pre_norm: A LayerNorm before the first block, within the backbone.
    """

    norm1: str
    norm2: str
    fc1: str = "mlp.fc1"
    fc2: str = "mlp.fc2"
    norm: str = "layernorm"
    classifier: str | None = None
    pre_norm: str | None = None


_DINOV2 = Layout("norm1", "norm2")
_SIGLIP = Layout("layer_norm1", "layer_norm2", norm="post_layernorm")
LAYOUTS = {
    "vit": Layout("layernorm_before", "layernorm_after", classifier="classifier"),
    "dinov2": _DINOV2,
    "dinov2-registers": _DINOV2,
    "siglip": _SIGLIP,
    "clip": replace(_SIGLIP, pre_norm="pre_layrnorm"),
    "torchvision-vit": Layout("ln_1", "ln_2", "mlp.0", "mlp.3", "encoder.ln", classifier="heads"),
    "open-clip": Layout("ln_1", "ln_2", "mlp.c_fc", "mlp.c_proj", "ln_post", pre_norm="ln_pre"),
}
_CLIP_VIT = "vit_base_patch16_clip_224"  # as VIT, with CLIP's first LayerNorm and its ε
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}


def to_timm(source: SourceModel) -> tuple[Architecture, Weights, SourceModel]:
    """Return timm's architecture, its weights without the head, and the source with the head that fits them."""
    family, backbone = listed_backbone(source)
    if family.name not in LAYOUTS:
        raise Unsupported(f"a {family.name} model cannot be converted to timm")
    layout, blocks = LAYOUTS[family.name], family.blocks_of(backbone)
    if source.network is not backbone and hasattr(source.network, "classifier") and not layout.classifier:
        raise Unsupported(f"timm has no head that pools as {type(source.network).__name__} does")
    try:
        args, weights = _embeddings(source, backbone, part(backbone, layout.pre_norm) or blocks[0])
        for index, block in enumerate(blocks):
            weights |= _prefixed(f"blocks.{index}", _block(block, block.get_submodule(family.attention), layout))
        for name, path in (("norm", layout.norm), ("norm_pre", layout.pre_norm)):
            weights |= _prefixed(name, backbone.get_submodule(path).state_dict()) if path else {}
        if (pooler := part(backbone, family.pooler)) is not None:
            weights |= _prefixed("attn_pool", _attention_pool(pooler))
        fc1: Any = blocks[0].get_submodule(layout.fc1)
        attention: Any = blocks[0].get_submodule(family.attention)
        args |= {
            "depth": len(blocks),
            "num_heads": fc1.in_features // attention.head_dim,
            "mlp_ratio": mlp_ratio(fc1),
            "act_layer": _activation(backbone, blocks[0]),
            "init_values": 1.0 if "blocks.0.ls1.gamma" in weights else None,
            "global_pool": "token" if pooler is None else "map",
        }
    except (AttributeError, KeyError) as error:
        raise Unsupported(f"this variant of {family.name} cannot be converted to timm") from error
    architecture = Architecture(_CLIP_VIT if layout.pre_norm else VIT, args)
    return architecture, weights, replace(source, head=_head(source, backbone, layout))


def _embeddings(source: SourceModel, backbone: nn.Module, first: nn.Module) -> tuple[dict[str, Any], Weights]:
    """Return timm's arguments and weights for the embeddings. `first` is the first layer that reads the tokens."""
    read: list[Tensor] = []
    blank = torch.zeros(1, *source.preprocess.shape)
    with Hooks() as hooks:
        hooks.before(first, lambda args, kwargs: read.append(stream_in(args, kwargs).clone()))
        source.predict(blank)
    embedding = first_layer(backbone)
    patch = patch_size(embedding, source.preprocess.channels)
    assert patch is not None
    patches = embedding(blank).flatten(2).mT
    prefix, tokens = read[0].split([read[0].shape[1] - patches.shape[1], patches.shape[1]], dim=1)
    weights = _prefixed("patch_embed.proj", embedding.state_dict()) | {"pos_embed": tokens - patches}
    special = {"cls_token": prefix[:, :1], "reg_token": prefix[:, 1:]}
    weights |= {name: value.clone() for name, value in special.items() if value.numel()}
    args = {
        "patch_size": patch,
        "embed_dim": tokens.shape[2],
        "class_token": "cls_token" in weights,
        "reg_tokens": special["reg_token"].shape[1],
        "no_embed_class": True,
    }
    return args, weights


def _block(block: Any, attention: Any, layout: Layout) -> Weights:
    paths = {"norm1": layout.norm1, "norm2": layout.norm2, "mlp.fc1": layout.fc1, "mlp.fc2": layout.fc2}
    weights = linear_weights(getattr(attention, "o_proj", None) or attention.out_proj, "attn.proj")
    for name, path in paths.items():
        weights |= _prefixed(name, block.get_submodule(path).state_dict())
    if hasattr(attention, "in_proj_weight"):
        weights |= {"attn.qkv.weight": attention.in_proj_weight, "attn.qkv.bias": attention.in_proj_bias}
    else:
        thirds = [linear_weights(getattr(attention, f"{name}_proj"), "attn.qkv") for name in "qkv"]
        weights |= {name: torch.cat([third[name] for third in thirds]) for name in thirds[0]}
    if hasattr(block, "layer_scale1"):
        weights |= {"ls1.gamma": block.layer_scale1.lambda1, "ls2.gamma": block.layer_scale2.lambda1}
    return weights


def _attention_pool(pooler: Any) -> Weights:
    """Convert SigLIP's attention pooling head."""
    attention, width = pooler.attention, pooler.attention.embed_dim
    weights = {"latent": pooler.probe}
    for name, packed in (("weight", attention.in_proj_weight), ("bias", attention.in_proj_bias)):
        weights |= {f"q.{name}": packed[:width].clone(), f"kv.{name}": packed[width:].clone()}
    for name, layer in (("proj", attention.out_proj), ("norm", pooler.layernorm), ("mlp", pooler.mlp)):
        weights |= _prefixed(name, layer.state_dict())
    return weights


def _activation(backbone: Any, block: nn.Module) -> str:
    if hasattr(backbone, "config"):
        return _ACTIVATIONS[backbone.config.hidden_act]
    return "quick_gelu" if any(type(layer).__name__ == "QuickGELU" for layer in block.modules()) else "gelu"


def _head(source: SourceModel, backbone: Any, layout: Layout) -> nn.Linear | None:
    """Return the head. CLIP's projection is linear too, so it is merged into a probe's head."""
    projection = getattr(backbone, "proj", None)  # as (width, features)
    if hasattr(source.network, "visual_projection"):
        projection = source.network.visual_projection.weight.T
    if not source.labels:
        if projection is not None:
            raise Unsupported("it ends in a projection, which a timm model with no classes does not have")
        return None
    head = head_of(source, layout.classifier or "classifier")
    if projection is None:
        return head
    merged = nn.Linear(len(projection), head.out_features, device="meta")
    merged.weight, merged.bias = nn.Parameter(head.weight @ projection.T, requires_grad=False), head.bias
    return merged


def _prefixed(path: str, weights: Weights) -> Weights:
    return {f"{path}.{name}": weight for name, weight in weights.items()}
