"""Labels that the other images speak against. The model's predictions are not used, as it may have learned them.

A ridge classifier on the embeddings predicts each fold from the other folds. It is then fitted again without the images
that it doubted, as in confident learning (Northcutt et al.). Copies and the images of one case share a fold.

A label is taken to be drawn at random in a share ε of the images. With p = softmax(scale · scores) and k classes,

    P(label | image) = (1 − ε)·p(label) + ε/k

The scale and ε are fitted by maximum likelihood, and Bayes' rule then gives the probability that a label is right. So a
task that is merely hard has few doubtful labels: its mistakes lie near the boundary, which a low scale explains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.checks.image_sets import ImageSet
from vitscope.models.refit import balanced
from vitscope.runs.records import Record

FOLDS = 10
RIDGE = 1.0  # relative to the variance of an embedding's entry
CHUNK = 1024  # images
DOUBTED = 0.5  # the probability of another class from which a label is doubted
SCALES, NOISE_RATES = torch.logspace(-1, 2.3, 48), torch.logspace(-3, -0.3, 24)  # those that are tried
LEAST_OF_A_CLASS = 5  # different images or cases
CALIBRATING = 4000  # images


@dataclass(frozen=True, eq=False)
class DoubtfulLabel(Record):
    """An image that looks like those of another class. Its label may be wrong, or the image may just be unusual.

    Attributes:
        image: Its path.
        label: Its label.
        suggested: The class that the other images suggest.
        probability: The estimated probability that its label is right.
    """

    image: str
    label: str
    suggested: str
    probability: float


class Opinions(NamedTuple):
    """For each image: the probability that its label is right, and the likeliest other class with its own."""

    of_label: Tensor
    suggested: Tensor
    of_suggested: Tensor


def find_doubtful_labels(audited: ImageSet, relatives: np.ndarray, names: Sequence[str]) -> list[DoubtfulLabel] | None:
    """Return the most doubtful first, or None if too few classes have enough images to judge any label."""
    cases = np.unique(np.stack([audited.classes, relatives]), axis=1)
    is_large = np.bincount(cases[0]) >= LEAST_OF_A_CLASS
    if is_large.sum() < 2:
        return None
    judged = np.flatnonzero(is_large[audited.classes])
    classes, targets = torch.from_numpy(audited.classes[judged]), audited.targets[judged]
    opinions = second_opinions(audited.descriptors.embeddings[judged], classes, relatives[judged])
    return [
        DoubtfulLabel(
            image=audited.path(judged[at]),
            label=audited.task.names(targets[at, None])[0],
            suggested=names[int(opinions.suggested[at])],
            probability=float(opinions.of_label[at]),
        )
        for at in opinions.of_suggested.argsort(descending=True, stable=True).tolist()
        if opinions.of_suggested[at] > DOUBTED and not audited.task.has_class(targets[at], int(opinions.suggested[at]))
    ]


def second_opinions(embeddings: Tensor, classes: Tensor, relatives: np.ndarray) -> Opinions:
    """`relatives` is equal for images that must share a fold."""
    present, members = classes.unique(return_inverse=True)
    folds = torch.from_numpy(np.random.default_rng(0).permutation(relatives.max() + 1)[relatives] % FOLDS)
    inputs, weights = _standardised(embeddings), balanced(members.tolist(), relatives.tolist())
    weights /= members.bincount(weights)[members] * len(present)  # every class counts the same, and so does every case
    first = _held_out(inputs, members, folds, weights)
    second = _held_out(inputs, members, folds, weights * (first.of_suggested <= DOUBTED))
    return second._replace(suggested=present[second.suggested])


def _standardised(embeddings: Tensor) -> Tensor:
    """Give each entry a variance of 1, and add a constant one."""
    deviation, mean = torch.std_mean(embeddings[:: len(embeddings) // CALIBRATING + 1].float(), dim=0)
    inputs = torch.ones(len(embeddings), embeddings.shape[1] + 1, dtype=torch.half)
    for chunk, target in zip(embeddings.split(CHUNK), inputs.split(CHUNK), strict=True):
        target[:, :-1] = (chunk - mean) / deviation.clamp_min(1e-3)
    return inputs


def _held_out(inputs: Tensor, classes: Tensor, folds: Tensor, weights: Tensor) -> Opinions:
    width, count = inputs.shape[1], int(classes.max()) + 1
    grams, sums = torch.zeros(FOLDS, width, width), torch.zeros(FOLDS, count, width)
    batches = [(fold, rows) for fold in range(FOLDS) for rows in (folds == fold).nonzero()[:, 0].split(CHUNK)]
    for fold, rows in batches:
        weighted = inputs[rows].float() * weights[rows, None]
        grams[fold] += weighted.T @ inputs[rows].float()
        sums[fold].index_add_(0, classes[rows], weighted)
    # One at a time: after torch.set_num_threads, MKL fails on a batch, or never returns.
    systems = grams.sum(0) - grams + RIDGE * torch.eye(width), (sums.sum(0) - sums).mT
    heads = torch.stack(list(map(torch.linalg.solve, *systems)))

    step = len(classes) // CALIBRATING + 1
    sampled = torch.cat([rows[::step] for _, rows in batches])
    scores = torch.cat([inputs[rows[::step]].float() @ heads[fold] for fold, rows in batches])
    (scale, noise), log_prior = _calibration(scores, classes[sampled]), classes.bincount().log()
    parts = [
        _opinions(scale * inputs[rows].float() @ heads[fold], classes[rows], noise, log_prior) for fold, rows in batches
    ]
    order = torch.cat([rows for _, rows in batches]).argsort()
    return Opinions(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))


def _calibration(scores: Tensor, classes: Tensor) -> tuple[float, float]:
    """Return the likeliest scale and ε."""
    of_label = torch.stack([(-F.cross_entropy(each * scores, classes, reduction="none")).exp() for each in SCALES])
    noise = NOISE_RATES[:, None, None]
    likelihoods = ((1 - noise) * of_label + noise / scores.shape[1]).log() @ balanced(classes.tolist())
    best_noise, best_scale = divmod(int(likelihoods.argmax()), len(SCALES))
    return float(SCALES[best_scale]), float(NOISE_RATES[best_noise])


def _opinions(logits: Tensor, classes: Tensor, noise: float, log_prior: Tensor) -> Opinions:
    """A label gets the benefit of the doubt: it is judged with equal priors, and with the classes' own frequencies."""
    count = logits.shape[1]
    logits = logits + F.one_hot(classes, count) * math.log(1 + (1 - noise) * count / noise)
    equal, weighted = logits.double().softmax(1), (logits + log_prior).double().softmax(1)
    of_label = equal.maximum(weighted).gather(1, classes[:, None])[:, 0]
    of_suggested, suggested = equal.minimum(weighted).scatter(1, classes[:, None], -1.0).max(1)
    return Opinions(of_label, suggested, of_suggested)
