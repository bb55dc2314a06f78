"""Which class a cue alone points to, in each image. Where that is not the image's own, cue and class disagree."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.stats import binomtest
from torch import Tensor

from vitscope.models.refit import balanced

RIDGE = 0.3  # relative to the mean variance of the descriptors
LEVEL = 0.01
CHUNK = 1024  # images, so that their float64 copies stay small


class _Ridge(NamedTuple):
    """A ridge regression from descriptors to classes, in which every class has the same weight.

    Attributes:
        inputs: Turns descriptors into its inputs.
        inverse: The inverse of the regularised Gram matrix.
        coefficients: From the inputs to a score for each class.
        classes: The class of each score.
    """

    inputs: Callable[[Tensor], Tensor]
    inverse: Tensor
    coefficients: Tensor
    classes: Tensor

    @classmethod
    def fit(cls, descriptors: Tensor, classes: Tensor) -> "_Ridge":
        present, members = classes.unique(return_inverse=True)
        chunks, width = _chunks(descriptors, members), descriptors.shape[1]
        mean = torch.stack([weights @ rows.double() for rows, _, weights in chunks]).sum(0)
        variances = torch.stack([weights @ (rows.double() - mean).square() for rows, _, weights in chunks]).sum(0)
        scale = variances.mean().sqrt().clamp_min(1e-12)

        def as_inputs(rows: Tensor) -> Tensor:
            return F.pad((rows.double() - mean) / scale, (0, 1), value=1.0)

        gram = torch.diag(F.pad(torch.full_like(mean, RIDGE), (0, 1)))
        class_sums = mean.new_zeros(len(present), width + 1)
        for rows, own, weights in chunks:
            inputs = as_inputs(rows)
            gram += inputs.T @ (weights[:, None] * inputs)
            class_sums.index_add_(0, own, weights[:, None] * inputs)
        inverse = torch.linalg.inv(gram)
        return cls(as_inputs, inverse, inverse @ class_sums.T, present)


def _chunks(descriptors: Tensor, classes: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return the descriptors, the classes and the weights of a few images at a time."""
    weights = balanced(classes.tolist()).double()
    return list(zip(descriptors.split(CHUNK), classes.split(CHUNK), weights.split(CHUNK), strict=True))


def suggested_classes(descriptors: Tensor, classes: Tensor) -> Tensor:
    """Predict each image's class from its descriptor, by a fit on the other images. That has a closed form."""
    ridge, best = _Ridge.fit(descriptors, classes), []
    for rows, own, weights in _chunks(descriptors, classes):
        inputs = ridge.inputs(rows)
        leverage = (weights * (inputs @ ridge.inverse * inputs).sum(1)).clamp(max=0.999)
        own_part = leverage[:, None] * (own[:, None] == ridge.classes)
        best.append((inputs @ ridge.coefficients - own_part).argmax(1))
    return ridge.classes[torch.cat(best)]


def suggested_for_others(descriptors: Tensor, classes: Tensor, others: Tensor) -> Tensor:
    """Predict the class of the images that have the descriptors `others`."""
    ridge = _Ridge.fit(descriptors, classes)
    return ridge.classes[
        torch.cat([(ridge.inputs(rows) @ ridge.coefficients).argmax(1) for rows in others.split(CHUNK)])
    ]


def predicts_class(suggested: Tensor, classes: Tensor) -> bool:
    """Whether the suggestions are right clearly more often than they would be in a random order.

    Two images that are alike by chance each suggest the other's class, which up to doubles the variance of the number
    of hits. So the images count as half as many.
    """
    size = int(max(suggested.max(), classes.max())) + 1
    chance = float(suggested.bincount(minlength=size) @ classes.bincount(minlength=size)) / len(classes) ** 2
    hits = int((suggested == classes).sum())
    return bool(binomtest(hits // 2, max(len(classes) // 2, 1), chance, "greater").pvalue < LEVEL)
