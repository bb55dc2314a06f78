"""Means and paired differences over a study's runs. Two runs form a pair if they have the same data set and seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from scipy.stats import t

from vitscope.metrics.statistics import paired_p
from vitscope.runs.records import Record

Row = Mapping[str, Any]  # a StudyRun
COMPARED = ("adam", "baseline"), ("sum", "baseline"), ("raso", "baseline"), ("raso", "adam"), ("raso", "sum")
POOLED = "all sets"


@dataclass(frozen=True, eq=False)
class Spread(Record):
    """A score over several runs.

    Attributes:
        mean: The mean.
        deviation: The standard deviation, or None for a single run.
    """

    mean: float
    deviation: float | None


@dataclass(frozen=True, eq=False)
class MapScore(Spread):
    """A heatmap score over several runs, with its `mean` and `deviation`.

    Attributes:
        p: The p-value of a paired test against the evidence of the last condition. It is None for that evidence
            itself, and for a single run.
    """

    p: float | None


@dataclass(frozen=True, eq=False)
class SetScores(Record):
    """The test scores on one data set.

    Attributes:
        metric: The name of the main score for this data set.
        conditions: That score in each condition.
    """

    metric: str
    conditions: dict[str, Spread]


@dataclass(frozen=True, eq=False)
class Difference(Record):
    """One condition's score minus another's, over pairs of runs.

    Attributes:
        mean: The mean difference.
        interval: Half the width of the mean's 95% t interval, or None for a single pair.
        wins: The number of pairs in which the first condition scores higher.
        pairs: The number of pairs.
        p: The p-value of a two-sided Wilcoxon test, or None for a single pair.
    """

    mean: float
    interval: float | None
    wins: int
    pairs: int
    p: float | None


@dataclass(frozen=True, eq=False)
class PooledExports(Record):
    """All the exported files of a study, compared with their trained networks.

    Attributes:
        predictions: The number of predictions that were compared.
        changed: The number that differ.
        agreement: The share that are the same.
        map_cosine: The cosine similarity of the evidence maps, as a mean over all images.
        rank_correlation: Their rank correlation, likewise.
        top_overlap: The overlap of their top 10% of patches, likewise.
        size_reduction: The lowest size reduction of any file.
        integer_products: The lowest number of integer matrix products in any file.
    """

    predictions: int
    changed: int
    agreement: float
    map_cosine: float
    rank_correlation: float
    top_overlap: float
    size_reduction: float
    integer_products: int


@dataclass(frozen=True, eq=False)
class MethodScores(Record):
    """The scores of one heatmap method on the models of one condition.

    Attributes:
        condition: The condition's name.
        method: The method's name.
        scores: Each score, by name.
    """

    condition: str
    method: str
    scores: dict[str, MapScore]


def scores_by_set(runs: Sequence[Row]) -> dict[str, SetScores]:
    scores = {}
    for name, members in _by_set(runs).items():
        spreads = {condition: _spread(values) for condition, values in _scores_by_condition(members).items()}
        scores[name] = SetScores(" and ".join(_grouped(members, "metric")), spreads)
    return scores


def differences_by_set(runs: Sequence[Row]) -> dict[str, dict[str, Difference]]:
    differences = {}
    for name, members in _by_set(runs).items():
        scores = _scores_by_condition(members)
        differences[name] = {
            f"{first} − {second}": _difference(scores[first], scores[second])
            for first, second in COMPARED
            if first in scores and second in scores
        }
    return differences


def condition_means(runs: Sequence[Row], name: str) -> dict[str, float]:
    """Return the mean of the field `name` for each condition that has it."""
    groups = _grouped([run for run in runs if name in run], "condition")
    return {condition: fmean(run[name] for run in group) for condition, group in groups.items()}


def pooled_exports(runs: Sequence[Row]) -> PooledExports | None:
    if not (exports := [run["export"] for run in runs if "export" in run]):
        return None

    def column(name: str) -> list[Any]:
        return [export[name] for export in exports]

    images, changed = column("images"), sum(column("changed"))
    return PooledExports(
        predictions=sum(images),
        changed=changed,
        agreement=1 - changed / sum(images),
        map_cosine=fmean(column("map_cosine"), images),
        rank_correlation=fmean(column("rank_correlation"), images),
        top_overlap=fmean(column("top_overlap"), images),
        size_reduction=min(column("size_reduction")),
        integer_products=min(column("integer_products")),
    )


def heatmap_scores(runs: Sequence[Row]) -> list[MethodScores]:
    """Score each method on each condition's models, and test it against the evidence of the last condition."""
    table: dict[tuple[str, str], dict[str, dict[str, float]]] = {}
    for run in runs:
        for method, means in run["maps"].items():
            for name, value in means.items():
                table.setdefault((run["condition"], method), {}).setdefault(name, {})[_pair_key(run)] = value
    reference = table.get((runs[-1]["condition"], "evidence"), {})
    rows = []
    for (condition, method), columns in table.items():
        scores = {}
        for name, values in columns.items():
            p = None if columns is reference else paired_p(values, reference.get(name, {}))
            scores[name] = MapScore(**_spread(values), p=p)
        rows.append(MethodScores(condition, method, scores))
    return rows


def _by_set(runs: Sequence[Row]) -> dict[str, list[Row]]:
    """Group the runs by data set. If there are several sets, a last group holds all the runs."""
    sets = _grouped(runs, "data")
    return sets | {POOLED: list(runs)} if len(sets) > 1 else sets


def _scores_by_condition(runs: Sequence[Row]) -> dict[str, dict[str, float]]:
    groups = _grouped(runs, "condition")
    return {condition: {_pair_key(run): run["score"] for run in group} for condition, group in groups.items()}


def _grouped(runs: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for run in runs:
        groups.setdefault(run[key], []).append(run)
    return groups


def _pair_key(run: Row) -> str:
    return f"{run['data']} {run['seed']}"


def _spread(values: Mapping[str, float]) -> Spread:
    return Spread(fmean(values.values()), stdev(values.values()) if len(values) > 1 else None)


def _difference(first: Mapping[str, float], second: Mapping[str, float]) -> Difference:
    gaps = {key: first[key] - second[key] for key in first}
    spread, count = _spread(gaps), len(gaps)
    interval = None if spread.deviation is None else float(t.ppf(0.975, count - 1)) * spread.deviation / count**0.5
    wins = sum(gap > 0 for gap in gaps.values())
    return Difference(spread.mean, interval, wins, count, paired_p(first, second))
