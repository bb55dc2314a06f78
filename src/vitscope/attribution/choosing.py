"""Choosing between heatmaps by measurement, which is our own. Each candidate costs at most one forward pass."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.targets.resolving import Target, Targets


def best_candidate(
    hider: Hider, target: Target, heatmaps: Mapping[str, Tensor], share: float, lead: float, alone: bool = False
) -> str:
    """Return the name of the best heatmap. The first is kept unless another beats it by over `lead`.

    Each one's top `share` of the patches is hidden, and a lower score is better. With `alone`, all the others are
    hidden instead, and a higher score is better. The check under a picture hides halves, so it repeats no such pass.
    """
    names, ranks = list(heatmaps), torch.stack([hider.patch_ranks(heatmap.cpu()) for heatmap in heatmaps.values()])
    top = ranks < max(round(share * ranks[0].numel()), 1)
    if (top == top[0]).all():
        return names[0]
    scores = Targets([target])(hider.without_patches(~top if alone else top)).cpu()
    merits = (scores if alone else -scores).nan_to_num(-torch.inf)
    return names[int(merits.argmax())] if merits.max() > merits[0] + lead else names[0]
