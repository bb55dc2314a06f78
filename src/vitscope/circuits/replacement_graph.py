"""One image in the residual replacement model: its nodes, the gradients between layers, and running a circuit.

m is the target's value (see objective.py).
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from vitscope.circuits.config import Units
from vitscope.circuits.nodes import KINDS, Nodes
from vitscope.circuits.objective import Objective, gradient_rules
from vitscope.circuits.runner import Effects, Kept
from vitscope.features.collection import Features
from vitscope.models.requirements import check_finite
from vitscope.tracing.forward import skip_unread_tokens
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

    def fires(self, layer: int) -> Tensor:
        """Return where each node is above its baseline, as (tokens, nodes)."""
        return self.change(layer) > 0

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
    def run(self, kept: Mapping[int, Tensor], errors: bool | Collection[int]) -> float:
        """Return m with every unit outside `kept` at its baseline. Each layer encodes what earlier ones left it.

        Args:
            kept: By layer, a mask over the units.
            errors: Whether the error nodes keep their values on the unchanged image, or the layers in which they do.
                The others are at baseline.
        """
        with_errors = (self.layers if errors else ()) if isinstance(errors, bool) else errors

        def keeping(layer: int, nodes: Nodes) -> Tensor:
            return nodes.keeping(kept[layer], self.nodes[layer].error if layer in with_errors else None)

        return self.objective(self._outputs(self.layers, keeping)).item()

    @torch.no_grad()
    def outputs_without(self, removed: Kept) -> Tensor:
        """Return the real model's outputs with these units at their baseline, as an edit would hold them."""
        if not removed:
            return self._outputs(self.layers[-1:], lambda _, nodes: nodes.x)
        return self._outputs(sorted(removed), lambda layer, nodes: nodes.without(removed[layer]))

    def _outputs(self, layers: Sequence[int], changed: Callable[[int, Nodes], Tensor]) -> Tensor:
        """Run the model with each of these layers' outputs `changed`, given the nodes that reach it."""

        def replace(layer: int, output: Any) -> Any:
            x = stream_out(output)
            return with_stream_out(output, changed(layer, self.nodes_of[layer](x.flatten(0, -2))).to(x).view(x.shape))

        first, *rest = layers
        with Hooks() as hooks:
            for layer in rest:
                hooks.after(self.model.blocks[layer], partial(replace, layer), first=True)
            return self.model.read_out(changed(first, self.nodes[first])[None], self.pixels, after=first)

    def measured_effects(self, layer: int, kept: Kept, batch_size: int = 8) -> Effects:
        """Set each of the layer's `kept` units alone to its baseline, and last the error node. Watch the next layer."""
        nodes, later = self.nodes[layer], self.following(layer)

        def effects(states: Tensor) -> Effects:
            if later is None:
                return Effects(self.value - self.value_from(layer, states), {})
            streams: list[Tensor] = []
            with Hooks() as hooks:
                hooks.after(self.model.blocks[later], lambda output: streams.append(stream_out(output).flatten(1, -2)))
                if self.model.structure.skips_tokens and later < len(self.model.blocks) - 1:
                    skip_unread_tokens(self.model.network, hooks)
                drops = self.value - self.value_from(layer, states)
            losses = [self.nodes[later].lost_in(self.nodes_of[later](x), kept[later]) for x in streams[-1]]
            return Effects(drops, {later: torch.stack(losses)})

        without_error = nodes.keeping(torch.ones(nodes.count, dtype=torch.bool, device=nodes.x.device), None)[None]
        parts = chain(map(nodes.without_each, kept[layer].split(batch_size)), [without_error])
        return Effects.joined(list(map(effects, parts)))
