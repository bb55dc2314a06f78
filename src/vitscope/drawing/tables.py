"""Numbers and scores as the text of table cells, for the terminal and for pages."""

from typing import Any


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
