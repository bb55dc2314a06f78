"""`load`: any ViT as a `Model`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitscope.api.model_folders import DERIVED, check_code_was_named, check_still_there
from vitscope.compact import stored as compacts
from vitscope.compact.model import PREPROCESS, CompactModel
from vitscope.compact.network import ZachViT
from vitscope.data.class_names import read_labels
from vitscope.data.preprocess import as_size
from vitscope.errors import InputError
from vitscope.loading.adapters import is_adapter_folder
from vitscope.loading.building import from_module, from_source, labelled, with_inputs, with_sigmoid
from vitscope.loading.options import LoadOptions
from vitscope.loading.placement import pick_device, pick_dtype, placed_copy
from vitscope.loading.sources.model_args import read_model_args
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance
from vitscope.models.text import TEMPLATE
from vitscope.runs.artefacts import Artefact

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
    base_model: str | os.PathLike[str] | None = None,
    weights_key: str | None = None,
    model_args: str | Mapping[str, Any] | None = None,
    revision: str | None = None,
    sigmoid: bool | None = None,
    in_channels: int | str | None = None,
    frames: int | str | None = None,
    inputs: Any = None,
    output: int | str | None = None,
) -> Model:
    """Load a Vision Transformer with its own preprocessing and labels.

    model:      a hub id, "timm/NAME", "torchvision/NAME", "open_clip/NAME/TAG", "FILE.py:FUNCTION", a PEFT adapter,
                a live module, which is never changed, or a folder from `save_pretrained`, `probe`, `repair`, `edit`,
                `transcoder replace` or `compact train`.
    weights:    your own state dict or checkpoint for that architecture.
    labels:     the class names, as a list, "cat,dog" or a file. For CLIP and SigLIP they make a zero-shot classifier.
    image_size: in place of the checkpoint's own: one number, or (height, width).
    mean, std:  in place of the checkpoint's own normalisation.
    resize:     "squash" shows the model the whole photo, "crop" its centre.
    resample:   the filter, such as "bicubic".
    device:     by default CUDA or MPS when present, and a live module stays where it is.
    dtype:      "float32", "bfloat16" or "float16", for all arithmetic. Without it the model's scores come from
                float32, or a live module's own precision, and heavy work is approximated, as in bfloat16.
    template:   the prompt in which each zero-shot label is set.
    tokenizer:  for a live CLIP-like module whose tokenizer cannot be found.
    processor:  the same for a vision-language model.
    base_model: for a probe, a repair, an edit, a replacement or an adapter whose own model has moved: where that is
                now. A model that "FILE.py:FUNCTION" builds must always be named, since no folder may run code.
    weights_key: the part of the checkpoint to use, such as "student" or "model_ema", if it holds several models.
    model_args: the architecture's own options, as {"global_pool": "avg"} or "global_pool=avg".
    revision:   a hub model's branch, tag or commit.
    sigmoid:    whether each output is a yes or no of its own, as in a multi-label head.
    in_channels: those of its input, if they are not what its first layer suggests.
    frames:     how many slices or frames it takes, for a volume or a video.
    inputs:     its further arguments after the pixels, as a tuple or a dict. A tensor of one row serves a whole batch.
                A loaded model can be given others.
    output:     the key or the place of the result to explain, if it returns several.
    """
    names = None if labels is None else read_labels(labels)
    options = LoadOptions(
        weights=weights,
        size=None if image_size is None else as_size(image_size),
        mean=mean,
        std=std,
        resize=resize,
        resample=resample,
        device=device,
        dtype=dtype,
        tokenizer=tokenizer,
        processor=processor,
        base_model=base_model,
        weights_key=weights_key,
        model_args=None if model_args is None else read_model_args(model_args),
        revision=revision,
        in_channels=in_channels,
        frames=frames,
        inputs=inputs,
        output=output,
    )
    loaded = _load(model, options)
    loaded = loaded if names is None else labelled(loaded, names, template)
    return with_sigmoid(loaded) if sigmoid else loaded


def _load(model: Any, options: LoadOptions) -> Model:
    """Look up what kind of thing `model` is."""
    if isinstance(model, Model):
        if any(value is not None for name, value in vars(options).items() if name not in ("processor", "inputs")):
            raise InputError("This model is loaded already. Only its labels can change; load it again for the rest.")
        return model if options.inputs is None else with_inputs(model, options)
    if options.of_source and (not isinstance(model, str | os.PathLike) or compacts.COMPACT.is_in(os.fspath(model))):
        raise InputError(f"This model is built already, so {min(options.of_source)} cannot change it. Leave that out.")
    if isinstance(model, ZachViT):
        return _compact(model, None, "ZachViT", options)
    if isinstance(model, compacts.Compact):
        return _compact(model.network, model.classes.labels, "ZachViT", options)
    if isinstance(model, nn.Module):
        return from_module(model, options)
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"A {type(model).__name__} is not a model. Give a hub id, a folder, timm/NAME or an nn.Module."
        )
    name = os.path.expanduser(model)
    if kind := _derived_kind(name):
        return _derived(name, kind, options)
    if compacts.COMPACT.is_in(name):
        if options.base_model is not None:
            raise InputError(f"{name} stands on no other model. Leave out --base-model.")
        compact = compacts.Compact.read(Path(name))
        loaded = _compact(
            compact.network, compact.classes.labels, name, replace(options, device=pick_device(options.device))
        )
        return loaded.derive(provenance=loaded.provenance.stored_in(name))
    return from_source(name, options)


def _compact(network: ZachViT, labels: list[str] | None, name: str, options: LoadOptions) -> Model:
    if options.weights is not None or pick_dtype(options.dtype or "float32") != torch.float32:
        raise InputError("A compact model has its own weights, and needs float32. Leave out --weights and --dtype.")
    placed: Any = placed_copy(network, options.device, options.dtype)
    return CompactModel.of(placed, PREPROCESS.overridden(*options.of_input), name, labels)


def _derived_kind(name: str | os.PathLike[str]) -> Artefact | None:
    return next((kind for kind in DERIVED if kind.is_in(os.path.expanduser(name))), None)


def _stands_on_another(name: str | os.PathLike[str]) -> bool:
    return _derived_kind(name) is not None or is_adapter_folder(os.path.expanduser(name))


def _derived(folder: str, kind: Artefact, options: LoadOptions) -> Model:
    """Load the model that the folder stands on, check that it is still the same, and derive from it."""
    base, derive = DERIVED[kind](Path(folder))
    given = {"weights": options.weights, "image_size": options.size, **options.of_source, **options.of_call}
    shared = {name: getattr(options, name) for name in ("device", "dtype", "tokenizer", "base_model")}
    original = load_base(base, folder, **given, **shared)
    base.check(original.snapshot(whole=bool(base.sketch and base.sketch.rest)), f"{folder} was")
    model = derive(original.derive(preprocess=base.preprocess.overridden(*options.of_input)))
    return model.derive(name=folder, provenance=model.provenance.stored_in(folder))


def load_base(base: Provenance, folder: str | Path, **options: Any) -> Model:
    """The model for which the contents of `folder` were made. `options` are those of `load`, and None is none."""
    stored, given = dict(base.arguments), {name: value for name, value in options.items() if value is not None}
    named = given.get("base_model")
    # A plain model that is given for a derived one is meant for the model below that.
    if named and (_stands_on_another(named) or not _stands_on_another(stored["model"])):
        given["model"] = given.pop("base_model")
        stored.pop("revision", None)
    check_code_was_named({name: value for name, value in stored.items() if name not in given}, folder)
    arguments = stored | given
    check_still_there(replace(base, arguments=arguments), folder)
    model = load(**arguments)
    if base.probe_labels not in (None, model.labels) and "labels" not in arguments:
        raise InputError(
            f"{folder} was made from a probe with other classes than {model.name} has. Give that probe as --base-model."
        )
    return model


def load_as_stored(owner: Provenance, folder: str | Path, **options: Any) -> Model:
    """As `load_base`, with the preprocessing that the model had then."""
    size, *rest = (options.get(name) for name in ("image_size", "mean", "std", "resize", "resample"))
    preprocess = owner.preprocess.overridden(size and as_size(size), *rest)
    return load_base(owner, folder, **options).derive(preprocess=preprocess)
