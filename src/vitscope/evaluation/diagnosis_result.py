"""`Diagnosis`, and its figures of cancellation and amplification."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vitscope.drawing.figures import line_style, plain, save_figure, tidy
from vitscope.drawing.tables import number, ranking_tables
from vitscope.evaluation.diagnosis import CancellationMap, ModelDiagnosis, correlation
from vitscope.runs.files import make_folder, write_json
from vitscope.runs.records import Record
from vitscope.runs.results import Table, Viewable

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class DiagnosisSummary(Record):
    """What diagnosis.json holds.

    format_version:  of that file.
    models:          as in `Diagnosis`.
    correlation:     Pearson's r of C with A, "over_additions" and "over_models".
    """

    format_version: int
    models: list[ModelDiagnosis]
    correlation: dict[str, float | None]


@dataclass
class Diagnosis(Viewable):
    """How much the residual additions of some models cancel, and how much that amplifies relevance.

    models:  for each, C and A at every addition, their means, and the experiments' tables.
             A vision-language model has two entries.
    maps:    for each model, C on the patches of the first image.
    """

    models: list[ModelDiagnosis] = field(default_factory=list)
    maps: list[CancellationMap] = field(default_factory=list, repr=False)

    def summary(self) -> DiagnosisSummary:
        """All its numbers, as JSON."""
        additions = [addition for model in self.models for addition in model.additions]
        correlations = {"over_additions": correlation(additions), "over_models": correlation(self.models)}
        return DiagnosisSummary(FORMAT_VERSION, self.models, correlations)

    def view(self) -> list[Table | str]:
        """The means, and the table of each experiment."""
        rows = [[row.model, *map(number, (row.C, row.A, row.A_gamma, row.correlation))] for row in self.models]
        parts: list[Table | str] = [Table(["model", "mean C", "mean A", "with the γ rule", "r of C with A"], rows)]
        for over, r in self.summary().correlation.items():
            if len(self.maps) > 1 and r is not None:
                parts.append(f"Correlation of C with A {over.replace('_', ' ')}: {r:.3f}")
        for row in self.models:
            for name, experiment in row.experiments.items():
                parts += [f"--{name} on {row.model}:", *ranking_tables(experiment)]
        return parts

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write diagnosis.json, by-depth.png and cancellation-map.png.

        out: the folder for them.
        """
        folder = make_folder(out)
        write_json(folder / "diagnosis.json", self.summary())
        save_figure(depth_figure(self.models), folder / "by-depth.png")
        save_figure(cancellation_figure(self.maps), folder / "cancellation-map.png")


def depth_figure(models: Sequence[Mapping[str, Any]]) -> Figure:
    """C and A by depth, and A against C."""
    figure = Figure(figsize=(12, 3.9), dpi=120, layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for index, model in enumerate(models):
        c, a, ruled = ([row[name] for row in model["additions"]] for name in ("C", "A", "A_gamma"))
        depth = [row["depth"] for row in model["additions"]]
        colour = line_style(index)["color"]
        left.plot(depth, c, color=colour, marker=".", label=plain(model["model"]))
        middle.plot(depth, a, color=colour, marker=".")
        middle.plot(depth, ruled, color=colour, linestyle="--")
        right.scatter(c, a, color=colour, s=14)
    tidy(left, "Cancellation C", "blocks passed")
    tidy(middle, "Amplification A: plain, and γ rule (dashed)", "blocks passed")
    tidy(right, "Each addition, plain rule", "C", "A")
    for axes in (left, middle):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=min(len(models), 3), frameon=False)
    return figure


def cancellation_figure(rows: Sequence[CancellationMap]) -> Figure:
    """For each model: the image, and its patches' C in each part of the network."""
    columns = 1 + len(rows[0].thirds)
    figure = Figure(figsize=(2.9 * columns, 2.6 * len(rows)), dpi=120, layout="constrained")
    for panels, (name, image, maps) in zip(figure.subplots(len(rows), columns, squeeze=False), rows, strict=True):
        panels[0].imshow(image)
        panels[0].set_title(name[-34:], fontsize=9, parse_math=False)
        for axes, (title, values) in zip(panels[1:], maps.items(), strict=True):
            figure.colorbar(axes.imshow(values, cmap="viridis"), ax=axes, shrink=0.8)
            axes.set_title(f"C, {title}", fontsize=9)
        for axes in panels:
            axes.set_axis_off()
    return figure
