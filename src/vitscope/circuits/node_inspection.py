"""Looking at a circuit's nodes on the real model: what removing each one does, where it fires, and its examples."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.attribution.registry import MethodLike, choose_method
from vitscope.circuits.circuit_drawing import NodePictures, concept_examples
from vitscope.circuits.concepts import Concept, name_of
from vitscope.circuits.config import Units
from vitscope.circuits.graph import Edge, Node, with_measurements
from vitscope.circuits.places import Places, prefix_words
from vitscope.circuits.runner import Effects, ImageGraph
from vitscope.circuits.story import Story, find_story
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.data.preprocess import Size
from vitscope.errors import InputError
from vitscope.features.clip_naming import Namer
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.run import Run
from vitscope.sparse.crops import crop
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.examples import TopExamples, recall, remember
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.names import marked_as_guess
from vitscope.sparse.passes import feature_stats, grid_of
from vitscope.targets.resolving import Target, Targets

UNRELATED_CROPS = 24  # top examples of random features, against which a name is judged

ExamplesByLayer = Mapping[int, TopExamples | None]


class Measurements(NamedTuple):
    nodes: list[Node]
    edges: list[Edge]
    story: Story


@dataclass(frozen=True)
class NodeInspector:
    """Runs the model for a `Circuit`. Measurements are means over `images`, and pictures show the first image.

    Attributes:
        snapshot: Of the model, from when the circuit was found.
        pixels: The first image, preprocessed.
        places: Where the nodes act on it.
        key: What identifies the circuit besides the model, the pixels and the nodes, so that a run can resume.
        namer: What names the concepts, if anything does.
    """

    model: Model
    snapshot: Provenance
    features: Dictionary
    units: Units
    images: Sequence[ImageGraph]
    pixels: Tensor
    places: Places
    key: object
    namer: Namer | None = None

    def check_model(self) -> None:
        self.snapshot.check(self.model.snapshot(whole=True), "This circuit was")

    def measure(self, run: Run, nodes: Sequence[Node], edges: Sequence[Edge], batch_size: int) -> Measurements:
        """Remove each node, and then each concept, from the real model. It resumes after the last finished layer."""
        if not self.model.structure.takes_batches:
            batch_size = 1  # its hooks would see one row of a batch at a time
        by_layer = dict(_by_layer(nodes))
        kept = {layer: torch.tensor(_numbers(each), device=self.model.device) for layer, each in by_layer.items()}
        checkpoint = self._checkpoint(run, nodes, "effects")
        done: dict[int, tuple[Tensor, dict[int, Tensor]]] = checkpoint.read() or {}
        with run.bar("Removing each node", len(by_layer)) as advance:
            for layer in by_layer:
                if layer not in done:
                    effects = [image.measured_effects(layer, kept, batch_size) for image in self.images]
                    drops = torch.stack([each.drops for each in effects]).mean(0)
                    done[layer] = drops, _mean_losses(effects)
                    checkpoint.keep(lambda: done)
                advance(1)
        measured = [
            replace(node, measured=drop)
            for layer, (drops, _) in done.items()
            for node, drop in zip(by_layer[layer], drops.tolist(), strict=True)
        ]
        losses = {layer: of_later for layer, (_, of_later) in done.items()}
        measured_edges = with_measurements(edges, measured, losses, fmean(image.value for image in self.images))
        story = find_story(self.images, measured, measured_edges, self.places)
        return Measurements(measured, measured_edges, story)

    def pictures(
        self, run: Run, nodes: Sequence[Node], examples: ExamplesByLayer, method: MethodLike, batch_size: int
    ) -> dict[str, NodePictures]:
        """Return the pictures by id, for all but the error nodes. It resumes after the last finished layer."""
        method_name = getattr(method, "name", method)  # a `Method`'s repr differs from one process to the next
        checkpoint = self._checkpoint(run, nodes, "heatmaps", method_name)
        done: dict[int, list[Tensor]] = checkpoint.read() or {}
        pictures: dict[str, NodePictures] = {}
        with run.bar("Drawing each node", len(self.images[0].layers)) as advance:
            for layer, of_layer in _by_layer(nodes):
                if layer not in done:
                    done[layer] = self.heatmaps(layer, _numbers(of_layer), method, batch_size)
                    checkpoint.keep(lambda: done)
                pictures |= self._pictures(layer, of_layer, self.photo, examples[layer], done[layer])
                advance(1)
        return pictures

    def named(
        self,
        concepts: Sequence[Concept],
        nodes: Sequence[Node],
        pictures: Mapping[str, NodePictures],
        examples: ExamplesByLayer,
    ) -> list[Concept]:
        """Name each concept that takes no name from one of its nodes, from the examples that its card shows."""
        if self.namer is None:
            return list(concepts)
        generator, others = random.Random(0), list[Image.Image]()
        for of_layer in generator.choices(list(filter(None, examples.values())), k=UNRELATED_CROPS):
            others += islice(of_layer.crops(generator.randrange(len(of_layer.top)), self.model.preprocess), 1)
        by_id = {node.id: node for node in nodes}
        names = [name_of([by_id[each] for each in concept.nodes]) for concept in concepts]
        shown = [[] if name else concept_examples(each, pictures) for each, name in zip(concepts, names, strict=True)]
        return [
            replace(concept, name=marked_as_guess(guess) if guess else name)
            for concept, name, guess in zip(concepts, names, self.namer.shared_names(shown, others), strict=True)
        ]

    @cached_property
    def photo(self) -> Image.Image:
        return self.model.preprocess.restore(self.pixels)

    def heatmaps(self, layer: int, numbers: Sequence[int], method: MethodLike, batch_size: int) -> list[Tensor]:
        """Return each feature's heatmap. With no method, it is the unit's distance from its baseline on each patch."""
        if method is None or self.units == "neurons":
            on_patches = self._change(layer, numbers)[self.model.num_prefix_tokens :]
            return list(on_patches.T.unflatten(1, self._grid(layer)).cpu())
        reader = self.features.reader(self.model, [FeatureId(layer, number) for number in numbers])
        attribute = choose_method(reader, method)
        heatmaps: list[Tensor] = []
        for outputs in torch.arange(len(numbers)).split(batch_size):
            pixels, targets = torch.stack([self.pixels] * len(outputs)), Targets(map(Target, outputs.tolist()))
            heatmaps.extend(attribute(Request(reader, pixels, targets, batch_size=batch_size)).relevance.cpu())
        return heatmaps

    def _checkpoint(self, run: Run, nodes: Sequence[Node], *settings: object) -> Checkpoint:
        if not run.folder:
            return Checkpoint(None)
        importance = [(node.id, node.importance) for node in nodes]
        return run.checkpoint(self.model.fingerprint(), self.pixels, self.key, importance, *settings)

    def examples(self, run: Run, data: DataLike | None, batch_size: int) -> ExamplesByLayer:
        """Find each layer's top examples in `data`, or with none, use those that were last found for the features."""
        layers = self.images[0].layers
        if data is None:
            remembered = {layer: recall(self.features, layer) for layer in layers}
            if self.units == "features" and not all(remembered.values()):
                remedy = "Give --data, or run 'vitscope features atlas' first."
                if self.namer:
                    raise InputError(f"Concepts are named from their example images, and there are none yet. {remedy}")
                run.say(f"The nodes have no example images yet. {remedy}")
            return remembered
        images = read_data(data)
        stats, _ = feature_stats(run, self.features, self.model, images, layers, batch_size)
        examples = {layer: TopExamples.of(images, stats[layer]) for layer in layers}
        remember(self.features, examples)
        return examples

    def _pictures(
        self,
        layer: int,
        nodes: Sequence[Node],
        photo: Image.Image,
        examples: TopExamples | None,
        heatmaps: Sequence[Tensor],
    ) -> dict[str, NodePictures]:
        numbers, grid = _numbers(nodes), self._grid(layer)
        # Where each unit is furthest from its baseline. A class or register token gets a negative number.
        peaks = (self._change(layer, numbers).abs().argmax(0) - self.model.num_prefix_tokens).tolist()
        pictures = {}
        for node, number, peak, heatmap in zip(nodes[:-1], numbers, peaks, heatmaps, strict=True):
            crops = examples.crops(number, self.model.preprocess) if examples and self.units == "features" else []
            caption = _caption(self.model, peak, is_on_grid=heatmap.shape == grid)
            pictures[node.id] = NodePictures(crop(photo, peak, grid), list(crops), heatmap.numpy(), caption)
        return pictures

    def _grid(self, layer: int) -> Size:
        return grid_of(self.model, self.images[0].change(layer), self.pixels.shape)

    def _change(self, layer: int, numbers: Sequence[int]) -> Tensor:
        return self.images[0].change(layer)[:, list(numbers)]


def _by_layer(nodes: Sequence[Node]) -> Iterator[tuple[int, list[Node]]]:
    """Yield each layer with its nodes, of which the error node is the last."""
    return ((layer, list(of_layer)) for layer, of_layer in groupby(nodes, attrgetter("layer")))


def _numbers(nodes: Sequence[Node]) -> list[int]:
    return [node.number for node in nodes if node.number is not None]


def _mean_losses(by_image: Sequence[Effects]) -> dict[int, Tensor]:
    """An image counts only for the receivers that respond to it."""
    stacked = {layer: torch.stack([each.losses[layer] for each in by_image]) for layer in by_image[0].losses}
    return {layer: losses.nanmean(0).nan_to_num() for layer, losses in stacked.items()}


def _caption(model: Model, peak: int, is_on_grid: bool) -> str:
    if not is_on_grid:
        return "The node's heatmap on this image."
    on_prefix = f" It is strongest on {prefix_words(model)}, with no position in the image." if peak < 0 else ""
    return f"Where the node is above its baseline (red and yellow) or below it (blue).{on_prefix}"
