"""One image in the residual replacement model: its nodes, the gradients between layers, and running a circuit.

m is the target's value (see objective.py).
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from vitscope.circuits.config import Units
from vitscope.circuits.nodes import KINDS, Nodes
from vitscope.circuits.objective import Objective, gradient_rules
from vitscope.features.collection import Features
from vitscope.models.requirements import check_finite
from vitscope.tracing.hooks import Finished, Hooks, differentiable, stream_out, with_stream_out
from vitscope.tracing.trace import Trace

Pull = Callable[[Tensor | None], Tensor]


class ReplacementGraph:
    """The features, or the neurons, of one image.

    Attributes:
        nodes: By layer, the nodes on the unchanged image.
        nodes_of: By layer, a function that computes the nodes of any (tokens, width) at that layer.
        counts: By layer, the number of units.
        value: m on the unchanged image.
    """

    def __init__(
        self, objective: Objective, features: Features, layers: Sequence[int], pixels: Tensor, units: Units = "features"
    ) -> None:
        self.objective, self.model, self.layers, self.pixels = objective, objective.model, list(layers), pixels
        self.nodes_of: dict[int, Callable[[Tensor], Nodes]] = {
            layer: partial(KINDS[units], features[layer]) for layer in layers
        }
        states = self.model.hidden_states(pixels[None], layers)
        check_finite(self.model, states, ["the image"])
        self.nodes = {layer: self.nodes_of[layer](x[0]) for layer, x in states.items()}
        self.counts = {layer: nodes.count for layer, nodes in self.nodes.items()}
        self.value = self.value_from(self.layers[-1], self.nodes[self.layers[-1]].x[None]).item()

    @torch.no_grad()
    def value_from(self, layer: int, states: Tensor) -> Tensor:
        """Return m for each of these (states, tokens, width) as the block's output, running the rest of the model."""
        return self.objective(self.model.read_out(states, self.pixels, after=layer))

    def change(self, layer: int) -> Tensor:
        """Return each node's distance from its baseline, as (tokens, nodes)."""
        return self.nodes[layer].change

    def following(self, layer: int) -> int | None:
        """Return the next layer of the circuit, or None after the last."""
        return next((later for later in self.layers if later > layer), None)

    def backwards(self, layer: int, plain_gradients: bool) -> Pull:
        """Run from this layer to the next, and return a function that takes a gradient there back to this layer.

        From the last layer it runs to m, and the function takes None.
        """
        return self._onwards(layer, self.nodes[layer].x, plain_gradients)[1]

    def _onwards(self, layer: int, stream: Tensor, plain_gradients: bool) -> tuple[Tensor, Pull]:
        with differentiable():
            x = stream[None].clone().requires_grad_()
            trace = gradient_rules(self.model, plain_gradients)
            if (later := self.following(layer)) is None:
                end = self.objective(self.model.read_out(x, self.pixels, trace, after=layer))
            else:
                end = self.advance(x, layer, later, trace)

        def pull(gradient: Tensor | None) -> Tensor:
            (below,) = torch.autograd.grad(end, x, None if gradient is None else gradient.to(end).view_as(end), True)
            return below[0]

        return end.detach()[0], pull

    def importance_within(self, kept: Mapping[int, Tensor], plain_gradients: bool) -> dict[int, Tensor]:
        """Return each node's importance while only the `kept` ones run. For any other, it is what adding it gives."""
        steps, x = {}, self.nodes[self.layers[0]].x
        for layer in self.layers:
            nodes = self.nodes_of[layer](x)
            x, pull = self._onwards(layer, nodes.keeping(kept[layer], self.nodes[layer].error), plain_gradients)
            steps[layer] = nodes, pull
        importance, above = {}, None
        for layer, (nodes, pull) in reversed(steps.items()):
            gradient = pull(above) + self.direct_gradient(layer, plain_gradients)
            importance[layer], above = nodes.scores(gradient), nodes.through(gradient, kept[layer])
        return importance

    def direct_gradient(self, layer: int, plain_gradients: bool) -> Tensor | float:
        """Return the gradient that bypasses the next layer. It is 0 unless the head reads several blocks."""
        if not self.model.structure.why_not("read-out") or (later := self.following(layer)) is None:
            return 0.0
        with differentiable(), Hooks() as hooks:
            hooks.after(self.model.blocks[later], lambda result: with_stream_out(result, stream_out(result).detach()))
            x = self.nodes[layer].x[None].clone().requires_grad_()
            trace = gradient_rules(self.model, plain_gradients)
            value = self.objective(self.model.read_out(x, self.pixels, trace, after=layer))
            return torch.autograd.grad(value, x)[0][0] if value.requires_grad else 0.0

    def advance(self, x: Tensor, layer: int, later: int, trace: Trace | None = None) -> Tensor:
        """Return the output of block `later`, given `x` as the output of block `layer`."""
        outputs = []

        def finish(output: Any) -> None:
            outputs.append(stream_out(output))
            raise Finished

        with Hooks() as hooks, suppress(Finished):
            hooks.after(self.model.blocks[later], finish)
            self.model.read_out(x, self.pixels, trace, after=layer)
        return outputs[0].flatten(1, -2)

    @torch.no_grad()
    def run(self, kept: Mapping[int, Tensor], errors: bool) -> float:
        """Return m with every unit outside `kept` at its baseline. Each layer encodes what earlier ones left it.

        Args:
            kept: By layer, a mask over the units.
            errors: Whether the error nodes keep their values on the unchanged image. Otherwise they are at baseline.
        """

        def replace(layer: int, output: Any) -> Any:
            x = stream_out(output)
            nodes = self.nodes_of[layer](x.flatten(0, -2))
            changed = nodes.keeping(kept[layer], self.nodes[layer].error if errors else None)
            return with_stream_out(output, changed.to(x).view(x.shape))

        first, *rest = self.layers
        start = self.nodes[first].keeping(kept[first], self.nodes[first].error if errors else None)
        with Hooks() as hooks:
            for layer in rest:
                hooks.after(self.model.blocks[layer], partial(replace, layer), first=True)
            return self.value_from(first, start[None]).item()

    def measured_effects(self, layer: int, numbers: Tensor, batch_size: int = 8) -> Tensor:
        """Return how far m drops when each of these units alone is set to its baseline, and last the error node."""
        nodes = self.nodes[layer]
        without_error = nodes.keeping(torch.ones(nodes.count, dtype=torch.bool, device=numbers.device), None)[None]
        parts = chain(map(nodes.without_each, numbers.split(batch_size)), [without_error])
        return self.value - torch.cat([self.value_from(layer, states) for states in parts])
