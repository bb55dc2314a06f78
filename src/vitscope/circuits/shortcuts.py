"""Which features does a class rely on that look spurious? These rankings are ours.

A feature's reliance is its importance for the image's own class. Corrected gradients grow towards the input, so it is
given as a share of its layer's total, which lets layers be compared. What looks spurious depends on what is known:

    groups:   reliance in the class's best group, less that in its worst;
    masks:    reliance outside the object;
    neither:  reliance on patches, which counts for more if the feature always fires in one place.
"""

from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.circuits.reliance import Reliance
from vitscope.data.preprocess import Size
from vitscope.features.detector_scores import position_scores
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.statistics import FeatureStats

ByLayer = dict[int, Tensor]


class ClassTally:
    """Sums over the images of one class."""

    def __init__(self, grids: dict[int, Size]) -> None:
        self.grids, self.masked = grids, 0
        self.values: dict[str | None, list[float]] = {}  # m, by group
        self.stats: dict[int, FeatureStats] = {}
        self._sums: dict[object, ByLayer] = {}

    def add(self, weights: Reliance, group: str | None, outside: Tensor | None) -> None:
        """`outside` is (H, W), true where the image shows no object."""
        self.values.setdefault(group, []).append(weights.value)
        self.masked += outside is not None
        for layer, terms in weights.by_token.items():
            grid = self.grids[layer]
            patches, total = slice(-grid[0] * grid[1], None), terms.sum(0)
            parts = {"all": total, ("group", group): total, "size": total.abs().sum(), "patches": terms[patches].sum(0)}
            parts["fires"] = weights.nodes[layer].codes.dense()[patches].sign()
            if outside is not None:
                parts["outside"] = F.adaptive_avg_pool2d(outside[None].to(terms), grid).flatten() @ terms[patches]
            for name, part in parts.items():
                sums = self._sums.setdefault(name, {})
                sums[layer] = sums.get(layer, 0) + part
            if layer not in self.stats:
                self.stats[layer] = FeatureStats(terms.shape[1], grid, terms.device)
            self.stats[layer].add(terms.abs())

    @property
    def images(self) -> int:
        return sum(map(len, self.values.values()))

    @property
    def groups(self) -> list[str]:
        """From the lowest mean score to the highest."""
        return sorted((group for group in self.values if group is not None), key=lambda g: fmean(self.values[g]))

    def shares(self, name: object = "all", images: int | None = None) -> ByLayer:
        scale = self.images / (images or self.images)
        return {
            layer: (scale * total / self._sums["size"][layer]).nan_to_num() for layer, total in self._sums[name].items()
        }

    def in_group(self, group: str) -> ByLayer:
        return self.shares(("group", group), len(self.values[group]))

    def suspicion(self) -> tuple[str, ByLayer]:
        """What the ranking rests on, and each feature's score."""
        if len(self.groups) > 1:
            worst, best = self.in_group(self.groups[0]), self.in_group(self.groups[-1])
            return "groups", {layer: best[layer] - worst[layer] for layer in best}
        if self.masked:
            return "masks", self.shares("outside", self.masked)
        placed = {layer: position_scores(fires.T / self.images) for layer, fires in self._sums["fires"].items()}
        return "reliance", {layer: share * (1 + placed[layer]) for layer, share in self.shares("patches").items()}

    def harm(self) -> tuple[float, ByLayer]:
        """The worst group's loss, and how much each feature holds that group back."""
        worst = self.groups[0]
        return loss(torch.tensor(self.values[worst])), {layer: -share for layer, share in self.in_group(worst).items()}


def loss(values: Tensor) -> float:
    return F.softplus(-values).mean().item()


class Remedies:
    """Sets of features to try removing: those that hold back the worst group of every class.

    Features that hold back one class alone only move the threshold, so the classes count equally, or the one that
    does worse counts a little more.
    """

    def __init__(self, layers: Sequence[int]) -> None:
        self.layers = layers
        self._scores: dict[float, ByLayer] = {0: {}, 0.2: {}}  # by the power of the loss that weights a class

    def add(self, tally: ClassTally) -> None:
        if len(tally.groups) > 1:
            worst, harm = tally.harm()
            for power, scores in self._scores.items():
                scores |= {layer: scores.get(layer, 0) + worst**power * harm[layer] for layer in self.layers}

    def candidates(self, most: int) -> list[tuple[FeatureId, ...]]:
        counts = max(most // 8, 1), max(most // 2, 1), most
        sets = (tuple(f for f, _ in ranked(scores, count)) for count in counts for scores in self._scores.values())
        return [features for features in dict.fromkeys(sets) if features]


def ranked(scores: ByLayer, count: int) -> Sequence[tuple[FeatureId, float]]:
    """The best positive scores over all layers."""
    best = []
    for layer, in_layer in scores.items():
        top = in_layer.topk(min(count, len(in_layer)))
        best += [
            (FeatureId(layer, n), s) for n, s in zip(top.indices.tolist(), top.values.tolist(), strict=True) if s > 0
        ]
    return sorted(best, key=lambda pair: -pair[1])[:count]
