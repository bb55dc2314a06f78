"""The scores that `circuit-eval` gives one circuit, and how they are summarised. Higher is better in each."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch

from vitscope.circuits.nodes import NeuronNodes, mask_of
from vitscope.circuits.replacement_graph import ReplacementGraph
from vitscope.circuits.runner import CircuitRunner, Kept

SCORES = "faithfulness", "completeness", "faithfulness without errors", "completeness without errors", "causality"


def all_scores(image: ReplacementGraph, runner: CircuitRunner, kept: Kept) -> dict[str, float]:
    """Return each of SCORES for a circuit on one image. `runner` runs that same image."""
    with_errors = without_errors = runner.faithfulness(kept), runner.completeness(kept)
    if not isinstance(image.nodes[image.layers[0]], NeuronNodes):  # neurons have no error
        without_errors = runner.faithfulness(kept, errors=False), runner.completeness(kept, errors=False)
    return dict(zip(SCORES, (*with_errors, *without_errors, causality(image, kept)), strict=True))


@torch.no_grad()
def causality(image: ReplacementGraph, kept: Kept) -> float:
    """Return the mean relative drop of a layer's kept nodes, when those of the previous layer are at baseline.

    The definition is ours. A node's drop is measured along its own pattern over the tokens, which also works for
    neurons, whose values have either sign.
    """
    masks = {layer: mask_of(numbers, image.counts[layer]) for layer, numbers in kept.items()}
    drops = []
    for layer, later in zip(image.layers, image.layers[1:], strict=False):
        nodes = image.nodes[layer]
        x = image.advance(nodes.keeping(~masks[layer], nodes.error)[None], layer, later)[0]
        before = image.nodes[later].change[:, masks[later]]
        after = image.nodes_of[later](x).change[:, masks[later]]
        sizes = before.square().sum(0)
        if sizes.any():
            drops.append((1 - (before * after).sum(0) / sizes)[sizes > 0].clamp(-1, 1).mean().item())
    return fmean(drops) if drops else math.nan


def bounded(score: str, value: float) -> float:
    """Clip a score to [0, 1]. Otherwise an image whose m(all) is near m(∅) would dominate the mean.

    Overshooting counts against faithfulness, so that 1.3 becomes 0.7.
    """
    folded = 1 - abs(1 - value) if score.startswith("faithfulness") else value
    return min(max(folded, 0.0), 1.0)


def linear_area(sizes: Sequence[float], values: Sequence[float]) -> float:
    return float(np.trapezoid(values, sizes) / np.ptp(sizes))


def log_area(sizes: Sequence[float], values: Sequence[float]) -> float:
    """Return the mean of a curve over a logarithmic axis. On a linear one, very large circuits would dominate."""
    axis = np.log(sizes)
    return float(np.trapezoid(values, axis) / np.ptp(axis)) if len(sizes) > 1 else values[0]


def dice_by_class(circuits: Sequence[Sequence[int]], classes: Sequence[object]) -> dict[str, float | None]:
    """Return the mean Dice overlap of one layer's nodes, for pairs of images within a class and between classes."""
    sets = [set(nodes) for nodes in circuits]
    pairs: dict[str, list[float]] = {"within": [], "between": []}
    for i, first in enumerate(sets):
        for j, second in enumerate(sets[:i]):
            dice = 2 * len(first & second) / (len(first) + len(second))
            pairs["within" if classes[i] == classes[j] else "between"].append(dice)
    return {name: fmean(scores) if scores else None for name, scores in pairs.items()}
