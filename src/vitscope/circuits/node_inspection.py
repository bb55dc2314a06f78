"""Looking at a circuit's nodes on the real model: what removing each one does, where it fires, and its examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.attribution.registry import MethodLike, choose_method
from vitscope.circuits.circuit_drawing import NodePictures
from vitscope.circuits.config import Units
from vitscope.circuits.graph import Node
from vitscope.circuits.runner import ImageGraph
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.data.preprocess import Size
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.crops import crop
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.examples import TopExamples, recall, remember
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import feature_stats, grid_of
from vitscope.targets.resolving import Target, Targets


class Inspection(NamedTuple):
    """All that a circuit's drawings need from the model."""

    nodes: list[Node]  # measured
    photo: Image.Image
    pictures: dict[str, NodePictures]  # by id, for all but the error nodes


@dataclass(frozen=True)
class NodeInspector:
    """Runs the model for a `Circuit`. Measurements are means over `images`, and pictures show the first image.

    Attributes:
        pixels: The first image, preprocessed.
        key: What identifies the circuit besides the model, the pixels and the nodes, so that `inspect` can resume.
    """

    model: Model
    features: Dictionary
    units: Units
    images: Sequence[ImageGraph]
    pixels: Tensor
    key: object

    def measure(self, run: Run, nodes: Sequence[Node], batch_size: int) -> list[Node]:
        """Return the nodes with `measured` set."""
        measured = []
        with run.bar("Removing each node", len(self.images[0].layers)) as advance:
            for layer, of_layer in _by_layer(nodes):
                measured += _with_drops(of_layer, self._drops(layer, of_layer, batch_size))
                advance(1)
        return measured

    def inspect(
        self, run: Run, nodes: Sequence[Node], data: DataLike | None, method: MethodLike, batch_size: int
    ) -> Inspection:
        """Measure the nodes and make their pictures. It resumes after the last finished layer."""
        examples = self._examples(run, data, batch_size)
        importance = [(node.id, node.importance) for node in nodes]
        method_name = getattr(method, "name", method)  # a `Method`'s repr differs from one process to the next
        checkpoint = run.checkpoint(self.model.fingerprint(), self.pixels, self.key, importance, method_name)
        done: dict[int, tuple[list[float], list[Tensor]]] = checkpoint.read() or {}
        photo = self.model.preprocess.restore(self.pixels)
        measured: list[Node] = []
        pictures: dict[str, NodePictures] = {}
        with run.bar("Removing and drawing each node", len(self.images[0].layers)) as advance:
            for layer, of_layer in _by_layer(nodes):
                if layer not in done:
                    drops = self._drops(layer, of_layer, batch_size)
                    done[layer] = drops, self.heatmaps(layer, _numbers(of_layer), method, batch_size)
                    checkpoint.keep(lambda: done)
                drops, heatmaps = done[layer]
                measured += _with_drops(of_layer, drops)
                pictures |= self._pictures(layer, of_layer, photo, examples[layer], heatmaps)
                advance(1)
        return Inspection(measured, photo, pictures)

    def heatmaps(self, layer: int, numbers: Sequence[int], method: MethodLike, batch_size: int) -> list[Tensor]:
        """Return each feature's heatmap. With no method, it is the unit's distance from its baseline on each patch."""
        if method is None or self.units == "neurons":
            on_patches = self._change(layer, numbers)[self.model.num_prefix_tokens :]
            return list(on_patches.T.unflatten(1, self._grid(layer)).cpu())
        reader = self.features.as_model(self.model, [FeatureId(layer, number) for number in numbers])
        attribute = choose_method(reader, method)
        heatmaps: list[Tensor] = []
        for outputs in torch.arange(len(numbers)).split(batch_size):
            pixels, targets = torch.stack([self.pixels] * len(outputs)), Targets(map(Target, outputs.tolist()))
            heatmaps.extend(attribute(Request(reader, pixels, targets, batch_size=batch_size)).relevance.cpu())
        return heatmaps

    def _drops(self, layer: int, nodes: Sequence[Node], batch_size: int) -> list[float]:
        """Return how far the target's value drops with each of a layer's nodes alone at its baseline."""
        if known := [node.measured for node in nodes if node.measured is not None]:
            return known
        numbers = torch.tensor(_numbers(nodes), device=self.model.device)
        by_image = [image.measured_effects(layer, numbers, batch_size) for image in self.images]
        return torch.stack(by_image).mean(0).tolist()

    def _examples(self, run: Run, data: DataLike | None, batch_size: int) -> dict[int, TopExamples | None]:
        """Find each layer's top examples in `data`, or with none, use those that were last found for the features."""
        layers = self.images[0].layers
        if data is None:
            remembered = {layer: recall(self.features, layer) for layer in layers}
            if self.units == "features" and not all(remembered.values()):
                run.say("The nodes have no example images yet. Give --data, or run 'vitscope features atlas' first.")
            return remembered
        images = read_data(data)
        stats, _ = feature_stats(run, self.features, self.model, images, layers, batch_size)
        examples = {layer: TopExamples.of(images, stats[layer]) for layer in layers}
        remember(self.features, examples)
        return {**examples}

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
            caption = _caption(peak, is_on_grid=heatmap.shape == grid)
            pictures[node.id] = NodePictures(crop(photo, peak, grid), crops, heatmap.numpy(), caption)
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


def _with_drops(nodes: Sequence[Node], drops: Sequence[float]) -> list[Node]:
    return [replace(node, measured=drop) for node, drop in zip(nodes, drops, strict=True)]


def _caption(peak: int, is_on_grid: bool) -> str:
    if not is_on_grid:
        return "The node's heatmap on this image."
    on_class_token = " It is strongest on the class token, which has no position in the image." if peak < 0 else ""
    return f"Where the node is above its baseline (red and yellow) or below it (blue).{on_class_token}"
