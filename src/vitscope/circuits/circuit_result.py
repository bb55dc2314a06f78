"""`Circuit`: the result of `vitscope.circuit`."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from vitscope.attribution.registry import MethodLike
from vitscope.circuits.circuit_drawing import Pictures, circuit_figure, circuit_page, own_scores
from vitscope.circuits.graph import Edge, Node, NodeInspector
from vitscope.data.dataset import read_data
from vitscope.drawing.figures import save_figure
from vitscope.errors import check_counts
from vitscope.runs.files import write_json, write_text
from vitscope.runs.results import Table, Viewable
from vitscope.runs.run import Run
from vitscope.sparse.crops import crop
from vitscope.sparse.examples import TopExamples, recall, remember
from vitscope.sparse.passes import feature_stats

FORMAT_VERSION = 1


@dataclass(eq=False)
class Circuit(Viewable):
    """The nodes and edges that lead to a target. Over several images, numbers are means.

    target:        its label.
    value:         its value. For a class, that is the logit minus the mean logit.
    nodes:         each with id, layer, name and importance: an estimate of how far the value would fall without it.
                   After `measure`, also how far it really falls. Each layer's last node, such as L6#error, is what
                   its features do not reconstruct.
    edges:         each with from, to and weight, which is an estimate. The last ones lead to "target".
    error_shares:  by layer, the error node's share of the importance.
    settings:      the model, the features, the images and the options that it was found with.
    faithfulness:  the share of all features' effect that these have alone; None if there is no effect.
    completeness:  the share of it that is lost without these. Either is over 1 if it overshoots.
    empty_value:   the value with every feature at its baseline. That much comes from the errors alone.
    """

    target: str
    value: float
    nodes: list[Node] = field(repr=False)
    edges: list[Edge] = field(repr=False)
    error_shares: dict[int, float] = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    _inspector: NodeInspector = field(repr=False)
    faithfulness: float | None
    completeness: float | None
    empty_value: float = field(repr=False)

    def summary(self) -> dict[str, Any]:
        """The circuit, as JSON."""
        names = "target", "value", "faithfulness", "completeness", "empty_value", "error_shares", "nodes", "edges"
        return {"format_version": FORMAT_VERSION, **self.settings, **{name: getattr(self, name) for name in names}}

    def view(self) -> list[Table | str]:
        rows = [
            [str(layer), str(len(self._units(layer))), " ".join(n.id for n in self._units(layer)[:4]), f"{share:.0%}"]
            for layer, share in self.error_shares.items()
        ]
        table = Table(["block", "nodes", "the first", "error's estimated share"], rows)
        return [table, " ".join(own_scores(self.summary())), f"{self.target} ({self.value:.3g})"]

    def measure(self, batch_size: int = 8, progress: bool = True) -> None:
        """Set each node's `measured`: the fall in the real model's value with that node alone at its baseline.

        batch_size:  nodes for each pass through the model.
        progress:    whether to show progress.
        """
        check_counts(batch_size=batch_size)
        with Run(None, "circuit", progress) as run, run.bar("Removing each node", len(self.error_shares)) as advance:
            for layer in self.error_shares:
                self._set_measured(layer, self._falls(layer, batch_size))
                advance(1)

    def save(
        self,
        out: str | os.PathLike[str],
        *,
        data: Any = None,
        method: MethodLike = None,
        batch_size: int = 8,
        progress: bool = True,
    ) -> Path:
        """Measure the nodes, write circuit.json, circuit.svg, circuit.png and circuit.html, and return the last.

        out:         the folder for them. A run that is stopped resumes.
        data:        images to take each feature's examples from. By default they are those of its last atlas.
        method:      for each node's heatmap on the first image, at a backward pass each. By default a node's map
                     shows where it fires, which costs nothing.
        batch_size:  images, or nodes, for each pass through the model.
        progress:    whether to show progress.
        """
        check_counts(batch_size=batch_size)
        with Run(out, "circuit", progress) as run:
            assert run.folder is not None
            examples = self._examples(run, data, batch_size)
            photo = self._inspector.model.preprocess.restore(self._inspector.pixels)
            pictures: dict[str, Pictures] = {}
            for layer, heatmaps in self._inspect(run, method, batch_size).items():
                pictures |= self._pictures(layer, photo, examples[layer], heatmaps)
            summary = self.summary()
            write_json(run.folder / "circuit.json", summary)
            figure = circuit_figure(summary, photo, pictures)
            for suffix in (".svg", ".png"):
                save_figure(figure, run.folder / f"circuit{suffix}")
            write_text(run.folder / "circuit.html", circuit_page(summary, photo, pictures))
            return run.folder / "circuit.html"

    def _units(self, layer: int) -> list[Node]:
        """A layer's nodes but the error."""
        return [node for node in self.nodes if node.layer == layer and node.number is not None]

    def _numbers(self, layer: int) -> list[int]:
        return [node.number for node in self._units(layer) if node.number is not None]

    def _falls(self, layer: int, batch_size: int) -> list[float]:
        measured = [node.measured for node in self.nodes if node.layer == layer and node.measured is not None]
        return measured or self._inspector.falls(layer, self._numbers(layer), batch_size)

    def _set_measured(self, layer: int, falls: list[float]) -> None:
        positions = [position for position, node in enumerate(self.nodes) if node.layer == layer]
        for position, fall in zip(positions, falls, strict=True):
            self.nodes[position] = replace(self.nodes[position], measured=fall)

    def _examples(self, run: Run, data: Any, batch_size: int) -> dict[int, TopExamples | None]:
        model, features, layers = self._inspector.model, self._inspector.features, list(self.error_shares)
        if data is None:
            remembered = {layer: recall(features, layer) for layer in layers}
            if self._inspector.units == "features" and not all(remembered.values()):
                run.say("The nodes have no examples yet. Give --data, or make an atlas first.")
            return remembered
        images = read_data(data)
        stats, _ = feature_stats(run, features, model, images, layers, batch_size)
        examples = {layer: TopExamples.of(images, stats[layer]) for layer in layers}
        remember(features, examples)
        return {**examples}

    def _inspect(self, run: Run, method: MethodLike, batch_size: int) -> dict[int, list[Tensor]]:
        """Measure every node, and return each layer's heatmaps."""
        inspector, importance = self._inspector, [(node.id, node.importance) for node in self.nodes]
        method_name = getattr(method, "name", method)  # a `Method`'s repr differs from one process to the next
        checkpoint = run.checkpoint(
            inspector.model.fingerprint(), inspector.pixels, self.target, self.settings, importance, method_name
        )
        done: dict[int, tuple[list[float], list[Tensor]]] = checkpoint.read() or {}
        with run.bar("Removing and drawing each node", len(self.error_shares)) as advance:
            for layer in self.error_shares:
                if layer not in done:
                    falls = self._falls(layer, batch_size)
                    done[layer] = falls, inspector.heatmaps(layer, self._numbers(layer), method, batch_size)
                    checkpoint.keep(lambda: done)
                self._set_measured(layer, done[layer][0])
                advance(1)
        return {layer: heatmaps for layer, (_, heatmaps) in done.items()}

    def _pictures(
        self, layer: int, photo: Image.Image, examples: TopExamples | None, heatmaps: list[Tensor]
    ) -> dict[str, Pictures]:
        inspector, numbers = self._inspector, self._numbers(layer)
        grid, patches = inspector.grid(layer), inspector.peak_patches(layer, numbers)
        pictures = {}
        for node, number, patch, heatmap in zip(self._units(layer), numbers, patches, heatmaps, strict=True):
            crops = []
            if examples and inspector.units == "features":
                crops = examples.crops(number, inspector.model.preprocess)
            pictures[node.id] = Pictures(
                crop(photo, patch, grid), crops, heatmap.numpy(), _caption(patch, heatmap.shape == grid)
            )
        return pictures


def _caption(peak: int, is_on_grid: bool) -> str:
    if not is_on_grid:
        return "Its heatmap on this image."
    on_class_token = " It is strongest on the class token, which has no place." if peak < 0 else ""
    return f"Where it is above its baseline (warm) or below it (blue).{on_class_token}"
