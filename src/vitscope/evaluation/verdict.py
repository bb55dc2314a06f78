"""The verdict on which heatmap method is best, in words that claim only what the scores show.

A method wins a column if, in paired Wilcoxon tests, it beats every other method, and chance where that is known. The
column's p-value is the largest of those tests. Holm's method then corrects for the number of columns.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from vitscope.data.listing import counted
from vitscope.metrics.statistics import holm, paired_p

LEVEL = 0.05
CHANCE = "chance"
RULE = (
    "A score is highlighted only if it beats every other method, and chance where that is known, "
    f"at p < {LEVEL} after Holm's correction for the number of columns."
)
Scores = Mapping[str, float]  # by image, and higher is better


class Contest(NamedTuple):
    """One column: each method's scores, and the chance level on each image if that is known."""

    name: str
    methods: Mapping[str, Scores]
    chance: Scores | None


class Verdict(NamedTuple):
    """What an evaluation shows.

    Attributes:
        sentence: The verdict on all columns together.
        winners: The winning method of each column that has one.
        reasons: A sentence for each other column, on why it has no winner.
    """

    sentence: str
    winners: dict[str, str]
    reasons: list[str]


def judge(contests: Sequence[Contest], images: int) -> Verdict:
    leads = {contest.name: lead for contest in contests if (lead := _lead(contest))}
    if not leads:
        return Verdict("Cannot tell: these scores have nothing to be compared with. Add another --method.", {}, [])
    adjusted = holm([max(p_values.values()) for _, p_values in leads.values()])
    winners, reasons = {}, []
    for (column, (leader, p_values)), p in zip(leads.items(), adjusted, strict=True):
        if p < LEVEL:
            winners[column] = leader
        else:
            close = [rival for rival, value in p_values.items() if value >= min(LEVEL, max(p_values.values()))]
            reasons.append(f"On {column}, {leader} is not clearly better than {_listed(close, 'or')}.")
    is_alone = all(len(contest.methods) < 2 for contest in contests)
    return Verdict(_sentence(winners, list(leads), counted(images, "image"), is_alone), winners, reasons)


def _lead(contest: Contest) -> tuple[str, dict[str, float]] | None:
    """The method with the best mean, and its p-value against each rival."""
    scored = {method: scores for method, scores in contest.methods.items() if scores}
    if not scored:
        return None
    leader = max(scored, key=lambda method: fmean(scored[method].values()))
    ours = scored.pop(leader)
    rivals = scored | ({CHANCE: contest.chance} if contest.chance else {})
    return (leader, {rival: _p_ahead(ours, theirs) for rival, theirs in rivals.items()}) if rivals else None


def _p_ahead(ours: Scores, theirs: Scores) -> float:
    """The two-sided p-value if the signed ranks favour `ours`, and otherwise 1.

    One outlier can give a method the best mean although it loses on most images.
    """
    gaps = np.array([ours[image] - theirs[image] for image in ours if image in theirs])
    gaps = gaps[gaps != 0]
    p = paired_p(ours, theirs)
    return 1.0 if p is None or np.sign(gaps) @ rankdata(abs(gaps)) <= 0 else p


def _sentence(winners: Mapping[str, str], columns: Sequence[str], images: str, is_alone: bool) -> str:
    if not winners:
        return f"Cannot tell yet: on {images}, no method is clearly ahead."
    won = {method: [column for column in winners if winners[column] == method] for method in winners.values()}
    claim = "beats chance" if is_alone else "is the best of these"
    clauses = "; ".join(f"{method} {claim} on {_listed(its, 'and')}" for method, its in won.items())
    start = "It depends on the metric" if len(won) > 1 else f"On {images}"
    undecided = [column for column in columns if column not in winners]
    rest = f" Cannot tell yet on {_listed(undecided, 'or')}." if undecided else ""
    return f"{start}: {clauses}.{rest}"


def _listed(names: Sequence[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
