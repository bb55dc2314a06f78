"""Faithfulness: does the model's output follow the heatmap when parts of the image are hidden?"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.models.model import Model
from vitscope.models.precision import lowered
from vitscope.targets.resolving import Target, Targets

MOST_ROUNDING = 0.01  # of the range of the scores along both curves


class Curves(NamedTuple):
    """The target's score by the fraction hidden, when the most or the least relevant patches are hidden first."""

    fractions: np.ndarray
    most_first: np.ndarray
    least_first: np.ndarray
    most_first_probability: np.ndarray
    least_first_probability: np.ndarray

    @property
    def srg(self) -> float:
        """Symmetric relevance gain (Blücher et al., arXiv 2401.06654): the area between the two curves of scores."""
        return float(np.trapezoid(self.least_first - self.most_first, self.fractions))

    @property
    def deletion(self) -> float:
        return float(np.trapezoid(self.most_first_probability, self.fractions))

    @property
    def insertion(self) -> float:
        """Showing the most relevant patches first gives the curve of hiding the least relevant first, reversed."""
        return float(np.trapezoid(self.least_first_probability, self.fractions))


class Occluder(Hider):
    """Scores heatmaps of one image and target. The passes that do not depend on the heatmap are made once."""

    def __init__(
        self,
        model: Model,
        pixels: Tensor,
        outputs: Tensor,
        target: Target,
        batch_size: int = 8,
        seed: int = 0,
        fill: Tensor | None = None,
    ) -> None:
        super().__init__(model, pixels, batch_size, seed, fill)
        self.outputs, self.target = outputs, target
        self._blank: Tensor | None = None

    def curves(self, relevance: Tensor, steps: int) -> Curves:
        ranks = self.patch_ranks(relevance)
        patches = ranks.numel()
        counts = torch.linspace(0, patches, min(steps, patches) + 1).round()
        inner = counts[1:-1].view(-1, 1, 1)
        if self._blank is None:
            self._blank = self.without_patches(torch.ones_like(ranks, dtype=torch.bool)[None])
        middle = self._along_curves(torch.cat([ranks < inner, ranks >= patches - inner]), self._blank).chunk(2)
        most, least = (torch.cat([self.outputs[None], half, self._blank]) for half in middle)
        return Curves(
            fractions=(counts / patches).numpy(),
            most_first=self._scores(most),
            least_first=self._scores(least),
            most_first_probability=self._confidence(most),
            least_first_probability=self._confidence(least),
        )

    def _along_curves(self, hidden: Tensor, blank: Tensor) -> Tensor:
        """The outputs for these masks, in lower precision unless that moves the score of the whole image too far.

        An area under a curve tolerates some rounding. The other scores rest on small differences, and do not.
        """
        if dtype := self.model.precision.product_dtype:
            with lowered(dtype):
                rounded = self.without_patches(torch.cat([hidden.new_zeros(1, *hidden.shape[1:]), hidden]))
            scores = self._scores(torch.cat([self.outputs[None], rounded, blank]))
            if abs(scores[1] - scores[0]) <= MOST_ROUNDING * np.ptp(scores):
                return rounded[1:]
        return self.without_patches(hidden)

    def sufficiency(self, relevance: Tensor, kept: float = 0.2) -> float:
        """The fall in probability when only the most relevant patches are left."""
        ranks = self.patch_ranks(relevance)
        hidden = ranks >= max(round(kept * ranks.numel()), 1)
        full, alone = self._confidence(torch.cat([self.outputs[None], self.without_patches(hidden[None])]))
        return float(full - alone)

    def saco(self, relevance: Tensor, groups: int = 10) -> float:
        """Salience-guided faithfulness coefficient (Wu et al., arXiv 2404.01415), from -1 to 1."""
        group = (self.ranks(relevance) * groups) // relevance.numel()
        members = group == torch.arange(groups).view(-1, 1, 1)
        salience = ((relevance.double() * members).sum((1, 2)) / members.sum((1, 2))).numpy()
        without = self._confidence(self.without_pixels(members, self.pixels.mean((1, 2), keepdim=True)))
        first, second = np.triu_indices(groups, 1)
        gaps = salience[first] - salience[second]
        agree = np.where(without[first] <= without[second], 1, -1)
        if relevance.max() == relevance.min() or without.max() == without.min():
            return 0.0
        return float((gaps * agree).sum() / np.abs(gaps).sum())

    def _confidence(self, outputs: Tensor) -> np.ndarray:
        """The target's probability, or its raw value where it has none."""
        # In float32 a confident model's probability is exactly 1, whatever is hidden.
        probabilities = self.model.probabilities(outputs.cpu().double()) if self.target.is_class else None
        return self._scores(outputs if probabilities is None else probabilities)

    def _scores(self, outputs: Tensor) -> np.ndarray:
        return Targets([self.target])(outputs).detach().cpu().numpy()
