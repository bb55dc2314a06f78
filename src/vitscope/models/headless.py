"""A model without its classifier, whose outputs are the features that the classifier would read."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.tracing.hooks import Hooks, differentiable
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import with_replaced_forwards


def without_head(model: Model) -> Model:
    """Return a model whose outputs are the features that its classifier would read."""
    if model.structure.task == "tokens":
        call = replace(model.call, pooled_after=model.num_prefix_tokens)
        pooled = model.derive(call=call, structure=replace(model.structure, task="classes"))
        return pooled.derive(num_outputs=pooled.predict(pooled.network.noise()).shape[1])
    module = with_replaced_forwards(model.module, dict.fromkeys(classifier_layers(model), nn.Identity()))
    return as_headless(model, module=module)


def as_headless(model: Model, **changes: Any) -> Model:
    """Apply `changes` that make the model return features, and drop its labels and any added head."""
    structure = replace(model.structure, headless=True)
    return model.derive(structure=structure, head=None, labels=None, text=None, **changes)


def classifier_layers(model: Model) -> list[nn.Linear]:
    """Return the network's last linear layer, or a distilled DeiT's two. A model that returns features has none."""
    if model.structure.headless:
        return []
    if model.structure.task != "classes":
        raise InputError(f"{model.name} has no single embedding for an image. Give its backbone, or another --output.")
    linears: list[nn.Linear] = []  # those of the head, in the order in which they run
    trace = Trace(model.network)

    def note(layer: nn.Linear, _: Any) -> None:
        if trace.place == "head":
            linears.append(layer)

    with Hooks() as hooks, differentiable():
        for layer in model.module.modules():
            if isinstance(layer, nn.Linear):
                hooks.after(layer, partial(note, layer))
        model(torch.zeros(1, *model.preprocess.shape, requires_grad=True), trace)
    heads = [layer for layer in linears[-2:] if layer.out_features == linears[-1].out_features != layer.in_features]
    return heads or linears[-1:]
