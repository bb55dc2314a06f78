"""`Sweep`: the result of `sweep_features`."""

from dataclasses import dataclass
from pathlib import Path

from vitscope.drawing.figures import save_figure
from vitscope.drawing.tables import number
from vitscope.features.figures import sweep_figure
from vitscope.features.scaling_law import ScalingLaw
from vitscope.runs.files import write_json
from vitscope.runs.records import Record
from vitscope.runs.results import Report, Table


@dataclass(frozen=True, eq=False)
class SweepPoint(Record):
    """One autoencoder of the grid.

    Attributes:
        features: Its number of features.
        k: The number of active features on each token.
        fvu: The fraction of variance that it leaves unexplained on the held-out images.
    """

    features: int
    k: int
    fvu: float


@dataclass(frozen=True, eq=False)
class LayerSweep(Record):
    """The grid of one block.

    Attributes:
        runs: The autoencoders.
        law: The scaling law that fits them best, or None if they are too few.
    """

    runs: list[SweepPoint]
    law: ScalingLaw | None


@dataclass(frozen=True, eq=False)
class Sweep(Report):
    """How the error falls with the number of features and with k. `save` writes sweep.json and sweep.png.

    Attributes:
        model: The model's name.
        steps: The number of steps for which each autoencoder was trained.
        layers: The grid of each block. The keys are block numbers as text, such as "6".
    """

    model: str
    steps: int
    layers: dict[str, LayerSweep]

    def view(self) -> list[Table | str]:
        parts: list[Table | str] = []
        for layer, sweep in self.layers.items():
            rows = [[layer, str(point.features), str(point.k), number(point.fvu)] for point in sweep.runs]
            parts.append(Table(["block", "features", "k", "FVU"], rows))
            if sweep.law:
                parts.append(f"The scaling law fits every run to within {sweep.law.worst_error:.1%}.")
            else:
                parts.append("No scaling law was fitted. It needs at least seven runs, two sizes and two values of k.")
        return parts

    def _write(self, folder: Path) -> None:
        write_json(folder / "sweep.json", self)
        save_figure(sweep_figure(self.layers), folder / "sweep.png")
