"""`Study`: the result of `study_compact`, and its page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from vitscope.compact.study import StudyRun
from vitscope.compact.summary import StudySummary
from vitscope.data.tables import write_table
from vitscope.drawing.figures import COLOURS, data_uri, tidy
from vitscope.drawing.pages import render
from vitscope.drawing.tables import difference_cells, spread_text
from vitscope.metrics.catalogue import METRICS
from vitscope.runs.files import write_json, write_text
from vitscope.runs.results import Result, Table

FORMAT_VERSION = 1
_CSV_COLUMNS = ["data", "seed", "condition", "metric", "score", "accuracy", "balanced_accuracy", "macro_f1"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Study(Result, StudySummary):
    """The conditions compared over seeds and data sets: the fields of `StudySummary`, and what they rest on.

    shots:           training images for each class.
    seeds:           one for each pair of runs.
    recipe, paper:   how the models were trained, and whether that is the published protocol.
    map_images:      test images on which each run's heatmaps were scored.
    runs:            one for each data set, seed and condition.
    format_version:  of study.json.
    """

    shots: int
    seeds: list[int]
    recipe: dict[str, Any]
    paper: bool
    map_images: int
    runs: list[StudyRun]
    format_version: int = FORMAT_VERSION

    def view(self) -> list[Table | str]:
        conditions = next(iter(self.scores.values())).conditions
        rows = [[name, *map(spread_text, scores.conditions.values())] for name, scores in self.scores.items()]
        parts: list[Table | str] = [Table(["data", *conditions], rows)]
        if pooled := list(self.differences.values())[-1]:
            rows = [[pair, *difference_cells(difference)] for pair, difference in pooled.items()]
            parts.append(Table(["difference", "mean ± 95% interval", "ahead in", "p"], rows))
        return parts

    def _write(self, folder: Path) -> None:
        write_table(folder / "runs.csv", _CSV_COLUMNS, ([run[name] for name in _CSV_COLUMNS] for run in self.runs))
        write_json(folder / "study.json", self)
        write_text(folder / "report.html", _page(self))


def _page(study: Study) -> str:
    columns = {column.name: column for metric in METRICS.values() for column in metric.columns}
    return render(
        "compact/study.html",
        result=study,
        figure=data_uri(_scores_figure(study)),
        spread=spread_text,
        difference=difference_cells,
        columns=[columns[name] for name in (study.maps[0].scores if study.maps else ())],
    )


def _scores_figure(study: Study) -> Figure:
    """A panel for each data set, with a line for each seed."""
    sets = list(dict.fromkeys(run.data for run in study.runs))
    rows, columns = -(-len(sets) // 3), min(len(sets), 3)
    figure = Figure(figsize=(4 * columns, 3.2 * rows), dpi=110, layout="constrained")
    for place, name in enumerate(sets):
        axes = figure.add_subplot(rows, columns, place + 1)
        for seed in study.seeds:
            runs = [run for run in study.runs if (run.data, run.seed) == (name, seed)]
            points = [run.condition for run in runs], [run.score for run in runs]
            axes.plot(*points, marker="o", alpha=0.6, color=COLOURS[1])
        tidy(axes, name, "", study.scores[name].metric.replace("_", " "))
    return figure
