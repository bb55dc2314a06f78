"""A checkpoint's own preprocessing and labels, from wherever its library keeps them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from vitscope.data.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess, Size, as_size
from vitscope.data.synsets import imagenet_classes, readable
from vitscope.models.hub import Repository, read_first, repositories_of
from vitscope.models.processors import OWN, checked, from_processor
from vitscope.tracing.calling import library

_HALF = (0.5, 0.5, 0.5)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_USUAL_COLOURS = {
    "vit": (_HALF, _HALF),
    "beit": (_HALF, _HALF),
    "siglip": (_HALF, _HALF),
    "siglip2": (_HALF, _HALF),
    "clip": _CLIP,
}
_ASSUMED = "assumed: the checkpoint does not say, so check it against your training"


def find_preprocess(module: nn.Module, backbone: nn.Module) -> Preprocess:
    """Return the preprocessing stated by the outermost module that contains `backbone` or lies inside it.

    If no module states any, return what is usual for the architecture. `backbone` may be `module` itself.
    """
    owners = [owner for owner in module.modules() if owner is not backbone and backbone in owner.modules()]
    parts: list[Any] = [*owners, *backbone.modules()]
    for part in parts:
        if library(part) == "transformers" and hasattr(part, "config"):
            return _from_transformers(part, parts)
        if config := getattr(part, "preprocess_cfg", None):
            return _from_open_clip(config)
        if hasattr(part, "released_weights"):
            return _from_torchvision(part)
        if hasattr(part, "pretrained_cfg") or (library(part) == "timm" and _built_size(part)):
            return _from_timm(part, getattr(part, "pretrained_cfg", None), _ASSUMED)
    size = _first(map(_built_size, parts)) or (224, 224)
    if any(library(part) == "open_clip" for part in parts):
        return Preprocess(size, size, "cover", "bicubic", *_CLIP, round_crop=True, origin=_ASSUMED)
    if any(hasattr(getattr(part, "patch_embed", None), "img_size") for part in parts):
        return _timm_geometry({"crop_pct": 0.875, "crop_mode": "center", "interpolation": "bicubic"}, size, _ASSUMED)
    resize = (size[0] * 256 // 224, size[1] * 256 // 224)
    return Preprocess(size, resize, "cover", round_crop=True, origin=_ASSUMED)


def _first(values: Iterable[Any]) -> Any:
    return next(filter(None, values), None)


def _built_size(part: Any) -> Size | None:
    """The height and width that a network says it was built for. For a volume, those of one slice."""
    noted = getattr(getattr(part, "patch_embed", None), "img_size", None)
    for value in (noted, getattr(part, "image_size", None), getattr(part, "img_size", None)):
        if isinstance(value, int | tuple | list) and value:
            return as_size(np.ravel(value)[-2:])
    return None


def _from_transformers(model: Any, parts: list[Any]) -> Preprocess:
    processor = _find_processor(_first(map(repositories_of, parts)) or [])
    if model.config.model_type == "timm_wrapper":
        data_config = getattr(processor, "data_config", None) or getattr(model.config, "pretrained_cfg", None)
        preprocess = _from_timm(model.timm_model, data_config, OWN)
        return checked(replace(preprocess, origin=OWN), processor) if processor else preprocess
    assumed = _from_config(model.config)
    if processor:
        return checked(from_processor(processor, assumed), processor)
    # DINOv2's config gives the size of its position embeddings, 518, whatever size the model was tuned at.
    is_open = model.config.model_type.startswith("dinov2") and max(assumed.size) > 224
    return replace(assumed, unknown="size") if is_open else assumed


def _find_processor(repositories: list[Repository]) -> Any:
    import transformers

    for kind in (transformers.AutoImageProcessor, transformers.AutoVideoProcessor):
        with suppress(OSError, ValueError):
            return read_first(repositories, kind.from_pretrained)
    return None


def _from_config(config: Any) -> Preprocess:
    """The preprocessing that is assumed for a model with no processor. Its config may lack a size or a patch size."""
    inner = (getattr(config, name, None) for name in ("vision_config", "backbone_config"))
    configs = [*filter(None, inner), config]

    def setting(*names: str) -> Any:
        return _first(getattr(each, name, None) for each in configs for name in names)

    kind = configs[0].model_type.removesuffix("_vision_model")
    patch = int(np.ravel(setting("patch_size") or 16)[-1])
    flexible = kind == "siglip2"
    side = round(setting("num_patches") ** 0.5) * patch if flexible else setting("image_size", "crop_size") or 224
    size = as_size(np.ravel(side)[-2:])
    channels = setting("num_channels") or 3
    mean, std = _USUAL_COLOURS.get(kind, (IMAGENET_MEAN, IMAGENET_STD)) if channels == 3 else [(0.5,) * channels] * 2
    return Preprocess(size, size, "patches" if flexible else "squash", "bilinear", mean, std, patch, origin=_ASSUMED)


def _from_open_clip(config: Mapping[str, Any]) -> Preprocess:
    size = as_size(config["size"])
    fit: Any = {"squash": "squash", "longest": "pad"}.get(config.get("resize_mode", ""), "cover")
    resample = "bilinear" if config["interpolation"] == "bilinear" else "bicubic"  # "random" is for training
    colours = tuple(config["mean"]), tuple(config["std"])
    grey = config.get("fill_color") if fit == "pad" else None
    fill = tuple(np.broadcast_to(grey, 3).tolist()) if grey else None
    return Preprocess(size, size, fit, resample, *colours, round_crop=True, origin="open_clip's config", fill=fill)


def _from_torchvision(model: Any) -> Preprocess:
    steps, origin = model.released_weights.transforms(), "torchvision's weights"
    if not hasattr(steps, "crop_size"):  # a detector or a segmenter
        return Preprocess((224, 224), (224, 224), origin=_ASSUMED)
    fit: Any = "cover" if len(steps.resize_size) == 1 else "squash"
    size, resize, colours = as_size(steps.crop_size), as_size(steps.resize_size), (tuple(steps.mean), tuple(steps.std))
    preprocess = Preprocess(size, resize, fit, steps.interpolation.value, *colours, round_crop=True, origin=origin)
    built = _built_size(model)
    return preprocess if built in (None, size) else replace(preprocess.overridden(built), origin=origin)


def _from_timm(model: Any, config: Mapping[str, Any] | None, origin: str) -> Preprocess:
    """`origin` describes where `config` came from, unless it is the model's own `pretrained_cfg`."""
    from timm.data import resolve_data_config

    if config and config is getattr(model, "pretrained_cfg", None):
        origin = "timm's config for this architecture"
    resolved = resolve_data_config(pretrained_cfg=dict(config or {"input_size": (3, 224, 224)}))
    return _timm_geometry(resolved, _built_size(model) or as_size(resolved["input_size"][1:]), origin)


def _timm_geometry(config: Mapping[str, Any], size: Size, origin: str) -> Preprocess:
    resize = (int(size[0] / config["crop_pct"]), int(size[1] / config["crop_pct"]))
    fit: Any = {"squash": "squash", "border": "pad"}.get(config["crop_mode"], "cover")
    mean, std = tuple(config.get("mean", IMAGENET_MEAN)), tuple(config.get("std", IMAGENET_STD))
    fill = tuple(round(255 * value) for value in mean) if fit == "pad" else None
    return Preprocess(size, resize, fit, config["interpolation"], mean, std, round_crop=True, origin=origin, fill=fill)


def find_labels(module: nn.Module, count: int) -> list[str]:
    """Return the checkpoint's names for `count` outputs. Otherwise, use ImageNet's for 1,000 outputs, or numbers."""
    for owner in module.modules():
        timm_config = getattr(owner, "pretrained_cfg", None) or {}
        if names := _in_order(getattr(getattr(owner, "config", None), "id2label", None), count):
            if not names[0].startswith("LABEL_"):
                return names
        elif names := _in_order(timm_config.get("label_names"), count):
            return [readable(name) for name in names]
        elif names := _in_order(getattr(getattr(owner, "released_weights", None), "meta", {}).get("categories"), count):
            return list(imagenet_classes().values()) if count == 1000 else names
    if count == 1000:
        return list(imagenet_classes().values())
    return ["output"] if count == 1 else [f"class {index}" for index in range(count)]


def _in_order(names: Any, count: int) -> list[str] | None:
    """Read names from a list, or from a mapping in either direction. Return None unless there are `count`."""
    if not names or len(names) != count:
        return None
    if not isinstance(names, Mapping):
        return [str(name) for name in names]
    indices = [str(index) for index in range(count)]
    for pairs in (names.items(), zip(names.values(), names, strict=True)):
        by_index = {str(index): str(name) for index, name in pairs}
        if by_index.keys() == set(indices):
            return [by_index[index] for index in indices]
    return None


def problem_type(module: nn.Module) -> str | None:
    """Return the checkpoint's `problem_type`, transformers' term for how the head was trained."""
    config = getattr(module, "config", None)
    return getattr(config, "problem_type", None) or (getattr(module, "pretrained_cfg", None) or {}).get("problem_type")
