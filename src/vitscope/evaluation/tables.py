"""The ranked table of an evaluation, as text for the terminal and for the page."""

from collections.abc import Iterator
from typing import Any

from vitscope.drawing.tables import number, score_text
from vitscope.evaluation.config import FILLS
from vitscope.metrics.catalogue import METRICS, WITH_FILL
from vitscope.runs.results import Table

_COLUMNS_AT_ONCE = 3  # more would not fit a terminal


def heading(name: str, column: dict[str, Any]) -> str:
    return f"{name} {'↑' if column['higher_is_better'] else '↓'}"


def ranking_tables(summary: dict[str, Any]) -> Iterator[Table]:
    """An evaluation's summary, a few columns at a time."""
    columns = list(summary["columns"].items())
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        shown = dict(columns[start : start + _COLUMNS_AT_ONCE])
        rows = [
            [method, *("  ".join(score_text(row["scores"].get(name))) for name in shown), f"{row['seconds']:.2f}"]
            for method, row in summary["methods"].items()
        ]
        chance = ["chance", *(number(column["chance"]) for column in shown.values()), ""]
        header = ["method", *(heading(*column) for column in shown.items()), "s/image"]
        yield Table(header, [*rows, chance] if any(chance[1:]) else rows)


def about_fill(summary: dict[str, Any]) -> Iterator[str]:
    """Yield what replaced the hidden patches, if any were hidden."""
    if summary["fill"]:
        filled = [name for name, metric in METRICS.items() if metric.measure in WITH_FILL]
        columns = ", ".join(name for name in filled if name in summary["columns"])
        yield f"For {columns}, hidden patches were replaced by {FILLS[summary['fill']]}."
        for method in summary["measuring"]:
            yield f"{method} chooses its heatmap with the mean colour as fill, so all methods got this other fill."


LEGEND = (
    "Mean ± standard error over images. p is a two-sided paired Wilcoxon test against the best method "
    "(for the best, against the second), not corrected for the number of tests."
)
