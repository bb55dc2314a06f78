"""Choosing between heatmaps by measurement, which is our own. Each candidate costs one forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.targets.resolving import Target, Targets


def best_candidate(hider: Hider, target: Target, heatmaps: Sequence[Tensor], share: float, alone: bool = False) -> int:
    """Return the position of the heatmap whose most relevant patches matter most. The first one wins a tie.

    That `share` of the patches is hidden, and the lowest score wins. With `alone`, all the other patches are hidden
    instead, and the highest score wins. The check under a picture hides halves, so its passes are other ones.
    """
    ranks = torch.stack([hider.patch_ranks(heatmap.cpu()) for heatmap in heatmaps])
    top = ranks < max(round(share * ranks[0].numel()), 1)
    if (top == top[0]).all():
        return 0
    scores = Targets([target])(hider.without_patches(~top if alone else top))
    return int((scores if alone else -scores).nan_to_num(-torch.inf).argmax())
