"""A study's runs as means and paired differences. Two runs are a pair if they share their data set and seed."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.stats import t

from vitscope.metrics.statistics import paired_p

Run = Mapping[str, Any]
PAIRS = ("adam", "baseline"), ("sum", "baseline"), ("raso", "baseline"), ("raso", "adam"), ("raso", "sum")
POOLED = "all sets"


def summarise(runs: Sequence[Run]) -> dict[str, Any]:
    sets = {name: [run for run in runs if run["data"] == name] for name in dict.fromkeys(run["data"] for run in runs)}
    if len(sets) > 1:
        sets[POOLED] = list(runs)
    conditions = list(dict.fromkeys(run["condition"] for run in runs))
    scores, differences = {}, {}
    for name, own in sets.items():
        by_condition = {condition: _values(own, condition, lambda run: run["score"]) for condition in conditions}
        metric = " and ".join(dict.fromkeys(run["metric"] for run in own))
        scores[name] = {"metric": metric, "conditions": {c: _spread(values) for c, values in by_condition.items()}}
        differences[name] = {
            f"{first} − {second}": _difference(by_condition[first], by_condition[second])
            for first, second in PAIRS
            if {first, second} <= by_condition.keys()
        }
    result = {"scores": scores, "differences": differences, "export": _export(runs), "maps": _maps(runs)}
    for name in ("entropy", "conflicts"):
        having = [run for run in runs if name in run]
        result[name] = {
            c: fmean(v) for c in conditions if (v := [run[name] for run in having if run["condition"] == c])
        }
    return result


def _values(runs: Sequence[Run], condition: str, read: Callable[[Run], float]) -> dict[str, float]:
    return {f"{run['data']} {run['seed']}": read(run) for run in runs if run["condition"] == condition}


def _spread(values: Mapping[str, float]) -> dict[str, Any]:
    return {"mean": fmean(values.values()), "deviation": stdev(values.values()) if len(values) > 1 else None}


def _difference(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, Any]:
    """The mean, half the width of its 95% t interval, and the two-sided Wilcoxon test."""
    gaps = {key: first[key] - second[key] for key in first}
    spread, count = _spread(gaps), len(gaps)
    interval = None if count < 2 else float(t.ppf(0.975, count - 1)) * spread["deviation"] / count**0.5
    wins = sum(gap > 0 for gap in gaps.values())
    return {"mean": spread["mean"], "interval": interval, "wins": wins, "pairs": count, "p": paired_p(first, second)}


def _export(runs: Sequence[Run]) -> dict[str, Any] | None:
    if not (exports := [run["export"] for run in runs if "export" in run]):
        return None
    images, changed = (sum(own[name] for own in exports) for name in ("images", "changed"))
    means = {
        name: fmean([own[name] for own in exports], [own["images"] for own in exports])
        for name in ("map_cosine", "rank_correlation", "top_overlap")
    }
    least = {name: min(own[name] for own in exports) for name in ("size_reduction", "integer_products")}
    return {"predictions": images, "changed": changed, "agreement": 1 - changed / images, **means, **least}


def _maps(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each method on each condition's models, against the evidence of the last condition."""
    found: dict[tuple[str, str], dict[str, dict[str, float]]] = {}
    for run in runs:
        for method, columns in run["maps"].items():
            for column, value in columns.items():
                own = found.setdefault((run["condition"], method), {}).setdefault(column, {})
                own[f"{run['data']} {run['seed']}"] = value
    reference = found.get((runs[-1]["condition"], "evidence"), {})
    return [
        {
            "condition": condition,
            "method": method,
            "scores": {
                name: _spread(own) | {"p": None if columns is reference else paired_p(own, reference.get(name, {}))}
                for name, own in columns.items()
            },
        }
        for (condition, method), columns in found.items()
    ]
