"""The ranked table of an evaluation, as text for the terminal and the page alike."""

from typing import Any


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"


def score_text(score: dict[str, Any] | None) -> tuple[str, str]:
    """(mean ± standard error, the paired test's p-value)."""
    if score is None:
        return "undefined", ""
    error, p = score["standard_error"], score["p_value"]
    test = "" if p is None else "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
    return number(score["mean"]) + ("" if error is None else f" ± {number(error)}"), test


def heading(name: str, column: dict[str, Any]) -> str:
    return f"{name} {'↑' if column['higher_is_better'] else '↓'}"


LEGEND = (
    "Mean ± standard error over images. p is a two-sided paired Wilcoxon test against the best method "
    "(for the best, against the second), not corrected for the number of tests."
)


EFFECTS = {"accuracy": "accuracy", "agreement": "agreement", "kl": "KL", "output_cosine": "output cosine"}


def effect_cells(row: dict[str, Any]) -> list[str]:
    """What a change did to a model's outputs, in the order of EFFECTS."""
    forms = {"accuracy": ".1%", "agreement": ".1%", "kl": ".4f", "output_cosine": ".3f"}
    return [format(row[name], form) for name, form in forms.items() if name in row]


def spread_text(own: dict[str, Any]) -> str:
    return f"{own['mean']:.3f}" + ("" if own["deviation"] is None else f" ± {own['deviation']:.3f}")


def difference_cells(own: dict[str, Any]) -> list[str]:
    """The mean with its 95% interval, the pairs won, and p."""
    interval, p = ("" if own[name] is None else f"{own[name]:.3f}" for name in ("interval", "p"))
    return [f"{own['mean']:+.3f}" + (interval and f" ± {interval}"), f"{own['wins']} of {own['pairs']}", p]
