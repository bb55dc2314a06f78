"""The check under each picture: does hiding the heatmap's top tenth lower the score more than a random tenth?"""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

import torch
from scipy.stats import t
from torch import Tensor

from vitscope.metrics.occlusion import Hider
from vitscope.runs.records import Record
from vitscope.targets.resolving import Target, Targets

HIDDEN = 0.1  # of the patches
DRAWS = 4  # random tenths
LEVEL = 0.05  # about how often a heatmap of noise passes


@dataclass(frozen=True, eq=False)
class Check(Record):
    """The target's raw score with a tenth of the patches hidden.

    Attributes:
        score: The score with nothing hidden.
        top_hidden: The score with the most relevant tenth hidden.
        random_hidden: The mean score over four random tenths.
        random_deviation: The standard deviation of those four scores.
        beats_chance: Whether `top_hidden` is below `score`, and below the score that 95% of random tenths would leave.
    """

    score: float
    top_hidden: float
    random_hidden: float
    random_deviation: float
    beats_chance: bool

    @property
    def figures(self) -> str:
        """The three scores, as one line that fits under a panel."""
        return f"Score {self.score:.3g}. Top 10% hidden: {self.top_hidden:.3g}. Random 10%: {self.random_hidden:.3g}."

    @property
    def verdict(self) -> str:
        """Whether the heatmap passed, as one sentence."""
        return "The heatmap beats chance." if self.beats_chance else "The heatmap did not clearly beat chance."

    def __str__(self) -> str:
        return f"{self.figures} {self.verdict}"


class Checker(Hider):
    """Checks heatmaps of one image. The passes with random tenths are made once, for all heatmaps and targets."""

    def __call__(self, relevance: Tensor, target: Target, score: float) -> Check:
        top_hidden = target(self._without_top([self.patch_ranks(relevance)])[0]).item()
        draws = Targets([target])(self._random_outputs).tolist()
        mean, deviation = fmean(draws), stdev(draws)
        # The lower end of Student's prediction interval for one more random tenth.
        limit = mean - t.ppf(1 - LEVEL, DRAWS - 1) * deviation * (1 + 1 / DRAWS) ** 0.5
        rounding = 10 * torch.finfo(torch.float32).eps * abs(score)
        return Check(score, top_hidden, mean, deviation, bool(top_hidden < min(limit, score) - rounding))

    @cached_property
    def _random_outputs(self) -> Tensor:
        grid = self.model.grid(self.pixels.shape)
        generator = torch.Generator().manual_seed(self.seed + 1)  # `seed` itself breaks ties in the heatmap
        return self._without_top(
            [torch.randperm(grid[0] * grid[1], generator=generator).view(grid) for _ in range(DRAWS)]
        )

    def _without_top(self, rankings: list[Tensor]) -> Tensor:
        count = max(round(HIDDEN * rankings[0].numel()), 1)
        return self.without_patches(torch.stack(rankings) < count)
