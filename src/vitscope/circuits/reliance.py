"""How much each feature adds to one image's class, estimated with one LibraGrad backward pass for all layers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.circuits.nodes import FeatureNodes
from vitscope.circuits.objective import Objective
from vitscope.features.collection import Features
from vitscope.rules.variants import LibraGradients
from vitscope.tracing.hooks import differentiable


class Reliance(NamedTuple):
    value: float  # of the class, as `Objective` defines it
    nodes: dict[int, FeatureNodes]
    by_token: dict[int, Tensor]  # (tokens, features): the estimated drop in value with that entry at its baseline


def reliance(objective: Objective, features: Features, layers: Sequence[int], pixels: Tensor) -> Iterator[Reliance]:
    """Yield the reliance of each image of a batch. Only one image's features are in memory at a time."""
    model = objective.model
    with differentiable():
        x = model.hidden_states(pixels, layers[:1])[layers[0]].clone().requires_grad_()
        trace = LibraGradients(model)
        values = objective(model.read_out(x, pixels, trace, after=layers[0]))
        states = [trace.outputs[layer] for layer in layers]
        gradients = torch.autograd.grad(values.sum(), states)
    for image, value in enumerate(values.tolist()):
        nodes, by_token = {}, {}
        for layer, state, gradient in zip(layers, states, gradients, strict=True):
            tokens, g = (model.structure.by_image(part.detach())[image].flatten(0, -2) for part in (state, gradient))
            nodes[layer] = FeatureNodes(features[layer], tokens)
            by_token[layer] = nodes[layer].by_token(g.float())
        yield Reliance(value, nodes, by_token)
