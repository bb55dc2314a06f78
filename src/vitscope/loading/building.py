"""From a name or a live module to a `Model`, with its preprocessing and its labels."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.loading.adapters import merged
from vitscope.loading.config import LoadConfig
from vitscope.loading.input_shape import first_that_runs
from vitscope.loading.metadata import find_labels, find_preprocess, problem_type
from vitscope.loading.placement import check_rules_can_run, pick_device, pick_dtype, placed_copy
from vitscope.loading.sources import build
from vitscope.loading.sources.names import absolute
from vitscope.models.binary import has_both_sides, with_two_classes
from vitscope.models.hub import repositories_of
from vitscope.models.model import Model, inspect_module
from vitscope.models.provenance import Provenance
from vitscope.models.text import TextEncoder
from vitscope.targets.dense import has_no_object_class
from vitscope.targets.resolving import zero_shot
from vitscope.tracing.calling import Call, library
from vitscope.tracing.parts import first_layer, registered_parts
from vitscope.tracing.twins import plain
from vitscope.vlm.families import writes_text
from vitscope.vlm.model import VisionLanguageModel


def call_options(config: LoadConfig) -> dict[str, Any]:
    """Return the given options that say how the network is called, in a form that can be stored as JSON."""
    given = config.given("in_channels", "frames", "output")
    if config.inputs is not None:
        given["inputs"] = Call.of(config.inputs).inputs_as_json()
    return given


def with_inputs(model: Model, config: LoadConfig) -> Model:
    """Return the model with new values for its extra inputs."""
    given = Call.of(config.inputs)
    if (len(given.args), given.kwargs.keys()) != (len(model.call.args), model.call.kwargs.keys()):
        raise InputError(f"{model.name} was loaded with different extra inputs. Give values for the same ones.")
    return _with_load_arguments(
        model.derive(call=replace(model.call, args=given.args, kwargs=given.kwargs)), **call_options(config)
    )


def from_module(module: nn.Module, config: LoadConfig) -> Model:
    if config.weights is not None:
        raise InputError("weights= would change your live module. Load them into it, or name its architecture.")
    module = merged(plain(module))
    check_rules_can_run(module)  # before it is copied
    first_layer(module)  # it raises for a module without weights
    module = placed_copy(module, config.device, config.dtype)
    return _inspected(module, getattr(module, "name_or_path", "") or type(module).__name__, config)


def from_source(name: str, config: LoadConfig) -> Model:
    """Load a hub id, another library's folder, a named architecture, or what the user's function returns."""
    weights = None if config.weights is None else absolute(os.path.expanduser(config.weights))
    given = config.source_options
    if config.base_model is not None:
        given["base_model"] = absolute(os.path.expanduser(config.base_model))
    device, dtype = pick_device(config.device), pick_dtype(config.dtype or "float32")
    module = build(name, Path(weights) if weights else None, config.image_size, dtype, **given)
    check_rules_can_run(module)
    # transformers has set the precision itself, and keeps rotary frequencies in float32.
    module = module.to(device) if library(module) == "transformers" else module.to(device, dtype)
    arguments = {
        "model": absolute(name),
        "weights": weights,
        "image_size": config.image_size,
        **given,
        **call_options(config),
    }
    revision = next((place.commit() for place in repositories_of(module) if place.name == name), config.revision)
    return _inspected(module.eval(), name, config).derive(provenance=Provenance(arguments, revision=revision))


def _inspected(module: nn.Module, name: str, config: LoadConfig) -> Model:
    if writes_text(getattr(module, "config", None)):
        if any(option is not None for option in config.preprocess_overrides):
            raise InputError(
                f"{name} prepares images with its own processor. "
                "Leave out --image-size, --mean, --std, --resize and --resample."
            )
        return _with_precision(VisionLanguageModel.of(module, config.processor, name), config)
    parts = registered_parts(module)
    text = TextEncoder(module, config.tokenizer) if TextEncoder.fits(module) else None
    preprocess = find_preprocess(module, module.get_submodule(parts.backbone) if parts else module)
    preprocess = replace(preprocess.overridden(*config.preprocess_overrides), frames=config.frames or 0)

    def make(candidate: Preprocess, call: Call) -> Model:
        return inspect_module(module, candidate, name, call, text)

    call = Call.of(config.inputs, config.output)
    model = first_that_runs(make, module, preprocess, call, config.image_size is not None, config.in_channels)
    return _with_precision(model if model.structure.headless else _with_own_labels(model), config)


def _with_precision(model: Model, config: LoadConfig) -> Model:
    return model if config.dtype is None else model.derive(mixed_precision=False)


def _with_own_labels(model: Model) -> Model:
    """The model with the labels and the link function that its checkpoint states."""
    count, link = model.num_outputs, model.link
    if model.structure.task == "detection" and has_no_object_class(model):
        count -= 1
    problem = problem_type(model.module)
    if model.structure.ends_in_softmax or model.structure.ends_in_sigmoid:
        link = "identity"
    elif problem == "multi_label_classification":
        link = "sigmoid"
    elif count == 1 or problem == "regression":
        link = "none"
    return model.derive(num_outputs=count, labels=find_labels(model.module, count), link=link)


def _with_load_arguments(model: Model, **arguments: Any) -> Model:
    """Add these to the arguments that load the model again. A live module has none, and stays as it is."""
    if not model.provenance.arguments:
        return model
    return model.derive(provenance=replace(model.provenance, arguments=model.provenance.arguments | arguments))


def with_sigmoid(model: Model) -> Model:
    if (model.link == "identity" and model.structure.ends_in_sigmoid) or has_both_sides(model):
        return model  # its probabilities are those of a sigmoid already
    if model.labels is None or model.link == "identity":
        raise InputError(f"{model.name} does not return class logits. Leave out --sigmoid.")
    return _with_load_arguments(model, sigmoid=True).derive(link="sigmoid")


def with_labels(model: Model, names: list[str], template: str) -> Model:
    model = _with_load_arguments(model, labels=names, template=template)
    if model.text:
        return zero_shot(model, names, template)
    if model.labels is None:
        if model.output_kind != "scores":
            raise InputError(f"{model.name} writes its own answers, so it has no labels. Leave out --labels.")
        raise InputError(f"{model.name} has no head to label. Fit one with 'vitscope probe DATA --model ID'.")
    if (len(names), model.num_outputs, model.structure.task) == (2, 1, "classes"):
        return with_two_classes(model, names)
    if len(names) != model.num_outputs:
        raise InputError(
            f"{len(names)} labels were given, but {model.name} has {model.num_outputs} outputs. "
            "Give one label for each output."
        )
    return model.derive(labels=names)
