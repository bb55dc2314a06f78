"""`Circuit`: the result of `vitscope.circuit`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from vitscope.attribution.registry import MethodLike
from vitscope.circuits.circuit_drawing import Pictures, scores_text, write_drawings
from vitscope.circuits.concepts import Concept, Removal
from vitscope.circuits.config import Discovery, Units
from vitscope.circuits.graph import Edge, Node
from vitscope.circuits.node_inspection import NodeInspector
from vitscope.circuits.objective import Prediction
from vitscope.circuits.story import errors_warning, paragraph
from vitscope.data.aliases import DataLike
from vitscope.runs.config import BatchConfig
from vitscope.runs.files import write_json
from vitscope.runs.records import Record
from vitscope.runs.results import Report, Table
from vitscope.runs.run import Run


@dataclass(frozen=True, eq=False)
class CircuitSettings(Record):
    """What a circuit was found with. The fields that are not listed here are the arguments of `vitscope.circuit`.

    Attributes:
        model: The model's name.
        features: A key that identifies the features.
        images: The names of the images.
        flat_baseline: Whether one baseline was used for all patches.
    """

    model: str
    features: str
    images: list[str]
    units: Units
    discovery: Discovery
    plain_gradients: bool
    flat_baseline: bool
    pass_through: bool
    integrated: bool
    explain: float | None


@dataclass(frozen=True, eq=False)
class Circuit(Report):
    """The nodes and edges that lead to a target. With several images, the numbers are means over them.

    Measuring the nodes runs the model once for each, so it waits until you call `measure` or `save`, or read
    `concepts`. That fills in the measurements, and `save` adds a naming model's names. Nothing else ever changes.

    Attributes:
        target: The target's label.
        value: The target's value. For a class that competes with others, it is the logit minus the mean logit.
        prediction: The model's two most probable classes for the first image, if it has classes.
        faithfulness: The share of all features' effect that the circuit's features have alone. It is over 1 if they
            overshoot, and None if the features have no effect.
        completeness: The share of that effect which is lost without the circuit's features. It can be over 1 too.
        empty_value: The value with every feature at its baseline, which comes from the error nodes alone.
        error_shares: By block, the error node's estimated share of the importance.
        nodes: The nodes, block by block. Each block ends with its error node, such as L6#error, which is the part
            that the features do not reconstruct.
        edges: Dicts with "from", "to" and "weight", which is a gradient estimate. The last block's lead to "target".
            Measuring adds "measured": the share of the receiver that is lost when the sender is removed.
        removals: Once measured, the real model without all the "concepts" that raise the value, and as controls,
            without as many "others" that fire on the image, and without as many of the "most_active_others".
        settings: The model, features, images and options. In the JSON, these keys are at the top level.
    """

    target: str
    value: float
    prediction: Prediction | None = field(repr=False)
    faithfulness: float | None
    completeness: float | None
    empty_value: float = field(repr=False)
    error_shares: dict[int, float] = field(repr=False)
    nodes: list[Node] = field(repr=False)
    edges: list[Edge] = field(repr=False)
    settings: CircuitSettings = field(repr=False)
    _inspector: NodeInspector = field(repr=False)
    removals: dict[str, Removal] = field(default_factory=dict, repr=False)
    _concepts: list[Concept] = field(default_factory=list, repr=False)
    _places: list[Tensor] = field(default_factory=list, repr=False)

    @property
    def concepts(self) -> list[Concept]:
        """At most seven groups of the nodes, each with its measured effect. Those for the target come first."""
        self.measure(progress=False)
        return self._concepts

    def summary(self) -> dict[str, Any]:
        """Return the content of circuit.json, as a dict."""
        figures = super().summary()
        figures["concepts"] = self._concepts
        return {"format_version": figures.pop("format_version"), **figures.pop("settings"), **figures}

    def view(self) -> list[Table | str]:
        rows = []
        for layer in self.error_shares:
            ids = [node.id for node in self.nodes if node.layer == layer and node.number is not None]
            rows.append([str(layer), str(len(ids)), " ".join(ids[:4])])
        table = Table(["block", "nodes", "top nodes"], rows)
        return [*filter(None, [errors_warning(self)]), paragraph(self), table, " ".join(scores_text(self))]

    def measure(self, batch_size: int = BatchConfig.batch_size, progress: bool = True) -> None:
        """Set each node's `measured`: how far the real model's value drops with that node alone at its baseline.

        The same runs measure the edges, and a few more the concepts. It returns nothing.

        Args:
            batch_size: The number of nodes in each pass through the model.
            progress: Whether to show progress.
        """
        config = BatchConfig(batch_size=batch_size)
        self._inspector.check_model()
        with Run(None, "circuit", progress) as run:
            self._measure(run, config.batch_size)

    def save(
        self,
        out: str | os.PathLike[str],
        *,
        data: DataLike | None = None,
        method: MethodLike = None,
        batch_size: int = BatchConfig.batch_size,
        progress: bool = True,
    ) -> Path:
        """Measure the nodes, and write circuit.json, circuit.svg, circuit.png and circuit.html.

        Args:
            out: The folder for them. A run that is stopped resumes.
            data: Images in which to find each feature's top examples. By default, the examples that were last found
                for these features are used, such as those of an atlas.
            method: An attribution method for each node's heatmap on the first image, at one backward pass per node.
                By default a node's heatmap shows where it fires, which needs no further pass.
            batch_size: The number of images, or of nodes, in each pass through the model.
            progress: Whether to show progress.

        Returns:
            The path of circuit.html.
        """
        config = BatchConfig(batch_size=batch_size)
        self._inspector.check_model()
        with Run(out, "circuit", progress, reads=self["images"]) as run:
            assert run.folder is not None
            examples = self._inspector.examples(run, data, config.batch_size)
            pictures = self._inspector.pictures(run, self.nodes, examples, method, config.batch_size)
            self._measure(run, config.batch_size)
            self._concepts[:] = self._inspector.named(self._concepts, self.nodes, pictures, examples)
            names = self._inspector.features.names.user_given
            with run.saving():
                write_json(run.folder / "circuit.json", self)
                return write_drawings(run.folder, self, Pictures(self._inspector.photo, pictures, self._places), names)

    def _measure(self, run: Run, batch_size: int) -> None:
        """An attribute and its key, such as `self.nodes` and `self["nodes"]`, are one object, so both are filled in."""
        if not self._concepts:
            self.nodes[:], self.edges[:], story = self._inspector.measure(run, self.nodes, self.edges, batch_size)
            self._concepts[:], self._places[:] = story.concepts, story.heatmaps
            self.removals.update(story.removals)
