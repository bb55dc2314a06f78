"""Choosing between heatmaps by measurement, which is our own. Each candidate costs one forward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.targets.resolving import Target, Targets

HIDDEN = 0.3  # of the patches. The check under a picture hides halves, so its passes are other ones.


def best_candidate(hider: Hider, target: Target, heatmaps: Sequence[Tensor]) -> int:
    """Return the position of the heatmap whose most relevant patches lower the score most, when they are hidden.

    The first heatmap wins a tie.
    """
    ranks = torch.stack([hider.patch_ranks(heatmap.cpu()) for heatmap in heatmaps])
    hidden = ranks < max(round(HIDDEN * ranks[0].numel()), 1)
    if (hidden == hidden[0]).all():
        return 0
    return int(Targets([target])(hider.without_patches(hidden)).nan_to_num(torch.inf).argmin())
