"""Means with standard errors, intervals of proportions, and paired tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.stats import binomtest, wilcoxon

from vitscope.runs.records import Record


@dataclass(frozen=True, eq=False)
class Summary(Record):
    """One method's result in one column of an evaluation.

    Attributes:
        mean: The mean score over the images.
        standard_error: The standard error of that mean. None with a single image.
        images: The number of images on which the score is defined.
        rank: 1 for the best method.
        p_value: From a paired Wilcoxon test against the best method. The best is tested against the second best.
    """

    mean: float
    standard_error: float | None
    images: int
    rank: int
    p_value: float | None


@lru_cache(4096)  # with many classes, the same counts recur
def wilson(hits: int, total: int) -> tuple[float, float]:
    """The 95% Wilson score interval of the proportion `hits` / `total`. With no trials it is (0, 1)."""
    if total == 0:
        return 0.0, 1.0
    low, high = binomtest(int(hits), int(total)).proportion_ci(method="wilson")
    return float(low), float(high)


@lru_cache(4096)
def mcnemar_p(gained: int, lost: int, alternative: str = "two-sided") -> float:
    """McNemar's exact test, from the pairs that only the second got right (`gained`) and only the first (`lost`).

    The `alternative` is "two-sided", "greater" (the second is better) or "less" (it is worse).
    """
    if gained + lost == 0:
        return 1.0
    return float(binomtest(int(gained), int(gained + lost), alternative=alternative).pvalue)


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values of a family of tests, adjusted for their number by Holm's method."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return [min(float(p), 1.0) for p in adjusted]


def paired_p(first: Mapping[str, float], second: Mapping[str, float]) -> float | None:
    """The two-sided Wilcoxon signed-rank test on the images that both sets of scores have."""
    differences = np.array([first[image] - second[image] for image in first if image in second])
    if len(differences) < 2:
        return None
    return float(wilcoxon(differences).pvalue) if differences.any() else 1.0


def summarise(scores: Mapping[str, Mapping[str, float]], higher_is_better: bool) -> dict[str, Summary]:
    """From method -> image -> score to a summary for each method that has scores, best first."""
    values = {method: np.array(list(by_image.values())) for method, by_image in scores.items() if by_image}
    order = sorted(values, key=lambda method: values[method].mean(), reverse=higher_is_better)
    summaries = {}
    for position, method in enumerate(order):
        sample = values[method]
        rivals = order[:1] if position else order[1:2]
        summaries[method] = Summary(
            mean=float(sample.mean()),
            standard_error=float(sample.std(ddof=1) / len(sample) ** 0.5) if len(sample) > 1 else None,
            images=len(sample),
            rank=1 + [values[other].mean() for other in order].index(sample.mean()),
            p_value=paired_p(scores[method], scores[rivals[0]]) if rivals else None,
        )
    return summaries
