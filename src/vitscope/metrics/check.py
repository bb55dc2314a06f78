"""The check under each picture, which is our own. It hides half of the patches, in five ways.

The halves are the most relevant (top) half, the least relevant (bottom) half, and three shifted copies of the top half.
A shifted copy has the heatmap's own shape, because a blob hides more of an object than as many scattered patches do.
"""

from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.runs.records import Record
from vitscope.targets.resolving import Target, Targets
from vitscope.tracing.geometry import patch_sums

Outcome = Literal["supported", "inconclusive", "contradicted"]

SHIFTS = 3
CLEARLY = 2  # times as large a drop; chosen with benchmarks/check_quality.py --half tuning
EARLIER_COPY = 0.95  # how much a control avoids an earlier one. Under 1, it never falls on the mask itself.
VERDICTS: dict[Outcome, str] = {  # from the best outcome to the worst
    "supported": "Supported: the score needs the relevant half.",
    "inconclusive": "Inconclusive: no drop is clearly the largest.",
    "contradicted": "Contradicted: it needs the other half more.",
}


@dataclass(frozen=True, eq=False)
class Check(Record):
    """The target's raw score with half of the patches hidden.

    Attributes:
        score: The score with nothing hidden.
        top_hidden: The score with the most relevant half hidden.
        bottom_hidden: The score with the least relevant half hidden.
        random_hidden: The mean score with the top half's shape hidden in three other places.
        random_deviation: The standard deviation of those three scores.
        lowest_shifted: The lowest of them.
        outcome: "supported" if hiding the top half lowers the score over twice as much as each of the other four does.
            "contradicted" if hiding the bottom half lowers it over twice as much as the top half does, and at least
            to `random_hidden`. Otherwise, or if the heatmap is constant, it is "inconclusive".
        beats_chance: Whether the outcome is "supported".
    """

    score: float
    top_hidden: float
    bottom_hidden: float
    random_hidden: float
    random_deviation: float
    lowest_shifted: float
    outcome: Outcome
    beats_chance: bool

    @property
    def lines(self) -> tuple[str, str]:
        """The scores, as two lines that fit under a panel."""
        return (
            f"Score {self.score:.3g}. Without the relevant half: {self.top_hidden:.3g}.",
            f"Without the other: {self.bottom_hidden:.3g}. Lowest control: {self.lowest_shifted:.3g}.",
        )

    @property
    def figures(self) -> str:
        """The scores, as one line."""
        return " ".join(self.lines)

    @property
    def verdict(self) -> str:
        """The outcome, as one sentence."""
        return VERDICTS[self.outcome]

    @property
    def is_warning(self) -> bool:
        """Whether the heatmap is contradicted."""
        return self.outcome == "contradicted"

    def __str__(self) -> str:
        return f"{self.figures} {self.verdict}"


class Checker(Hider):
    """Checks heatmaps of one image."""

    def __call__(self, relevance: Tensor, target: Target, score: float) -> Check:
        patches = patch_sums(relevance, self.model.structure.patch)
        ranks, half = self.ranks(patches), patches.numel() // 2
        top, bottom = ranks < half, ranks >= patches.numel() - half
        outputs = self.without_patches(torch.stack([top, bottom, *shifted_copies(top, patches)]))
        top_hidden, bottom_hidden, *controls = scores = Targets([target])(outputs).tolist()
        rounding = max(10 * torch.finfo(torch.float32).eps, torch.finfo(self.model.dtype).eps) * abs(score)
        outcome = outcome_of(score, scores, rounding) if patches.max() > patches.min() else "inconclusive"
        chance, deviation = fmean(controls), stdev(controls)
        return Check(
            score, top_hidden, bottom_hidden, chance, deviation, min(controls), outcome, outcome == "supported"
        )


def outcome_of(score: float, hidden: list[float], rounding: float) -> Outcome:
    """`hidden` has the scores without the top half, without the bottom half, and without each shifted copy."""
    top, bottom, *shifted = (score - each for each in hidden)
    if top > CLEARLY * max(bottom, *shifted, rounding):
        return "supported"
    if bottom > CLEARLY * max(top, rounding) and bottom >= fmean(shifted) - rounding:
        return "contradicted"
    return "inconclusive"


def shifted_copies(mask: Tensor, relevance: Tensor) -> list[Tensor]:
    """Shift a mask around the grid, wrapping at its edges, to where it overlaps least with itself and earlier copies.

    The copies also avoid the peaks of `relevance`. A small cue would otherwise be hidden by some of them too.
    """
    peaks = (relevance - relevance.median()).double().clamp_min(0).square()
    peaks = (peaks / peaks.sum()).nan_to_num()
    avoided, spectrum = mask + mask.sum() * peaks, torch.fft.fft2(mask.double()).conj()
    copies = []
    for _ in range(SHIFTS):
        overlaps = torch.fft.ifft2(torch.fft.fft2(avoided) * spectrum).real.round(decimals=6)  # for every shift
        copies.append(mask.roll(divmod(int(overlaps.argmin()), mask.shape[1]), (0, 1)))
        avoided += EARLIER_COPY * copies[-1]
    return copies
