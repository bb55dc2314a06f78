"""A circuit as named nodes and edges, and what can be measured of each node on the real model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.attribution.registry import MethodLike, choose_method
from vitscope.circuits.discovery import DiscoveredCircuits
from vitscope.circuits.nodes import Units
from vitscope.circuits.sizing import ImageGraph
from vitscope.data.preprocess import Size
from vitscope.models.model import Model
from vitscope.runs.records import Record, optional
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import grid_of
from vitscope.targets.resolving import Target, Targets

TARGET = "target"


@dataclass(frozen=True, eq=False)
class Node(Record):
    """A feature or a neuron, summed over the tokens, or a layer's error.

    id:          L6#123 for a feature, L6:123 for a neuron, and L6#error.
    layer:       the block at whose output it lies.
    number:      within that layer; None for the error.
    name:        the feature's, if it has one.
    importance:  a gradient's estimate of how far the target's value would fall without it. Even its sign may be wrong.
    measured:    how far it really falls, once the circuit has been measured or saved.
    """

    id: str
    layer: int
    number: int | None
    name: str | None
    importance: float
    measured: float | None = optional()


Edge = TypedDict("Edge", {"from": str, "to": str, "weight": float})  # "from" cannot be a field's name


class Graph(NamedTuple):
    nodes: list[Node]  # from the first layer on; each layer ends with its error
    edges: list[Edge]
    error_shares: dict[int, float]


def named_graph(discovered: DiscoveredCircuits, size: int, features: Dictionary, units: Units) -> Graph:
    """Edges join each layer to the next."""
    by_layer = named_nodes(discovered.importance, discovered.kept[size], features, units)
    edges: list[Edge] = []
    receivers = [TARGET]
    for layer, senders in reversed(by_layer.items()):
        columns = [*discovered.kept[size][layer].tolist(), -1]
        weights = discovered.edges.get(layer, discovered.importance[layer][None])[:, columns]
        for receiver, row in zip(receivers, weights, strict=True):
            edges += edges_into(receiver, senders, row)
        receivers = [sender.id for sender in senders]
    return Graph(list(chain(*by_layer.values())), edges, error_shares(discovered.importance))


def named_nodes(
    importance: Mapping[int, Tensor], kept: Mapping[int, Tensor], features: Dictionary, units: Units
) -> dict[int, list[Node]]:
    """From the first layer on."""
    return {
        layer: [
            *(_unit(features, units, layer, number, scores[number].item()) for number in kept[layer].tolist()),
            Node(f"L{layer}#error", layer, None, None, scores[-1].item()),
        ]
        for layer, scores in sorted(importance.items())
    }


def edges_into(receiver: str, senders: Sequence[Node], weights: Tensor) -> list[Edge]:
    pairs = zip(senders, weights.tolist(), strict=True)
    return [{"from": sender.id, "to": receiver, "weight": weight} for sender, weight in pairs if weight]


def error_shares(importance: Mapping[int, Tensor]) -> dict[int, float]:
    sizes = {layer: (scores[-1].abs(), scores[:-1].sum().abs()) for layer, scores in sorted(importance.items())}
    return {layer: (error / (error + rest)).nan_to_num().item() for layer, (error, rest) in sizes.items()}


def _unit(features: Dictionary, units: Units, layer: int, number: int, importance: float) -> Node:
    if units == "neurons":
        return Node(f"L{layer}:{number}", layer, number, None, importance)
    feature = FeatureId(layer, number)
    return Node(str(feature), layer, number, features.names.get(feature), importance)


@dataclass(frozen=True)
class NodeInspector:
    """Looks at the nodes of a circuit on its `images`. Pictures are of the first, whose `pixels` these are."""

    model: Model
    features: Dictionary
    units: Units
    images: Sequence[ImageGraph]
    pixels: Tensor

    def falls(self, layer: int, numbers: Sequence[int], batch_size: int) -> list[float]:
        """The mean fall in the objective with each of these nodes alone at its baseline, and last with the error."""
        chosen = torch.tensor(numbers, device=self.model.device)
        return (
            torch.stack([image.measured_effects(layer, chosen, batch_size) for image in self.images]).mean(0).tolist()
        )

    def grid(self, layer: int) -> Size:
        return grid_of(self.model, self.images[0].change(layer), self.pixels.shape)

    def peak_patches(self, layer: int, numbers: Sequence[int]) -> list[int]:
        """Where each node differs most from its baseline. A class or register token is negative."""
        return (self._change(layer, numbers).abs().argmax(0) - self.model.num_prefix_tokens).tolist()

    def heatmaps(self, layer: int, numbers: Sequence[int], method: MethodLike, batch_size: int) -> list[Tensor]:
        """Each feature's relevance on the pixels. With no method, each node's distance from its baseline by patch."""
        if method is None or self.units == "neurons":
            on_patches = self._change(layer, numbers)[self.model.num_prefix_tokens :]
            return list(on_patches.T.unflatten(1, self.grid(layer)).cpu())
        reader = self.features.as_model(self.model, [FeatureId(layer, number) for number in numbers])
        attribute = choose_method(reader, method)
        heatmaps: list[Tensor] = []
        for outputs in torch.arange(len(numbers)).split(batch_size):
            pixels, targets = torch.stack([self.pixels] * len(outputs)), Targets(map(Target, outputs.tolist()))
            heatmaps.extend(attribute(Request(reader, pixels, targets, batch_size=batch_size)).relevance.cpu())
        return heatmaps

    def _change(self, layer: int, numbers: Sequence[int]) -> Tensor:
        return self.images[0].change(layer)[:, list(numbers)]
