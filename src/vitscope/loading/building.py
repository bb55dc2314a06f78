"""From a name or a live module to a `Model`, with its preprocessing and its labels."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.loading.adapters import merged
from vitscope.loading.input_shape import first_that_runs
from vitscope.loading.metadata import find_labels, find_preprocess, problem_type
from vitscope.loading.options import LoadOptions
from vitscope.loading.placement import pick_device, pick_dtype, placed_copy, refuse_opaque
from vitscope.loading.sources import build
from vitscope.loading.sources.names import absolute
from vitscope.models.hub import repositories_of
from vitscope.models.model import Model, inspect_module
from vitscope.models.provenance import Provenance
from vitscope.models.text import TextEncoder
from vitscope.targets.dense import has_no_object_class
from vitscope.targets.resolving import zero_shot
from vitscope.tracing.calling import Call, library
from vitscope.tracing.parts import first_layer, on_record
from vitscope.tracing.twins import plain
from vitscope.vlm.families import writes_text
from vitscope.vlm.model import VisionLanguageModel


def with_inputs(model: Model, options: LoadOptions) -> Model:
    given = Call.of(options.inputs)
    if (len(given.args), given.kwargs.keys()) != (len(model.call.args), model.call.kwargs.keys()):
        raise InputError(f"{model.name} was loaded with other further inputs than these. Give the same ones.")
    return _noting(model.derive(call=replace(model.call, args=given.args, kwargs=given.kwargs)), **options.of_call)


def from_module(module: nn.Module, options: LoadOptions) -> Model:
    if options.weights is not None:
        raise InputError("weights= would change your live module. Load them into it, or name its architecture.")
    module = merged(plain(module))
    refuse_opaque(module)  # before it is copied
    first_layer(module)  # it raises for a module without weights
    module = placed_copy(module, options.device, options.dtype)
    return _wrapped(module, getattr(module, "name_or_path", "") or type(module).__name__, options)


def from_source(name: str, options: LoadOptions) -> Model:
    """A hub id, a folder of another library's, an architecture's name, or the user's function."""
    weights = None if options.weights is None else absolute(os.path.expanduser(options.weights))
    given = options.of_source
    if options.base_model is not None:
        given["base_model"] = absolute(os.path.expanduser(options.base_model))
    device, dtype = pick_device(options.device), pick_dtype(options.dtype or "float32")
    module = build(name, Path(weights) if weights else None, options.size, dtype, **given)
    refuse_opaque(module)
    # transformers has set the precision itself, and keeps rotary frequencies in float32.
    module = module.to(device) if library(module) == "transformers" else module.to(device, dtype)
    arguments = {"model": absolute(name), "weights": weights, "image_size": options.size, **given, **options.of_call}
    revision = next((place.commit() for place in repositories_of(module) if place.name == name), options.revision)
    return _wrapped(module.eval(), name, options).derive(provenance=Provenance(arguments, revision=revision))


def _wrapped(module: nn.Module, name: str, options: LoadOptions) -> Model:
    if writes_text(getattr(module, "config", None)):
        if any(option is not None for option in options.of_input):
            raise InputError(f"{name} has no labels, and its own processor prepares images. Leave out those options.")
        return _with_precision(VisionLanguageModel.of(module, options.processor, name), options)
    parts, text = on_record(module), TextEncoder(module, options.tokenizer) if TextEncoder.fits(module) else None
    preprocess = find_preprocess(module, module.get_submodule(parts.backbone) if parts else module)
    preprocess = replace(preprocess.overridden(*options.of_input), frames=options.frames or 0)

    def make(candidate: Preprocess, call: Call) -> Model:
        return inspect_module(module, candidate, name, call, text)

    call = Call.of(options.inputs, options.output)
    model = first_that_runs(make, module, preprocess, call, options.size is not None, options.in_channels)
    return _with_precision(model if model.structure.headless else _with_own_labels(model), options)


def _with_precision(model: Model, options: LoadOptions) -> Model:
    return model if options.dtype is None else model.derive(mixed_precision=False)


def _with_own_labels(model: Model) -> Model:
    """The model with the labels and the link function that its checkpoint states."""
    count, link = model.num_outputs, model.link
    if model.structure.task == "detection" and has_no_object_class(model):
        count -= 1
    problem = problem_type(model.module)
    if problem == "multi_label_classification":
        link = "sigmoid"
    elif count == 1 or problem == "regression":
        link = "none"
    return model.derive(num_outputs=count, labels=find_labels(model.module, count), link=link)


def _noting(model: Model, **arguments: Any) -> Model:
    """With these among the arguments that load it again, if it has any."""
    if not model.provenance.arguments:
        return model
    return model.derive(provenance=replace(model.provenance, arguments=model.provenance.arguments | arguments))


def with_sigmoid(model: Model) -> Model:
    if model.labels is None or model.link == "identity":
        raise InputError(f"{model.name} gives no logits of classes. Leave out --sigmoid.")
    return _noting(model, sigmoid=True).derive(link="sigmoid")


def labelled(model: Model, names: list[str], template: str) -> Model:
    model = _noting(model, labels=names, template=template)
    if model.text:
        return zero_shot(model, names, template)
    if model.labels is None:
        if model.output_kind != "scores":
            raise InputError(f"{model.name} has no labels, and writes its own answers. Leave out --labels.")
        raise InputError(f"{model.name} has no head to label. Fit one with 'vitscope probe DATA --model ID'.")
    if len(names) != model.num_outputs:
        raise InputError(
            f"{len(names)} labels were given and {model.name} has {model.num_outputs} outputs. Give one for each."
        )
    return model.derive(labels=names)
