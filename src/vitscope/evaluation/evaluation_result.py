"""`Evaluation`: the result of `vitscope.evaluate`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from vitscope.data.example import Example
from vitscope.data.synsets import short
from vitscope.data.tables import write_table
from vitscope.evaluation import tables
from vitscope.evaluation.evaluation_page import Thumbnail, evaluation_page
from vitscope.evaluation.verdict import Contest, Verdict, judge
from vitscope.metrics.catalogue import METRICS, Column
from vitscope.metrics.statistics import Summary, summarise
from vitscope.models.model import Model
from vitscope.runs.files import write_json, write_text
from vitscope.runs.records import Record
from vitscope.runs.results import Report, Table

SHOWN = 3  # the number of best images, and of worst images, that the page shows for each method


class Scored(NamedTuple):
    """One method on one image. `values` holds the score of each column, and `seconds`, `patches` and `curves`."""

    example: Example
    method: str
    target: str
    values: dict[str, Any]


@dataclass(frozen=True, eq=False)
class TableColumn(Record):
    """One column of the ranked table.

    Attributes:
        meaning: What it measures, in one line.
        higher_is_better: Whether a higher score is a better one.
        chance: What a heatmap of noise would score, if that is known.
    """

    meaning: str
    higher_is_better: bool
    chance: float | None


@dataclass(frozen=True, eq=False)
class TableRow(Record):
    """One method's row of the ranked table.

    Attributes:
        seconds: The median time for one heatmap.
        scores: The method's result in each column. A column that is undefined on every image is left out.
    """

    seconds: float
    scores: dict[str, Summary]


@dataclass(frozen=True, eq=False)
class Evaluation(Report):
    """The scores of several heatmap methods on a set of images.

    `save` writes scores.csv, summary.json and report.html. Indexing gives the content of summary.json, as in
    `result["methods"]["reslrp"]["scores"]["srg"]["mean"]`.

    Attributes:
        model: The model that gave the targets' scores.
        examples: The images.
        metrics: The names of the metrics.
        methods: The names of the methods.
        steps: The number of occlusion steps.
        scored: A row for each image and method.
        fill: What replaced the hidden patches: "mean", "blur" or "donor". None if no metric has a fill.
        measuring: The methods that chose their heatmaps by hiding patches, with another fill.
    """

    model: Model
    examples: list[Example] = field(repr=False)
    metrics: list[str]
    methods: list[str]
    steps: int
    scored: list[Scored] = field(repr=False)
    fill: str | None
    measuring: list[str]

    @property
    def columns(self) -> list[Column]:
        """The columns of all the metrics. Each has a `name`, a `meaning` and `higher_is_better`."""
        return [column for name in self.metrics for column in METRICS[name].columns]

    def scores(self, column: str, method: str) -> dict[str, Any]:
        """Look up one method's score on each image.

        Args:
            column: The name of one of `columns`, or "seconds", "patches" or "curves".
            method: One of `methods`.

        Returns:
            The scores by image name. An image is left out if its score is undefined, for example because the crop
            removed its object.
        """
        return {
            row.example.name: row.values[column] for row in self.scored if row.method == method and column in row.values
        }

    def ranking(self, column: str) -> dict[str, Summary]:
        """Rank the methods by one column.

        Args:
            column: The name of one of `columns`.

        Returns:
            Each method's `mean`, `standard_error`, `images`, `rank` and Wilcoxon `p_value`, with the best method first.
        """
        return dict(self._rankings[column])

    def chance(self, column: Column) -> float | None:
        """Look up the chance level of a column.

        Args:
            column: One of `columns`.

        Returns:
            What a heatmap of noise would score on these images, or None if that is not known.
        """
        if isinstance(column.chance, str):
            values = self.scores(column.chance, self.methods[0]).values()
            return fmean(values) if values else None
        return column.chance

    def seconds(self, method: str) -> float:
        """Look up the speed of a method.

        Args:
            method: One of `methods`.

        Returns:
            The median time for one heatmap, in seconds.
        """
        return median(self.scores("seconds", method).values())

    def summary(self) -> dict[str, Any]:
        """Return the ranked table as summary.json holds it. Methods are ordered by their mean rank over the metrics."""
        main_rankings = [self._rankings[METRICS[name].columns[0].name] for name in self.metrics]

        def total_rank(method: str) -> int:
            return sum(ranking[method].rank for ranking in main_rankings if method in ranking)

        def row(method: str) -> TableRow:
            scores = {name: ranking[method] for name, ranking in self._rankings.items() if method in ranking}
            return TableRow(self.seconds(method), scores)

        return {
            "format_version": self.format_version,
            "model": self.model.name,
            "preprocess": str(self.model.preprocess),
            "images": len(self.examples),
            "steps": self.steps,
            "fill": self.fill,
            "measuring": self.measuring,
            "columns": {
                column.name: TableColumn(column.meaning, column.higher_is_better, self.chance(column))
                for column in self.columns
            },
            "methods": {method: row(method) for method in sorted(self.methods, key=total_rank)},
        }

    def verdict(self) -> Verdict:
        """Return which method is clearly the best in each column, as far as these images can tell."""
        return judge([self._contest(column) for column in self.columns], len(self.examples))

    def view(self) -> list[Table | str]:
        """Return the ranked table and the verdict."""
        return [*tables.ranking_tables(self), tables.LEGEND, *tables.about_fill(self), self.verdict().sentence]

    def _write(self, folder: Path) -> None:
        names = [*(column.name for column in self.columns), "seconds"]
        rows = (
            [row.example.name, row.method, row.target, *(row.values.get(name, "") for name in names)]
            for row in self.scored
        )
        write_table(folder / "scores.csv", ["image", "method", "target", *names], rows)
        write_json(folder / "summary.json", self)

        ranked_by = next((column for column in self.columns if self._rankings[column.name]), self.columns[0])
        curves = {method: list(self.scores("curves", method).values()) for method in self["methods"]}
        examples = {method: self._best_and_worst(method, ranked_by) for method in self["methods"]}
        page = evaluation_page(dict(self), self.verdict(), curves, ranked_by.name, examples)
        write_text(folder / "report.html", page)

    @cached_property
    def _rankings(self) -> dict[str, dict[str, Summary]]:
        return {
            column.name: summarise(
                {method: self.scores(column.name, method) for method in self.methods}, column.higher_is_better
            )
            for column in self.columns
        }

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

    def _best_and_worst(self, method: str, column: Column) -> dict[str, list[Thumbnail]]:
        def thumbnail(row: Scored) -> Thumbnail:
            image = self.model.preprocess.restore(row.example.read(self.model.preprocess).pixels)
            return Thumbnail(row.example.name, short(row.target), row.values[column.name], image, row.values["patches"])

        rows = [row for row in self.scored if row.method == method and column.name in row.values]
        rows.sort(key=lambda row: row.values[column.name], reverse=column.higher_is_better)
        count = min(SHOWN, (len(rows) + 1) // 2)
        best, worst = rows[:count], rows[count:][::-1][:SHOWN]
        return {"Best": [thumbnail(row) for row in best], "Worst": [thumbnail(row) for row in worst]}
