"""The classification loss, and the two attribution losses.

The agreement loss is our reconstruction of the paper's. A map is the softmax over patches of the true class's evidence.
The loss is the Jensen-Shannon divergence between the maps of the two stages, plus the divergence between the quantised
and the unquantised fused map. Flat maps minimise this loss, so training also reports the maps' entropy.

The sufficiency loss is our own. The network runs again with some patches hidden. The quarter of the patches with the
most evidence must predict the label by themselves, and the other patches must favour no class. A flat map fails at
least one of these.

`stages` are the evidence of the two heads, each as (images, patches, outputs).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.compact.network import fused

TOP_SHARE = 0.25
AGREEMENT_WEIGHT = 0.1  # the weight of the agreement loss when it is added to the sufficiency loss


def classification_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """`labels` are class indices, or probabilities as (images, classes)."""
    if logits.shape[1] == 1:
        second_class = labels[:, 1] if labels.ndim > 1 else labels
        return F.binary_cross_entropy_with_logits(logits[:, 0], second_class.to(logits))
    return F.cross_entropy(logits, labels)


def top_patches(stages: list[Tensor], classes: Tensor) -> Tensor:
    """Mark, as (images, patches), the patches whose evidence for the class most exceeds their mean over classes."""
    evidence = fused(stages).detach()
    scores = _log_map(evidence - evidence.mean(2, keepdim=True) if evidence.shape[2] > 1 else evidence, classes)
    return scores.argsort(1, descending=True).argsort(1) < TOP_SHARE * scores.shape[1]


def sufficiency_loss(logits: Tensor, probabilities: Tensor, shows_top: Tensor) -> Tensor:
    """An image that shows only its `top_patches` must predict `probabilities`, and any other one a uniform guess."""
    return classification_loss(logits, torch.where(shows_top[:, None], probabilities, 1 / probabilities.shape[1]))


def agreement_loss(stages: list[Tensor], unquantised: list[Tensor], classes: Tensor) -> Tensor:
    between_stages = _jensen_shannon(*(_log_map(stage, classes) for stage in stages))
    return between_stages + _jensen_shannon(_fused_map(stages, classes), _fused_map(unquantised, classes).detach())


def entropy(stages: list[Tensor], classes: Tensor) -> Tensor:
    """Return the mean entropy of the fused maps, scaled so that a flat map has 1."""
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
