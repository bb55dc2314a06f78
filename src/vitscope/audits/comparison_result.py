"""`Comparison`: the result of `vitscope.compare` and of `vitscope.compare_models`, and its page."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from PIL import Image, ImageOps

from vitscope.audits import comparison_text as text
from vitscope.audits.comparison import Difference, Heatmap, ModelComparison, Outcome
from vitscope.drawing.figures import data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render
from vitscope.drawing.tables import number
from vitscope.runs.files import write_json, write_text
from vitscope.runs.results import Result, Table

FORMAT_VERSION = 1
REPORT, PAGE = "report.json", "comparison.html"
_SIDE = 224


class Breakdown(NamedTuple):
    """A table by class or by group. With many `rows`, the `notable` ones come first."""

    title: str
    plural: str
    rows: list[text.Row]
    notable: list[text.Row]


class Card(NamedTuple):
    """An image on which the models differ: the photo and each model's heatmap, as data URIs."""

    difference: Difference
    photo: str
    before: str
    after: str


@dataclass(frozen=True, eq=False)
class Comparison(Result, ModelComparison):
    """Two models on the same images: the fields of `ModelComparison`, and the verdict.

    `save` writes comparison.html and comparison.json; or, for the result of `compare_models`, report.json.

    verdict:  one sentence in plain words.
    """

    verdict: str = field(kw_only=True)
    _page: bool = field(kw_only=True, repr=False)

    @classmethod
    def of(cls, compared: ModelComparison, page: bool = True) -> Self:
        """From what `audits.comparison` measured. Without `page`, it saves itself as report.json."""
        measured = {entry.name: getattr(compared, entry.name) for entry in fields(ModelComparison)}
        return cls(**measured, verdict=text.verdict(compared), _page=page)

    def findings(self) -> list[str]:
        """The figures behind the verdict, as sentences."""
        return text.findings(self)

    def harm(self) -> str | None:
        """Which classes and groups got worse, in words; None if none did."""
        return text.harm(self)

    def overall_rows(self) -> list[text.Row]:
        return text.overall_rows(self)

    def breakdowns(self) -> list[Breakdown]:
        tables = ("By class", "classes", text.class_rows(self)), ("By class and group", "groups", text.group_rows(self))
        return [Breakdown(title, plural, rows, text.notable(rows)) for title, plural, rows in tables if rows]

    def cards(self, outcome: Outcome) -> list[Card]:
        return [
            Card(difference, data_uri(_small(before.photo)), _drawn(before), _drawn(after))
            for difference, before, after in self._explained
            if difference.outcome == outcome
        ]

    def tables(self) -> list[Table | str]:
        """The accuracies with their intervals, for the terminal and the notebook."""
        if self.before is None or self.after is None:
            return []
        rows = [row.cells() for row in self.overall_rows()]
        for name in ("mean_over_groups", "roc_auc", "average_precision"):
            if name in self.before:
                form = "{:.1%}".format if name == "mean_over_groups" else number
                rows.append([name.replace("_", " "), "", form(self.before[name]), form(self.after[name]), "", ""])
        notes = []
        for breakdown in self.breakdowns():
            rows += [row.cells() for row in breakdown.notable]
            if len(breakdown.notable) < len(breakdown.rows):
                notes.append(f"Of {len(breakdown.rows):,} {breakdown.plural}, only those that changed most are listed.")
        return [Table(["", "images", "before (95% interval)", "after (95% interval)", "points", "p"], rows), *notes]

    def view(self) -> list[Table | str]:
        return [self.verdict, *self.tables(), *self.findings(), *filter(None, [self.harm()])]

    def _write(self, folder: Path) -> None:
        if self._page:
            write_text(folder / PAGE, render(f"audits/{PAGE}", result=self))
        write_report(folder, self, "comparison.json" if self._page else REPORT)


def write_report(folder: Path, report: dict[str, Any], name: str = REPORT) -> None:
    write_json(folder / name, {"format_version": FORMAT_VERSION, **report})


def _small(photo: Image.Image) -> Image.Image:
    return ImageOps.contain(photo, (_SIDE, _SIDE))


def _drawn(heatmap: Heatmap) -> str:
    return data_uri(overlay(_small(heatmap.photo), heatmap.relevance))
