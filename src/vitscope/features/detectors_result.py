"""`Detectors`: the result of `find_detectors`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vitscope.drawing.figures import save_figure
from vitscope.features.detector_scores import RADII
from vitscope.features.figures import curve_figure, position_figure
from vitscope.runs.files import write_json
from vitscope.runs.records import Record
from vitscope.runs.results import Report, Table


@dataclass(frozen=True, eq=False)
class PositionDetector(Record):
    """A feature that fires at the same patches in most images.

    Attributes:
        id: The feature, such as "L6#12".
        score: The fraction of the entropy of its firing that the position explains.
        map: (rows, columns): the fraction of images in which it fires at each patch.
    """

    id: str
    score: float
    map: list[list[float]]


@dataclass(frozen=True, eq=False)
class CurveDetector(Record):
    """A feature that responds to arcs which open in one direction.

    Attributes:
        id: The feature, such as "L6#12".
        radius: The radius of the arcs to which it responds most, in patches.
        curves: (radii, angles): its response to each arc.
        lines: Its response to a straight line at each angle.
        peak: Its strongest response to an arc.
        selectivity: |Σ r(θ)·exp(iθ)| / Σ r(θ) at that radius, where r(θ) is the response at angle θ.
        angle: The direction in which its arcs open, in degrees anticlockwise from the right.
        line_share: Its strongest response to a line, divided by `peak`.
    """

    id: str
    radius: float
    curves: list[list[float]]
    lines: list[float]
    peak: float
    selectivity: float
    angle: float
    line_share: float


@dataclass(frozen=True, eq=False)
class LayerDetectors(Record):
    """The detectors of one block.

    Attributes:
        position: The position detectors, with the highest score first.
        coverage: The fraction of the patches that at least one position detector covers.
        covering: (rows, columns): the number of position detectors that cover each patch.
        curve: The curve detectors, with the strongest first.
    """

    position: list[PositionDetector]
    coverage: float
    covering: list[list[int]]
    curve: list[CurveDetector]


@dataclass(frozen=True, eq=False)
class Detectors(Report):
    """The features that detect a position or a curve. `save` writes detectors.json, positions.png and curves.png.

    Attributes:
        model: The model's name.
        images: The number of images on which positions were measured.
        layers: The detectors of each block. The keys are block numbers as text, such as "6".
    """

    model: str
    images: int
    layers: dict[str, LayerDetectors]

    def view(self) -> list[Table | str]:
        rows = [
            [layer, _count_and_best(detectors.position), f"{detectors.coverage:.0%}", _count_and_best(detectors.curve)]
            for layer, detectors in self.layers.items()
        ]
        return [Table(["block", "position detectors", "patches covered", "curve detectors"], rows)]

    def _write(self, folder: Path) -> None:
        write_json(folder / "detectors.json", self)
        save_figure(position_figure(self.layers), folder / "positions.png")
        save_figure(curve_figure(self.layers, RADII), folder / "curves.png")


def _count_and_best(detectors: Sequence[PositionDetector | CurveDetector]) -> str:
    best = ", ".join(detector.id for detector in detectors[:2])
    return f"{len(detectors)} (best: {best})" if detectors else "0"
