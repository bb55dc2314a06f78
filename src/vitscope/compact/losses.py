"""The classification loss, and our reconstruction of the attribution loss.

A map is the softmax over patches of the true class's evidence. The attribution loss is the Jensen-Shannon divergence
between the two stages' maps, plus that between the quantised and the unquantised fused map. Flat maps minimise it, so
training reports their entropy.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.compact.network import fused


def classification_loss(logits: Tensor, classes: Tensor) -> Tensor:
    if logits.shape[1] == 1:
        return F.binary_cross_entropy_with_logits(logits[:, 0], classes.to(logits))
    return F.cross_entropy(logits, classes)


def attribution_loss(stages: list[Tensor], unquantised: list[Tensor], classes: Tensor) -> Tensor:
    between_stages = _jensen_shannon(*(_log_map(stage, classes) for stage in stages))
    return between_stages + _jensen_shannon(_fused_map(stages, classes), _fused_map(unquantised, classes).detach())


def entropy(stages: list[Tensor], classes: Tensor) -> Tensor:
    """Of the fused map, as a share of a flat one's."""
    log_p = _fused_map(stages, classes).detach()
    return -(log_p.exp() * log_p).sum(1).mean() / math.log(log_p.shape[1])


def _fused_map(stages: list[Tensor], classes: Tensor) -> Tensor:
    return _log_map(fused(stages) * stages[0].shape[1], classes)


def _log_map(evidence: Tensor, classes: Tensor) -> Tensor:
    if evidence.shape[2] == 1:
        return (evidence[..., 0] * (2 * classes[:, None] - 1)).log_softmax(1)
    return evidence[torch.arange(len(classes)), :, classes].log_softmax(1)


def _jensen_shannon(log_p: Tensor, log_q: Tensor) -> Tensor:
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(1).mean() / 2
