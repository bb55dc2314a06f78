"""Ranking the features that a class relies on by how spurious they look. These rankings are our own.

A feature's reliance is its importance for the image's own class. LibraGrad's gradients grow towards the input, so
reliance is given as a share of the layer's total, which makes layers comparable. The ranking depends on the data:

    with groups:  reliance in the class's best group, minus that in its worst group;
    with masks:   reliance outside the object;
    with neither: reliance on patches, which counts for more if the feature always fires in the same place.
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
        self.values: dict[str | None, list[float]] = {}  # the class's value on each image, by group
        self.stats: dict[int, FeatureStats] = {}
        self._sums: dict[object, ByLayer] = {}

    def add(self, weights: Reliance, group: str | None, outside: Tensor | None) -> None:
        """Add one image. `outside` is an (H, W) mask of the pixels that show no object."""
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
        """The groups, from the lowest mean value of the class to the highest."""
        return sorted((group for group in self.values if group is not None), key=lambda g: fmean(self.values[g]))

    def shares(self, name: object = "all", images: int | None = None) -> ByLayer:
        scale = self.images / (images or self.images)
        return {
            layer: (scale * total / self._sums["size"][layer]).nan_to_num() for layer, total in self._sums[name].items()
        }

    def in_group(self, group: str) -> ByLayer:
        return self.shares(("group", group), len(self.values[group]))

    def suspicion(self) -> tuple[str, ByLayer]:
        """Return what the ranking is based on, and each feature's score."""
        if len(self.groups) > 1:
            worst, best = self.in_group(self.groups[0]), self.in_group(self.groups[-1])
            return "groups", {layer: best[layer] - worst[layer] for layer in best}
        if self.masked:
            return "masks", self.shares("outside", self.masked)
        placed = {layer: position_scores(fires.T / self.images) for layer, fires in self._sums["fires"].items()}
        return "reliance", {layer: share * (1 + placed[layer]) for layer, share in self.shares("patches").items()}

    def harm(self) -> tuple[float, ByLayer]:
        """Return the worst group's loss, and how much each feature lowers the class's value in that group."""
        worst = self.groups[0]
        return loss(torch.tensor(self.values[worst])), {layer: -share for layer, share in self.in_group(worst).items()}


def loss(values: Tensor) -> float:
    return F.softplus(-values).mean().item()


class RemovalCandidates:
    """Candidate sets of features to remove: those that hurt the worst group of every class.

    Removing features that hurt only one class would just move the decision threshold. So the classes are weighted
    either equally, or with slightly more weight on a class with a higher loss.
    """

    def __init__(self, layers: Sequence[int]) -> None:
        self.layers = layers
        self._scores: dict[float, ByLayer] = {0: {}, 0.2: {}}  # by the power of a class's loss that is its weight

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
    """Return the `count` features with the highest positive scores, over all layers."""
    best = []
    for layer, in_layer in scores.items():
        top = in_layer.topk(min(count, len(in_layer)))
        best += [
            (FeatureId(layer, n), s) for n, s in zip(top.indices.tolist(), top.values.tolist(), strict=True) if s > 0
        ]
    return sorted(best, key=lambda pair: -pair[1])[:count]
