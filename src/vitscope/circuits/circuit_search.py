"""Finding a circuit of a given size or faithfulness, through autoencoders or through a transcoder."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from vitscope.circuits.circuit_result import Circuit, CircuitSettings
from vitscope.circuits.config import CircuitConfig
from vitscope.circuits.discovery import discover, mean_by_layer, top
from vitscope.circuits.graph import TARGET, Edge, Graph, edges_into, error_shares, named_graph, named_nodes
from vitscope.circuits.node_inspection import NodeInspector
from vitscope.circuits.nodes import follows_position, with_flat_baselines
from vitscope.circuits.objective import Objective, find_objective
from vitscope.circuits.places import NodeOnTokens, Places
from vitscope.circuits.replacement_graph import ReplacementGraph
from vitscope.circuits.runner import CircuitRunner, ImageGraph, Kept
from vitscope.circuits.smallest_circuit import RUNS_PER_LAYER, smallest_circuit
from vitscope.circuits.transcoder_graph import TranscoderGraph
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.features.clip_naming import Namer
from vitscope.features.collection import Features
from vitscope.models.model import Model
from vitscope.runs.progress import progress_bar
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.ids import FeatureId
from vitscope.targets.resolving import TargetLike
from vitscope.transcoders.transcoder import Transcoder


def find_circuit(
    features: Dictionary,
    model: Model,
    examples: Sequence[Example],
    target: TargetLike,
    config: CircuitConfig,
    namer: Namer | None,
    progress: bool,
) -> Circuit:
    if namer and config.units == "neurons":
        raise InputError("Neurons have no example images to be named from. Leave out --name-with.")
    inputs = [example.read(model.preprocess).pixels for example in examples]
    objective, layers = find_objective(model, features, target, config.layers, inputs)
    flat_baseline = config.flat_baseline
    finder: _Finder
    if isinstance(features, Transcoder):
        finder = _ThroughTranscoder(features, objective, layers, inputs, config)
    else:
        assert isinstance(features, Features)
        if flat_baseline is None and objective.model.outputs_are_activations:
            layer, number = features.find(str(target))
            flat_baseline = follows_position(features[layer], number, model.num_prefix_tokens)
        if flat_baseline:
            features = with_flat_baselines(features, model.num_prefix_tokens)
        finder = _ThroughAutoencoders(features, objective, layers, inputs, config)
    if not any(scores.any() for scores in finder.importance.values()):
        raise InputError(f"{objective.label} does not respond to this image. Choose an image on which it fires.")

    runner = CircuitRunner(finder.images)
    kept = _choose_nodes(runner, finder.ranking(), config, progress)
    graph, extremes = finder.graph(kept), runner.extremes()
    settings = CircuitSettings(
        model=model.name,
        features=features.key,
        images=[example.name for example in examples],
        units=config.units,
        discovery=config.discovery,
        plain_gradients=config.plain_gradients,
        flat_baseline=bool(flat_baseline),
        pass_through=config.pass_through,
        integrated=config.integrated,
        explain=config.explain,
    )
    units = [node.id for node in graph.nodes if node.number is not None]
    on_tokens = dict(zip(units, finder.on_tokens(kept), strict=True))
    first = finder.images[0]
    on_first = extremes if len(inputs) == 1 else CircuitRunner([first]).extremes()
    places = Places(model, features, config.units, objective, inputs[0], first.value, on_first.effect, on_tokens)
    return Circuit(
        target=objective.label,
        value=extremes.full,
        prediction=objective.prediction(first.outputs_without({})),
        faithfulness=runner.faithfulness(kept) if extremes.effect else None,
        completeness=runner.completeness(kept) if extremes.effect else None,
        empty_value=extremes.empty,
        error_shares=graph.error_shares,
        nodes=graph.nodes,
        edges=graph.edges,
        settings=settings,
        _inspector=NodeInspector(
            model=model,
            snapshot=model.snapshot(whole=True),
            features=features,
            units=config.units,
            images=finder.images,
            pixels=inputs[0],
            places=places,
            key=(objective.label, settings),
            namer=namer,
        ),
    )


def _choose_nodes(runner: CircuitRunner, ranking: Mapping[int, Tensor], config: CircuitConfig, progress: bool) -> Kept:
    if config.explain is None:
        return {layer: top(scores, config.nodes) for layer, scores in ranking.items()}
    with progress_bar("Trying smaller circuits", RUNS_PER_LAYER * (len(ranking) + 1), progress) as advance:
        return smallest_circuit(runner, ranking, config.explain, advance)


class _Finder(Protocol):
    importance: dict[int, Tensor]

    @property
    def images(self) -> Sequence[ImageGraph]: ...

    def ranking(self) -> Mapping[int, Tensor]:
        """Return, by layer, the scores by which to choose the units. The last score is the error node's."""

    def graph(self, kept: Mapping[int, Tensor]) -> Graph: ...

    def on_tokens(self, kept: Kept) -> Iterator[NodeOnTokens]:
        """Yield what each kept unit does on the first image, in the order of the graph's nodes."""


class _ThroughAutoencoders:
    def __init__(
        self, features: Features, objective: Objective, layers: list[int], inputs: list[Tensor], config: CircuitConfig
    ) -> None:
        self.features, self.config = features, config
        self.images = [ReplacementGraph(objective, features, layers, pixels, config.units) for pixels in inputs]
        # With a fixed size, this pass chooses the nodes, so it can compute their edges too.
        self.discovered = discover(self.images, [config.nodes], config, edges=config.explain is None)
        self.importance = self.discovered.importance

    def ranking(self) -> Mapping[int, Tensor]:
        return self.discovered.ranking

    def graph(self, kept: Mapping[int, Tensor]) -> Graph:
        config, discovered = self.config, self.discovered
        if config.explain is not None:
            discovered = discover(self.images, [config.nodes], config, edges=True, given=kept)
        return named_graph(discovered, config.nodes, self.features, config.units)

    def on_tokens(self, kept: Kept) -> Iterator[NodeOnTokens]:
        for layer, nodes in self.images[0].nodes.items():
            gradients = nodes.gradients(self.discovered.gradients[layer], kept[layer])
            yield from map(NodeOnTokens, (gradients * nodes.change[:, kept[layer]]).T, gradients.T)


class _ThroughTranscoder:
    """A transcoder's edges can skip layers, so its nodes are ranked by their own importance."""

    def __init__(
        self,
        transcoder: Transcoder,
        objective: Objective,
        layers: list[int],
        inputs: list[Tensor],
        config: CircuitConfig,
    ) -> None:
        if config.units != "features" or objective.model.outputs_are_activations:
            raise InputError(
                "A transcoder's circuit leads from its features to an output of the model. To use neurons as nodes, or "
                "a feature as the target, give a folder from 'vitscope features train'."
            )
        self.transcoder, self.config = transcoder, config
        self.images = [TranscoderGraph(objective, transcoder, layers, pixels) for pixels in inputs]
        self.importance = mean_by_layer([image.importance(self.config.plain_gradients) for image in self.images])

    def ranking(self) -> Mapping[int, Tensor]:
        if self.config.discovery != "random":
            return self.importance
        generator = torch.Generator().manual_seed(self.config.seed)
        return {layer: torch.rand(len(s), generator=generator).to(s.device) for layer, s in self.importance.items()}

    def graph(self, kept: Mapping[int, Tensor]) -> Graph:
        by_layer = named_nodes(self.importance, kept, self.transcoder, "features")
        by_image = [dict(image.edges(kept, self.config.plain_gradients)) for image in self.images]
        edges: list[Edge] = []
        for receiver in by_image[0]:
            name = TARGET if receiver is None else str(FeatureId(*receiver))
            for layer, weights in mean_by_layer([of_image[receiver] for of_image in by_image]).items():
                edges += edges_into(name, by_layer[layer], weights)
        return Graph(list(chain(*by_layer.values())), edges, error_shares(self.importance))

    def on_tokens(self, kept: Kept) -> Iterator[NodeOnTokens]:
        """An Abs-TopK feature is read by its magnitude, so its gradient takes the feature's sign."""
        image = self.images[0]
        for layer, gradients in sorted(image.gradients(kept, self.config.plain_gradients).items()):
            change, signs = image.change(layer)[:, kept[layer]], image.codes[layer].dense()[:, kept[layer]].sign()
            yield from map(NodeOnTokens, (gradients * change).T, (gradients * signs).T)
