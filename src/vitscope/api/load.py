"""`load`: any supported ViT, as a `Model`."""

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitscope.api.model_folders import CHANGES, change_in
from vitscope.compact import stored as compacts
from vitscope.compact.model import PREPROCESS, CompactModel
from vitscope.compact.network import ZachViT
from vitscope.data.preprocess import Preprocess, as_size
from vitscope.errors import InputError
from vitscope.models import probe
from vitscope.models.calling import library
from vitscope.models.families import find_backbone
from vitscope.models.language.families import writes_text
from vitscope.models.language.model import VisionLanguageModel
from vitscope.models.metadata import find_labels, find_preprocess, read_labels
from vitscope.models.model import Model
from vitscope.models.placement import pick_device, pick_dtype, placed_copy, refuse_opaque, unwrap
from vitscope.models.sources import build
from vitscope.models.targets import zero_shot
from vitscope.models.text import TEMPLATE, TextEncoder
from vitscope.progress import say

ModelLike = str | os.PathLike[str] | nn.Module | Model | compacts.Compact


def load(
    model: ModelLike,
    *,
    weights: str | os.PathLike[str] | None = None,
    labels: Any = None,
    image_size: int | str | Sequence[int] | None = None,
    mean: float | str | Sequence[float] | None = None,
    std: float | str | Sequence[float] | None = None,
    resize: str | None = None,
    resample: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    template: str = TEMPLATE,
    tokenizer: Callable[..., Any] | None = None,
    processor: Any = None,
) -> Model:
    """Load a Vision Transformer with its own preprocessing and labels.

    model:      a hub id, "timm/NAME", "torchvision/NAME", "open_clip/NAME/TAG", a live module, which is never changed,
                or a folder from `save_pretrained`, `probe`, `edit`, `transcoder replace` or `compact train`.
    weights:    your own state dict or checkpoint for that architecture.
    labels:     the class names, as a list, "cat,dog" or a file. For CLIP and SigLIP they make a zero-shot classifier,
                with each label set in `template`.
    image_size, mean, std: replace the checkpoint's own. A size is one number or (height, width).
    resize:     "squash" shows the model the whole photo, "crop" its centre; `resample` names the filter.
    device:     by default CUDA or MPS when present, and a live module stays where it is.
    dtype:      "float32", "bfloat16" or "float16".
    tokenizer:  for a live CLIP-like module whose tokenizer cannot be found.
    processor:  the same for a vision-language model.
    """
    size = None if image_size is None else as_size(image_size)
    names = None if labels is None else read_labels(labels)
    if isinstance(model, Model):
        if any(option is not None for option in (weights, size, mean, std, resize, resample, device, dtype, tokenizer)):
            raise InputError("This model is loaded already. Only its labels can change; load it again for the rest.")
        return model if names is None else _labelled(copy.copy(model), names, template)

    if compact := _compact(model):
        if weights is not None or pick_dtype(dtype or "float32") != torch.float32:
            raise InputError("A compact model has its own weights, and needs float32. Leave out --weights and --dtype.")
        network, own, name = compact
        device = device if isinstance(model, nn.Module | compacts.Compact) else pick_device(device)
        preprocess = PREPROCESS.overridden(size, mean, std, resize, resample)
        loaded: Model = CompactModel(placed_copy(network, device, dtype), preprocess, name, own)  # type: ignore[arg-type]
        return loaded if names is None else _labelled(loaded, names, template)

    stored: dict[str, Any] = {}
    recipe: dict[str, Any] = {}
    if isinstance(model, nn.Module):
        if weights is not None:
            raise InputError("weights= would change your live module. Load them into it, or name its architecture.")
        module = placed_copy(_checked(unwrap(model)), device, dtype)
        name = getattr(module, "name_or_path", "") or type(module).__name__
    elif isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)
        recipe = {"name": _absolute(name), "weights": weights and _absolute(weights), "image_size": size}
        if (Path(name) / probe.CONFIG).is_file():
            stored, head = probe.read_probe(Path(name))
            recipe = stored["model"] | {key: value for key, value in recipe.items() if value and key != "name"}
        if change_in(source := recipe["name"] if stored else name):
            options = {"weights": weights, "image_size": size, "device": device, "dtype": dtype, "tokenizer": tokenizer}
            loaded = _changed(source, {option: value for option, value in options.items() if value is not None})
            if stored:
                loaded = _probed(loaded, name, stored, head)
            loaded.preprocess = loaded.preprocess.overridden(size, mean, std, resize, resample)
            return loaded if names is None else _labelled(loaded, names, template)
        module = _built(source, recipe, pick_device(device), pick_dtype(dtype or "float32"))
    else:
        raise InputError(
            f"A {type(model).__name__} is not a model. Give a hub id, a folder, timm/NAME or an nn.Module."
        )

    if writes_text(getattr(module, "config", None)):
        if any(option is not None for option in (names, size, mean, std, resize, resample)):
            raise InputError(f"{name} has no labels, and its own processor prepares images. Leave out those options.")
        return VisionLanguageModel(module, processor, name)

    backbone = find_backbone(module)[1]
    preprocess = Preprocess.from_json(stored["preprocess"]) if stored else find_preprocess(module, backbone)
    text = TextEncoder(module, tokenizer) if TextEncoder.fits(module) and not stored else None
    loaded = Model(module, preprocess.overridden(size, mean, std, resize, resample), name, text)
    loaded.recipe = recipe
    if recipe:
        loaded.arguments = {"model": _absolute(name), "weights": weights and _absolute(weights), "image_size": size}
    if stored:
        loaded = probe.without_head(loaded).with_head(head, stored["labels"])
    elif not loaded.headless:
        _describe_head(loaded)
    return loaded if names is None else _labelled(loaded, names, template)


def _checked(module: nn.Module) -> nn.Module:
    """Refuse a live module that we cannot explain, before it is copied."""
    refuse_opaque(module)
    if not writes_text(getattr(module, "config", None)):
        find_backbone(module)
    return module


def _built(source: str, recipe: dict[str, Any], device: torch.device, dtype: torch.dtype) -> nn.Module:
    weights = Path(recipe["weights"]) if recipe["weights"] else None
    module = build(source, weights, recipe["image_size"] and as_size(recipe["image_size"]), dtype)
    refuse_opaque(module)
    # transformers has set the precision itself, and keeps rotary frequencies in float32.
    return (module.to(device) if library(module) == "transformers" else module.to(device, dtype)).eval()


def _describe_head(model: Model) -> None:
    model.labels = find_labels(model.module, model.width)
    problem = getattr(getattr(model.module, "config", None), "problem_type", None)
    if problem == "multi_label_classification":
        model.link = "sigmoid"
    elif model.width == 1 or problem == "regression":
        model.link = "none"


def _compact(model: Any) -> tuple[ZachViT, list[str] | None, str] | None:
    """The network, its labels and a name, if it is a compact model in any form."""
    if isinstance(model, ZachViT):
        return model, None, "ZachViT"
    if isinstance(model, str | os.PathLike) and (Path(model).expanduser() / compacts.CONFIG).is_file():
        compact = compacts.Compact.read(Path(model).expanduser())
        return compact.network, compact.classes.labels, str(model)
    return (model.network, model.classes.labels, "ZachViT") if isinstance(model, compacts.Compact) else None


def _changed(folder: str, options: dict[str, Any]) -> Model:
    owner, change = CHANGES[str(change_in(folder))](Path(folder))
    original = load(**owner.arguments | options)
    owner.check(original, "edits")
    original.preprocess = owner.preprocess
    model = change(original)
    model.name = folder
    model.recipe, model.arguments = {"name": _absolute(folder), "edit": model.key}, {"model": _absolute(folder)}
    return model


def _probed(changed: Model, folder: str, stored: dict[str, Any], head: nn.Module) -> Model:
    if changed.key != stored["model"]["edit"]:
        raise InputError(f"The edit {changed.name} has changed since {folder} was fitted on it. Fit it again.")
    model = probe.without_head(changed).with_head(head, stored["labels"])
    model.preprocess = Preprocess.from_json(stored["preprocess"])
    model.name, model.text, model.arguments = folder, None, {"model": _absolute(folder)}
    return model


def vision_only(model: Model) -> Model:
    """For the commands that need a plain ViT."""
    if model.language_blocks or isinstance(model, CompactModel):
        kind = "vision-language" if model.language_blocks else "compact"
        raise InputError(f"{model.name} is a {kind} model, which only explain, evaluate and diagnose take. Give a ViT.")
    return model


def announce(model: Model) -> None:
    """Say, once for each model, where it runs and which preprocessing is in use."""
    if not model.announced:
        model.announced = True
        say(f"Model: {model.name} ({model.family.name}) on {model.device}, {str(model.dtype).removeprefix('torch.')}")
        say(f"Preprocessing: {'by its own processor' if model.language_blocks else model.preprocess}")


def _labelled(model: Model, names: list[str], template: str) -> Model:
    if model.arguments:
        model.arguments = model.arguments | {"labels": names, "template": template}
    if model.text:
        return zero_shot(model, names, template)
    if model.labels is None:
        raise InputError(f"{model.name} has no head to label. Fit one with 'vitscope probe DATA --model ID'.")
    if len(names) != model.width:
        raise InputError(
            f"{len(names)} labels were given and {model.name} has {model.width} outputs. Give one for each."
        )
    model.labels = names
    return model


def _absolute(name: str | os.PathLike[str]) -> str:
    """A local path made absolute, so that a stored recipe works from any folder; a hub id as it is."""
    return os.path.abspath(name) if os.path.exists(name) else str(name)
