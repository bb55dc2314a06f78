"""The results of `sweep_features` and `find_detectors`, and the table of a set of features."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitscope.drawing.figures import save_figure
from vitscope.drawing.tables import number
from vitscope.features.collection import Features
from vitscope.features.detector_scores import RADII
from vitscope.features.detector_search import CurveDetector, LayerDetectors, PositionDetector
from vitscope.features.figures import curve_figure, position_figure, sweep_figure
from vitscope.features.sweep import LayerSweep
from vitscope.runs.files import write_json
from vitscope.runs.results import Result, Table

FORMAT_VERSION = 1
_HEADINGS = {
    "fvu": "FVU",
    "dead": "dead",
    "output_cosine": "output cosine",
    "agreement": "agreement",
    "accuracy": "accuracy",
}


@dataclass(frozen=True, eq=False)
class Sweep(Result):
    """How the error falls with the number of features and with k. It saves sweep.json and sweep.png.

    format_version:  of sweep.json.
    model:           its name.
    steps:           for which each autoencoder was trained.
    layers:          each block's `runs` and their `law`, by its number as text.
    """

    format_version: int
    model: str
    steps: int
    layers: dict[str, LayerSweep]

    def view(self) -> list[Table | str]:
        parts: list[Table | str] = []
        for layer, sweep in self.layers.items():
            rows = [[layer, str(point.features), str(point.k), number(point.fvu)] for point in sweep.runs]
            parts.append(Table(["block", "features", "k", "FVU"], rows))
            law = sweep.law
            parts.append(
                f"The law fits to within {law.worst_error:.1%}." if law else "Fitting the law takes seven runs."
            )
        return parts

    def _write(self, folder: Path) -> None:
        write_json(folder / "sweep.json", self)
        save_figure(sweep_figure(self.layers), folder / "sweep.png")


@dataclass(frozen=True, eq=False)
class Detectors(Result):
    """The features that stand for a position or a curve. It saves detectors.json, positions.png and curves.png.

    format_version:  of detectors.json.
    model:           its name.
    images:          how many the positions were measured on.
    layers:          each block's detectors, by its number as text.
    """

    format_version: int
    model: str
    images: int
    layers: dict[str, LayerDetectors]

    def view(self) -> list[Table | str]:
        rows = [
            [layer, _counted(detectors.position), f"{detectors.coverage:.0%}", _counted(detectors.curve)]
            for layer, detectors in self.layers.items()
        ]
        return [Table(["block", "position detectors", "of the grid", "curve detectors"], rows)]

    def _write(self, folder: Path) -> None:
        write_json(folder / "detectors.json", self)
        save_figure(position_figure(self.layers), folder / "positions.png")
        save_figure(curve_figure(self.layers, RADII), folder / "curves.png")


def features_view(features: Features) -> list[Table | str]:
    """Each layer's size and scores."""
    first = features.scores.get(next(iter(features)), {})
    shown = [name for name in _HEADINGS if name in first]
    rows = [
        [str(layer), str(coder.features), str(coder.k or "any"), *(number(features.scores[layer][n]) for n in shown)]
        for layer, coder in features.items()
    ]
    table = Table(["block", "features", "k", *(_HEADINGS[name] for name in shown)], rows)
    if "output_cosine" not in first:
        return [table]
    note = "Scores are on held-out images; those after 'dead' are with that block's output reconstructed."
    if "accuracy" in first:
        note += f" The model's own accuracy there is {first['original_accuracy']:.3f}."
    return [table, note]


def _counted(detectors: Sequence[PositionDetector | CurveDetector]) -> str:
    """Their number, and the first two."""
    return f"{len(detectors)} {' '.join(detector.id for detector in detectors[:2])}"
