"""`Evaluation`, and its page: the table, the occlusion curves, and each method's best and worst images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vitscope.data.example import Example
from vitscope.data.synsets import short
from vitscope.data.tables import write_table
from vitscope.drawing import tables
from vitscope.drawing.figures import data_uri, line_style, plain, tidy
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render
from vitscope.errors import InputError
from vitscope.evaluation.harness import Scored
from vitscope.evaluation.summary import ColumnSummary, EvaluationSummary, MethodSummary
from vitscope.evaluation.verdict import RULE, Contest, Verdict, judge
from vitscope.metrics.catalogue import METRICS, Column
from vitscope.metrics.statistics import Summary, summarise
from vitscope.models.model import Model
from vitscope.runs.files import write_json, write_text
from vitscope.runs.results import Table, Viewable

FORMAT_VERSION = 1
SHOWN = 3  # best and worst images for each method
Curves = Mapping[str, Sequence[float]]


class Shown(NamedTuple):
    name: str
    target: str
    score: float
    image: Image.Image
    patches: Sequence[Sequence[int]]


def check_replaceable(folder: Path) -> None:
    if (path := folder / "scores.csv").is_file() and not path.read_bytes().startswith(b"image,method,target,"):
        raise InputError(f"{path} is not from vitscope, and would be overwritten. Choose another --out.")


@dataclass
class Evaluation(Viewable):
    """The scores of several heatmap methods.

    model:     the model that the targets were read from.
    examples:  the images.
    metrics:   their names.
    methods:   their names.
    steps:     the number of occlusion steps.
    scored:    a row for each image and method.
    """

    model: Model
    examples: list[Example] = field(repr=False)
    metrics: list[str]
    methods: list[str]
    steps: int
    scored: list[Scored] = field(default_factory=list, repr=False)

    @property
    def columns(self) -> list[Column]:
        """Those of all the metrics."""
        return [column for name in self.metrics for column in METRICS[name].columns]

    def scores(self, column: str, method: str) -> dict[str, Any]:
        """By image name. An image for which the score is undefined, as when the crop loses its object, is left out.

        column: the name of one of `columns`, or "seconds", "patches" or "curves".
        method: one of `methods`.
        """
        return {
            row.example.name: row.values[column] for row in self.scored if row.method == method and column in row.values
        }

    def ranking(self, column: str) -> dict[str, Summary]:
        """Each method's mean, standard error and Wilcoxon p-value, best first.

        column: the name of one of `columns`.
        """
        higher = {known.name: known.higher_is_better for known in self.columns}[column]
        return summarise({method: self.scores(column, method) for method in self.methods}, higher)

    def chance(self, column: Column) -> float | None:
        """What a map of noise would score on these images, if that is known.

        column: one of `columns`.
        """
        if isinstance(column.chance, str):
            values = self.scores(column.chance, self.methods[0]).values()
            return fmean(values) if values else None
        return column.chance

    def seconds(self, method: str) -> float:
        """The median time for one heatmap.

        method: one of `methods`.
        """
        return median(self.scores("seconds", method).values())

    def summary(self) -> EvaluationSummary:
        """Everything in the table, as JSON. Methods are in the order of their mean rank over the metrics."""
        rankings = {column.name: self.ranking(column.name) for column in self.columns}
        leading = [rankings[METRICS[name].columns[0].name] for name in self.metrics]
        order = sorted(self.methods, key=lambda method: [sum(r[method].rank for r in leading if method in r)])
        return EvaluationSummary(
            format_version=FORMAT_VERSION,
            model=self.model.name,
            preprocess=str(self.model.preprocess),
            images=len(self.examples),
            steps=self.steps,
            columns={
                column.name: ColumnSummary(column.meaning, column.higher_is_better, self.chance(column))
                for column in self.columns
            },
            methods={
                method: MethodSummary(
                    seconds=self.seconds(method),
                    scores={name: ranking[method] for name, ranking in rankings.items() if method in ranking},
                )
                for method in order
            },
        )

    def verdict(self) -> Verdict:
        """Which method is clearly the best, if these images can tell."""
        return judge([self._contest(column) for column in self.columns], len(self.examples))

    def view(self) -> list[Table | str]:
        """The ranked table, and the verdict."""
        return [*tables.ranking_tables(self.summary()), tables.LEGEND, self.verdict().sentence]

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write scores.csv, summary.json and report.html.

        out: the folder for them.
        """
        folder, names = Path(out).expanduser(), [column.name for column in self.columns]
        check_replaceable(folder)
        rows = (
            [row.example.name, row.method, row.target, *(row.values.get(name, "") for name in (*names, "seconds"))]
            for row in self.scored
        )
        write_table(folder / "scores.csv", ["image", "method", "target", *names, "seconds"], rows)
        summary = self.summary()
        write_json(folder / "summary.json", summary)
        ranked_by = next((column for column in self.columns if self.ranking(column.name)), self.columns[0])
        curves = {method: list(self.scores("curves", method).values()) for method in summary.methods}
        examples = {method: self._extremes(method, ranked_by) for method in summary.methods}
        write_text(folder / "report.html", evaluation_page(summary, self.verdict(), curves, ranked_by.name, examples))

    def _contest(self, column: Column) -> Contest:
        def signed(scores: Mapping[str, float]) -> dict[str, float]:
            return {image: score if column.higher_is_better else -score for image, score in scores.items()}

        chance: dict[str, float] = {}
        if isinstance(column.chance, str):
            chance = self.scores(column.chance, self.methods[0])
        elif column.chance is not None:
            chance = {example.name: column.chance for example in self.examples}
        methods = {method: signed(self.scores(column.name, method)) for method in self.methods}
        return Contest(column.name, methods, signed(chance) or None)

    def _extremes(self, method: str, column: Column) -> dict[str, list[Shown]]:
        rows = [row for row in self.scored if row.method == method and column.name in row.values]
        rows.sort(key=lambda row: row.values[column.name], reverse=column.higher_is_better)
        best = min(SHOWN, (len(rows) + 1) // 2)

        def shown(row: Scored) -> Shown:
            image = self.model.preprocess.restore(row.example.read(self.model.preprocess).pixels)
            return Shown(row.example.name, short(row.target), row.values[column.name], image, row.values["patches"])

        return {"Best": [shown(row) for row in rows[:best]], "Worst": [shown(row) for row in rows[best:][::-1][:SHOWN]]}


def evaluation_page(
    summary: dict[str, Any],
    verdict: Verdict,
    curves: Mapping[str, Sequence[Curves]],
    ranked_by: str,
    examples: Mapping[str, Mapping[str, Sequence[Shown]]],
) -> str:
    def thumbnail(shown: Shown) -> str:
        return data_uri(overlay(shown.image, np.array(shown.patches, dtype=np.float32)))

    plot = data_uri(_curves_figure(curves)) if any(curves.values()) else None
    return render(
        "evaluation/evaluation.html",
        summary=summary,
        verdict=verdict,
        rule=RULE,
        plot=plot,
        ranked_by=ranked_by,
        examples=examples,
        thumbnail=thumbnail,
        tables=tables,
    )


def _curves_figure(curves: Mapping[str, Sequence[Curves]]) -> Figure:
    figure = Figure(figsize=(10.5, 3.8), dpi=120, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = {
        "most_first": "Most relevant hidden first: lower is better",
        "least_first": "Least relevant hidden first: higher is better",
    }
    for axes, (order, title) in zip(panels, titles.items(), strict=True):
        for index, (method, by_image) in enumerate(curves.items()):
            fractions = by_image[0]["fractions"]
            mean = np.mean([np.interp(fractions, curve["fractions"], curve[order]) for curve in by_image], axis=0)
            axes.plot(fractions, mean, marker=".", label=plain(method), **line_style(index))
        tidy(axes, title, "share of patches hidden", "mean target logit" if axes is panels[0] else "")
    panels[1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
