"""`Diagnosis`: the result of `vitscope.diagnose`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vitscope.drawing.figures import save_figure
from vitscope.drawing.tables import number
from vitscope.evaluation.diagnosis_figures import CancellationMap, cancellation_figure, depth_figure
from vitscope.evaluation.tables import ranking_tables
from vitscope.runs.files import write_json
from vitscope.runs.records import Record
from vitscope.runs.results import Report, Table


@dataclass(frozen=True, eq=False)
class AdditionDiagnosis(Record):
    """The measurements at one residual addition.

    Attributes:
        block: Its block, or None in a pooling head.
        depth: The number of blocks passed, including a fraction of the current block.
        C: The cancellation.
        A: The amplification of relevance under AttnLRP.
        A_gamma: The amplification of relevance under ResLRP.
    """

    block: int | None
    depth: float
    C: float
    A: float
    A_gamma: float


@dataclass(frozen=True, eq=False)
class ModelDiagnosis(Record):
    """The measurements of one model, or of the vision tower or the language model of a vision-language model.

    Attributes:
        model: Its name.
        images: The number of images that were measured.
        C: The mean cancellation over its additions.
        A: The mean amplification under AttnLRP.
        A_gamma: The mean amplification under ResLRP.
        correlation: Pearson's r between C and A over its additions.
        additions: Each addition, in the order of the forward pass.
        experiments: For each experiment that was run, the `summary()` of its `Evaluation`.
    """

    model: str
    images: int
    C: float
    A: float
    A_gamma: float
    correlation: float | None
    additions: list[AdditionDiagnosis]
    experiments: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Diagnosis(Report):
    """How much the residual additions of some models cancel, and how much that amplifies relevance.

    `save` writes diagnosis.json, by-depth.png and cancellation-map.png.

    Attributes:
        models: For each model, C and A at every addition, their means, and the tables of the experiments. A
            vision-language model has two entries.
        maps: For each model, C at the patches of the first image.
    """

    models: list[ModelDiagnosis]
    maps: list[CancellationMap] = field(repr=False)

    @property
    def correlation(self) -> dict[str, float | None]:
        """Pearson's r between C and A, "over_additions" and "over_models". Each needs three points or more."""
        additions = [addition for model in self.models for addition in model.additions]
        return {"over_additions": correlation(additions), "over_models": correlation(self.models)}

    def summary(self) -> dict[str, Any]:
        """Return all the numbers, as diagnosis.json holds them."""
        return {"format_version": self.format_version, "models": self.models, "correlation": self.correlation}

    def view(self) -> list[Table | str]:
        """Return a table of the means, and the table of each experiment."""
        header = ["model", "mean C", "mean A", "mean A with the γ rule", "correlation of C with A"]
        rows = [[row.model, *map(number, (row.C, row.A, row.A_gamma, row.correlation))] for row in self.models]
        parts: list[Table | str] = [Table(header, rows)]
        for over, r in self.correlation.items():
            if len(self.maps) > 1 and r is not None:
                parts.append(f"Correlation of C with A {over.replace('_', ' ')}: {r:.3f}")
        for row in self.models:
            for name, experiment in row.experiments.items():
                parts += [f"--{name} on {row.model}:", *ranking_tables(experiment)]
        return parts

    def _write(self, folder: Path) -> None:
        write_json(folder / "diagnosis.json", self)
        save_figure(depth_figure(self.models), folder / "by-depth.png")
        save_figure(cancellation_figure(self.maps), folder / "cancellation-map.png")


def correlation(rows: Sequence[AdditionDiagnosis | ModelDiagnosis]) -> float | None:
    """Pearson's r between C and A. Two points always lie on a line, so it needs at least three."""
    values = np.array([[row.C, row.A] for row in rows])
    return float(np.corrcoef(values.T)[0, 1]) if len(rows) > 2 and values.std(axis=0).all() else None
