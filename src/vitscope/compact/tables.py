"""The scores of a study, as table cells."""

from typing import Any


def spread_text(row: dict[str, Any]) -> str:
    return f"{row['mean']:.3f}" + ("" if row["deviation"] is None else f" ± {row['deviation']:.3f}")


def difference_cells(row: dict[str, Any]) -> list[str]:
    """The mean with its 95% interval, the pairs won, and p."""
    interval, p = ("" if row[name] is None else f"{row[name]:.3f}" for name in ("interval", "p"))
    return [f"{row['mean']:+.3f}" + (interval and f" ± {interval}"), f"{row['wins']} of {row['pairs']}", p]
