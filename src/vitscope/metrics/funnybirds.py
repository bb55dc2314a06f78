"""The six FunnyBirds metrics (Hesse et al., arXiv 2308.06248).

A part is important at threshold t if its relevance exceeds t times the heatmap's total. Four metrics depend on t, so
each image is scored at every threshold, and `settle_threshold` then picks one for the method.
"""

from collections.abc import Callable, Collection
from itertools import combinations
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.stats import spearmanr
from torch import Tensor

from vitscope.data.funnybirds import PART_COLOURS, Bird, Species
from vitscope.models.model import Model

PARTS = frozenset(PART_COLOURS)
THRESHOLDS = np.linspace(0.01, 0.5, 80)
UNIMPORTANT = 0.05  # a part is unimportant if its removal lowers the logit by less than this share


class BirdEvaluator:
    """Scores heatmaps of one bird. Each rendering goes through the model once, for all methods."""

    def __init__(self, model: Model, bird: Bird, outputs: Tensor) -> None:
        self.model, self.bird, self.outputs = model, bird, outputs
        self.label, self.predicted = int(bird.label or 0), int(outputs.argmax())
        self.masks = {
            name: sum(torch.from_numpy(np.array(model.preprocess.view_mask(Image.fromarray(m)))).float() for m in masks)
            for name, masks in bird.masks().items()
        }
        self._outputs_by_rendering: dict[frozenset[str] | int, Tensor] = {}

    def score(self, heatmap: Callable[[int], Tensor]) -> dict[str, Any]:
        """All scores of one method on this bird. `heatmap` gives that method's heatmap for a class."""
        label_map, drops = heatmap(self.label), self._drops()
        important = self._important(label_map)
        for_prediction = [parts & PARTS for parts in self._important(heatmap(self.predicted))]
        curves = {
            "pc": [float(self._keeping(parts).argmax() == self.predicted) for parts in for_prediction],
            "dc": [float(self._keeping(PARTS - parts).argmax() != self.predicted) for parts in for_prediction],
        }
        if self.predicted == self.label and (sufficient := minimal_sufficient_sets(self.bird.species, self.label)):
            curves["csdc"] = [max(len(parts & enough) / len(enough) for enough in sufficient) for parts in important]
        if unimportant := {name for name, drop in drops.items() if drop < UNIMPORTANT * abs(self.outputs[self.label])}:
            curves["distractibility"] = [1 - len(parts & unimportant) / len(unimportant) for parts in important]
        scores: dict[str, Any] = {"by-threshold": curves}
        relevance = self._relevance(label_map)
        claimed, measured = ([values[part] for part in sorted(PARTS)] for values in (relevance, drops))
        if len(set(claimed)) > 1 and len(set(measured)) > 1:
            scores["sd"] = 0.5 + 0.5 * float(spearmanr(claimed, measured).statistic)
        return scores | self._target_sensitivity(heatmap)

    def _target_sensitivity(self, heatmap: Callable[[int], Tensor]) -> dict[str, float]:
        species = self.bird.species
        shared = {other: shared_parts(species, self.label, other) for other in species}
        rivals = [other for other, parts in shared.items() if len(parts) == 2]
        pair = next(((a, b) for a, b in combinations(rivals, 2) if not shared[a] & shared[b]), None)
        if pair is None:
            return {}
        both_ways = pair, pair[::-1]
        if not all(self._keeping(PARTS - shared[a])[a] < self._keeping(PARTS - shared[b])[a] for a, b in both_ways):
            return {}
        relevance = {rival: self._relevance(heatmap(rival)) for rival in pair}
        wins = [sum(relevance[a][part] - relevance[b][part] for part in sorted(shared[a])) > 0 for a, b in both_ways]
        return {"ts": sum(wins) / 2}

    def _relevance(self, heatmap: Tensor) -> dict[str | int, float]:
        return {name: (heatmap.double() * mask).sum().item() for name, mask in self.masks.items()}

    def _important(self, heatmap: Tensor) -> list[frozenset[Any]]:
        relevance, total = self._relevance(heatmap), heatmap.sum().item()
        return [frozenset(name for name, value in relevance.items() if value > t * total) for t in THRESHOLDS]

    def _drops(self) -> dict[str | int, float]:
        """How far the label's logit falls without each part and each background object."""
        after = {
            name: self._run(name) if isinstance(name, int) else self._keeping(PARTS - {name}) for name in self.masks
        }
        return {name: (self.outputs[self.label] - outputs[self.label]).item() for name, outputs in after.items()}

    def _keeping(self, parts: Collection[str]) -> Tensor:
        return self._run(frozenset(parts))

    def _run(self, change: frozenset[str] | int) -> Tensor:
        if change not in self._outputs_by_rendering:
            photo = self.bird.without_object(change) if isinstance(change, int) else self.bird.keeping(change)
            self._outputs_by_rendering[change] = self.model.predict(self.model.preprocess(photo)[None])[0]
        return self._outputs_by_rendering[change]


def shared_parts(species: Species, first: int, second: int) -> frozenset[str]:
    return frozenset(part for part in PARTS if species[first][part] == species[second][part])


def minimal_sufficient_sets(species: Species, label: int) -> list[frozenset[str]]:
    """The sets of parts that identify this class, and that contain no smaller set that does."""
    shared = [shared_parts(species, label, other) for other in species if other != label]
    minimal: list[frozenset[str]] = []
    for size in range(1, len(PARTS) + 1):
        for parts in map(frozenset, combinations(sorted(PARTS), size)):
            if not any(parts <= common for common in shared) and not any(smaller <= parts for smaller in minimal):
                minimal.append(parts)
    return minimal


def settle_threshold(images: list[dict[str, Any]]) -> None:
    """Add each image's scores at the one threshold that maximises (CSDC + PC + DC)/3 + distractibility."""
    merit = np.zeros_like(THRESHOLDS)
    for name, weight in {"csdc": 1 / 3, "pc": 1 / 3, "dc": 1 / 3, "distractibility": 1}.items():
        if curves := [image["by-threshold"][name] for image in images if name in image["by-threshold"]]:
            merit += weight * np.mean(curves, axis=0)
    best = int(merit.argmax())
    for image in images:
        image |= {name: curve[best] for name, curve in image["by-threshold"].items()} | {"threshold": THRESHOLDS[best]}
