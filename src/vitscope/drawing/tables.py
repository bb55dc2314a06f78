"""Numbers and scores as the text of table cells, for the terminal and for pages."""

from collections.abc import Iterator
from typing import Any

from vitscope.runs.results import Table

_COLUMNS_AT_ONCE = 3  # more would not fit a terminal


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"


def score_text(score: dict[str, Any] | None) -> tuple[str, str]:
    """Return two texts: the mean ± its standard error, and the p-value of the paired test."""
    if score is None:
        return "undefined", ""
    error, p = score["standard_error"], score["p_value"]
    mean = number(score["mean"]) + ("" if error is None else f" ± {number(error)}")
    if p is None:
        return mean, ""
    return mean, "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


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


LEGEND = (
    "Mean ± standard error over images. p is a two-sided paired Wilcoxon test against the best method "
    "(for the best, against the second), not corrected for the number of tests."
)


EFFECTS = {"accuracy": "accuracy", "agreement": "agreement", "kl": "KL", "output_cosine": "output cosine"}


def effect_cells(row: dict[str, Any]) -> list[str]:
    """What a change did to a model's outputs, in the order of EFFECTS."""
    forms = {"accuracy": ".1%", "agreement": ".1%", "kl": ".4f", "output_cosine": ".3f"}
    return [format(row[name], form) for name, form in forms.items() if name in row]


def spread_text(row: dict[str, Any]) -> str:
    return f"{row['mean']:.3f}" + ("" if row["deviation"] is None else f" ± {row['deviation']:.3f}")


def difference_cells(row: dict[str, Any]) -> list[str]:
    """The mean with its 95% interval, the pairs won, and p."""
    interval, p = ("" if row[name] is None else f"{row[name]:.3f}" for name in ("interval", "p"))
    return [f"{row['mean']:+.3f}" + (interval and f" ± {interval}"), f"{row['wins']} of {row['pairs']}", p]
