"""`Study`: the result of `study_compact`, and its page."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from vitscope.compact.leaks import leak_notes
from vitscope.compact.study_statistics import Difference, MethodScores, PooledExports, SetScores
from vitscope.compact.tables import difference_cells, spread_text
from vitscope.compact.verification_result import ExportComparison
from vitscope.data.tables import write_table
from vitscope.drawing.figures import COLOURS, data_uri, tidy
from vitscope.drawing.pages import render
from vitscope.metrics.catalogue import METRICS
from vitscope.runs.files import write_json, write_text
from vitscope.runs.records import Record, optional
from vitscope.runs.results import Report, Table

_CSV_COLUMNS = ["data", "seed", "condition", "metric", "score", "accuracy", "balanced_accuracy", "macro_f1"]


@dataclass(frozen=True, eq=False, kw_only=True)
class StudyRun(Record):
    """One trained model of a study. Its test scores come from its exported file, unless it is the baseline.

    Attributes:
        data: The name of the data set.
        seed: The seed.
        condition: The condition.
        leaks: The number of test images that were left out, as copies of a training image or as showing its case.
        alike: The classes whose test images are all near copies of training images, and were kept.
        metric: The name of the main score for this data set.
        score: The value of that score.
        accuracy: The share of test images that are classified correctly.
        balanced_accuracy: The mean recall of the classes.
        macro_f1: The mean F1 score of the classes.
        confusion: Counts of test images, indexed as `[true class][predicted class]`.
        export: The exported file compared with the trained network. The baseline has none.
        entropy: The entropy of the evidence in the last epoch, where 1 is a flat map. The baseline has none.
        conflicts: With RASO, the share of batches in which the two gradients conflicted.
        maps: For each heatmap method, the mean of each heatmap score.
    """

    data: str
    seed: int
    condition: str
    leaks: int
    alike: list[str]
    metric: str
    score: float
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    confusion: list[list[int]]
    export: ExportComparison | None = optional()
    entropy: float | None = optional()
    conflicts: float | None = optional()
    maps: dict[str, dict[str, float]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Study(Report):
    """The training conditions, compared over seeds and data sets.

    With several data sets, `scores` and `differences` also have an entry for all of them together, "all sets".

    Attributes:
        scores: For each data set, the test score of each condition.
        differences: For each data set, the paired differences between conditions, such as "raso − baseline".
        export: The exported files compared with the trained networks. None if only the baseline was trained.
        maps: The heatmap scores of the evidence and of the post-hoc methods.
        entropy: For each quantised condition, the mean entropy of the evidence, where 1 is a flat map.
        conflicts: For "raso", the mean share of batches in which the two gradients conflicted.
        shots: The number of training images per class.
        seeds: The seeds. Each condition has one run per seed and data set.
        recipe: The hyperparameters of training.
        paper: Whether those are the paper's protocol.
        map_images: The number of test images per run on which heatmaps were scored.
        runs: One entry for each data set, seed and condition.
    """

    scores: dict[str, SetScores]
    differences: dict[str, dict[str, Difference]]
    export: PooledExports | None
    maps: list[MethodScores]
    entropy: dict[str, float]
    conflicts: dict[str, float]
    shots: int
    seeds: list[int]
    recipe: dict[str, Any]
    paper: bool
    map_images: int
    runs: list[StudyRun]

    def view(self) -> list[Table | str]:
        conditions = next(iter(self.scores.values())).conditions
        rows = [[name, *map(spread_text, scores.conditions.values())] for name, scores in self.scores.items()]
        parts: list[Table | str] = [Table(["data", *conditions], rows)]
        if pooled := list(self.differences.values())[-1]:
            rows = [[pair, *difference_cells(difference)] for pair, difference in pooled.items()]
            parts.append(Table(["difference", "mean ± 95% interval", "ahead in", "p"], rows))
        return [*parts, *_leak_notes(self)]

    def _write(self, folder: Path) -> None:
        write_table(folder / "runs.csv", _CSV_COLUMNS, ([run[name] for name in _CSV_COLUMNS] for run in self.runs))
        write_json(folder / "study.json", self)
        write_text(folder / "report.html", _page(self))


def _leak_notes(study: Study) -> list[str]:
    """Those of each data set's run with the most leaks."""
    notes = []
    for name in dict.fromkeys(run.data for run in study.runs):
        run = max((run for run in study.runs if run.data == name), key=lambda run: (len(run.alike), run.leaks))
        notes += [f"{name}, at worst (seed {run.seed}): {note}" for note in leak_notes(run.leaks, run.alike)]
    return notes


def _page(study: Study) -> str:
    columns = {column.name: column for metric in METRICS.values() for column in metric.columns}
    return render(
        "compact/study.html",
        result=study,
        leaks=_leak_notes(study),
        figure=data_uri(_scores_figure(study)),
        spread=spread_text,
        difference=difference_cells,
        columns=[columns[name] for name in (study.maps[0].scores if study.maps else ())],
    )


def _scores_figure(study: Study) -> Figure:
    """Draw a panel for each data set, with a line for each seed."""
    sets = list(dict.fromkeys(run.data for run in study.runs))
    rows, columns = math.ceil(len(sets) / 3), min(len(sets), 3)
    figure = Figure(figsize=(4 * columns, 3.2 * rows), dpi=110, layout="constrained")
    for place, name in enumerate(sets):
        axes = figure.add_subplot(rows, columns, place + 1)
        for seed in study.seeds:
            runs = [run for run in study.runs if (run.data, run.seed) == (name, seed)]
            points = [run.condition for run in runs], [run.score for run in runs]
            axes.plot(*points, marker="o", alpha=0.6, color=COLOURS[1])
        tidy(axes, name, "", study.scores[name].metric.replace("_", " "))
    return figure
