"""Ground truth from pairs of images that differ in one region: does the region's relevance match its real effect?

density     = the region's share of the positive relevance ÷ its share of the area
correlation = Spearman's r, over the pairs, between the region's signed share of the relevance and its effect
"""

from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from scipy.stats import rankdata, zscore
from torch import Tensor

from vitscope.data.preprocess import Preprocess
from vitscope.metrics.localisation import area, mass_inside
from vitscope.targets.resolving import Target

NOISE = 0.15  # differences below this share of the largest one count as compression noise
LOSSY_NOISE = 0.1  # so do those below this share of the colour range, if the images differ nearly everywhere
IGNORED = 0.05  # a region counts as ignored if it moves the target by less than this share of the target's lead
FEWEST_PAIRS = 3  # for a correlation


class Change(NamedTuple):
    """Where an image differs from its clean version, and what that difference does to the model's output."""

    region: Tensor  # (H, W) bool
    effect: float  # the target's score on the image, minus its score on the clean version
    flips: bool  # the target is the prediction on the image, but not on the clean version
    ignored: bool


def changed_region(pixels: Tensor, clean: Tensor, preprocess: Preprocess) -> Tensor:
    """(H, W), true where two inputs differ. Isolated pixels are dropped, and gaps of up to four pixels closed."""
    difference = ((pixels - clean) * pixels.new_tensor(preprocess.std).view(-1, 1, 1)).abs().amax(0, keepdim=True)
    threshold = max(NOISE * difference.max().item(), LOSSY_NOISE * (difference.median().item() > 0))
    nearby = F.avg_pool2d(difference, 3, 1, 1, count_include_pad=False)
    differs = ((difference > threshold) & (nearby > threshold)).float()
    grown = F.max_pool2d(differs, 5, 1, 2)
    return F.max_pool2d(1 - grown, 5, 1, 2)[0] == 0


def measure_change(region: Tensor, target: Target, outputs: Tensor, clean_outputs: Tensor) -> Change:
    """Compare the model's outputs on an image with those on its clean version."""
    score, clean_score = target(outputs).item(), target(clean_outputs).item()
    if target.is_class and len(outputs) > 1:
        predictions = int(outputs.argmax()), int(clean_outputs.argmax())
        flips = predictions[0] == target.index != predictions[1]
        unmoved = predictions[0] == predictions[1]
        lead = clean_score - clean_outputs.mean().item()
    else:  # for one logit, a contrast or a function, the sign is the prediction
        flips = score > 0 >= clean_score
        unmoved = (score > 0) == (clean_score > 0)
        lead = clean_score
    effect = score - clean_score
    return Change(region, effect, flips, unmoved and abs(effect) <= IGNORED * abs(lead))


def score_map(relevance: Tensor, change: Change) -> dict[str, float]:
    """One heatmap's scores on one pair. `correlate` adds the score that depends on all pairs."""
    if not change.region.any():
        return {}
    mask = change.region.byte()
    density = mass_inside(relevance.relu(), mask) / area(mask)
    scores = {
        "cue-effect": change.effect,
        "cue-relevance": (relevance[change.region].sum() / relevance.abs().sum()).nan_to_num().item(),
    }
    if change.flips:
        scores["cue-density"] = density
    if change.ignored:
        scores["ignored-density"] = density
    return scores


def correlate(images: list[dict[str, Any]]) -> None:
    """Give each pair its term of the rank correlation, so that the column's mean is the coefficient."""
    pairs = [scores for scores in images if "cue-effect" in scores]
    effects, shares = (rankdata([scores[name] for scores in pairs]) for name in ("cue-effect", "cue-relevance"))
    if len(pairs) < FEWEST_PAIRS or not np.ptp(effects):
        return
    terms = zscore(effects) * zscore(shares) if np.ptp(shares) else np.zeros(len(pairs))
    for scores, term in zip(pairs, terms, strict=True):
        scores["cue-correlation"] = float(term)
