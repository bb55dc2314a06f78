"""A circuit of a given size or faithfulness, through autoencoders or through a transcoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from vitscope.circuits.discovery import DiscoverySettings, discover, mean_by_layer, top
from vitscope.circuits.graph import TARGET, Edge, Graph, edges_into, error_shares, named_graph, named_nodes
from vitscope.circuits.nodes import Units
from vitscope.circuits.objective import Objective
from vitscope.circuits.replacement import ReplacementGraph
from vitscope.circuits.sizing import CircuitRunner, ImageGraph, OwnScores
from vitscope.circuits.transcoded import TranscodedGraph
from vitscope.errors import InputError
from vitscope.features.collection import Features
from vitscope.runs.progress import progress_bar
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.ids import FeatureId
from vitscope.transcoders.transcoder import Transcoder

RUNS_A_LAYER = 15  # about as many as the search for the smallest circuit takes


@dataclass(frozen=True)
class Search:
    """See `vitscope.circuit`, where `faithfulness` is `explain`."""

    objective: Objective
    layers: list[int]
    inputs: Sequence[Tensor]
    units: Units
    settings: DiscoverySettings
    nodes: int
    faithfulness: float | None


class Finder(Protocol):
    importance: dict[int, Tensor]

    @property
    def images(self) -> Sequence[ImageGraph]: ...

    def ranking(self) -> Mapping[int, Tensor]:
        """By layer, a score for each node, and last the error's."""

    def graph(self, kept: Mapping[int, Tensor]) -> Graph: ...


def find_circuit(features: Dictionary, search: Search, progress: bool) -> tuple[Graph, OwnScores, Sequence[ImageGraph]]:
    finder: Finder
    if isinstance(features, Transcoder):
        finder = _ThroughTranscoder(features, search)
    else:
        assert isinstance(features, Features)
        finder = _ThroughAutoencoders(features, search)
    runner, ranking = CircuitRunner(finder.images), finder.ranking()
    if not any(scores.any() for scores in finder.importance.values()):
        raise InputError(f"{search.objective.label} does not respond to this image. Choose one on which it fires.")
    if search.faithfulness is None:
        kept = {layer: top(scores, search.nodes) for layer, scores in ranking.items()}
    else:
        with progress_bar("Trying smaller circuits", RUNS_A_LAYER * (len(ranking) + 1), progress) as advance:
            kept = runner.smallest(ranking, search.faithfulness, advance)
    return finder.graph(kept), runner.scores(kept), finder.images


class _ThroughAutoencoders:
    def __init__(self, features: Features, search: Search) -> None:
        self.features, self.search = features, search
        self.images = [
            ReplacementGraph(search.objective, features, search.layers, pixels, search.units)
            for pixels in search.inputs
        ]
        self.is_final = search.faithfulness is None
        self.discovered = discover(self.images, [search.nodes], search.settings, edges=self.is_final)
        self.importance = self.discovered.importance

    def ranking(self) -> Mapping[int, Tensor]:
        return self.discovered.ranking

    def graph(self, kept: Mapping[int, Tensor]) -> Graph:
        search, discovered = self.search, self.discovered
        if not self.is_final:
            discovered = discover(self.images, [search.nodes], search.settings, edges=True, given=kept)
        return named_graph(discovered, search.nodes, self.features, search.units)


class _ThroughTranscoder:
    """Edges skip layers, so nodes are ranked by their own importance."""

    def __init__(self, transcoder: Transcoder, search: Search) -> None:
        if search.units != "features" or search.objective.model.outputs_are_activations:
            raise InputError(
                "A transcoder's circuit runs from its features to an output of the model. For neurons, or for a "
                "feature as the target, give a folder from 'vitscope features train'."
            )
        self.transcoder, self.settings = transcoder, search.settings
        self.images = [TranscodedGraph(search.objective, transcoder, search.layers, pixels) for pixels in search.inputs]
        self.importance = mean_by_layer([image.importance(self.settings.corrected) for image in self.images])

    def ranking(self) -> Mapping[int, Tensor]:
        if self.settings.discovery != "random":
            return self.importance
        generator = torch.Generator().manual_seed(self.settings.seed)
        return {layer: torch.rand(len(s), generator=generator).to(s.device) for layer, s in self.importance.items()}

    def graph(self, kept: Mapping[int, Tensor]) -> Graph:
        by_layer = named_nodes(self.importance, kept, self.transcoder, "features")
        by_image = [dict(image.edges(kept, self.settings.corrected)) for image in self.images]
        edges: list[Edge] = []
        for receiver in by_image[0]:
            name = TARGET if receiver is None else str(FeatureId(*receiver))
            for layer, weights in mean_by_layer([of_image[receiver] for of_image in by_image]).items():
                edges += edges_into(name, by_layer[layer], weights)
        return Graph(list(chain(*by_layer.values())), edges, error_shares(self.importance))
