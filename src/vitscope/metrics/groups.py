"""A classifier's accuracy by group, and how well it tells a class from its cue."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vitscope.metrics.localisation import ranking_precision


def group_accuracies(correct: Tensor, labels: Sequence[str], groups: Sequence[str | None]) -> dict[str, Any]:
    """Overall, and if there are groups, for each (label, group) pair."""
    scores: dict[str, Any] = {"accuracy": correct.float().mean().item()}
    hits: dict[tuple[str, str], list[bool]] = {}
    for hit, label, group in zip(correct.tolist(), labels, groups, strict=True):
        if group is not None:
            hits.setdefault((label, group), []).append(hit)
    if hits:
        rows = [{"label": a, "group": b, "images": len(h), "accuracy": fmean(h)} for (a, b), h in sorted(hits.items())]
        means = [fmean(own) for own in hits.values()]
        scores |= {"worst_group": min(means), "mean_over_groups": fmean(means), "groups": rows}
    return scores


def separation(real: Tensor, cue_only: Tensor) -> dict[str, float]:
    """ROC-AUC and average precision of a class's score, with its real images as the positives."""
    ordered = cue_only.sort().values
    below, up_to = (torch.searchsorted(ordered, real.contiguous(), right=right) for right in (False, True))
    positive = torch.cat([torch.ones(len(real)), torch.zeros(len(cue_only))]).double()
    return {
        "roc_auc": (below + up_to).double().mean().item() / (2 * len(cue_only)),
        "average_precision": ranking_precision(torch.cat([real, cue_only]), positive),
    }
