"""A classifier's scores, and how well two sets of evidence maps agree. It imports no torch."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from vitscope.compact.conventions import by_class
from vitscope.runs.records import Record


@dataclass(frozen=True, eq=False)
class Scores(Record):
    """A classifier's scores on labelled images.

    Attributes:
        accuracy: The share of images that are classified correctly.
        balanced_accuracy: The mean recall of the classes that have images.
        macro_f1: The mean F1 score of the classes that have images or are predicted.
        confusion: Counts of images, indexed as `[true class][predicted class]`.
    """

    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    confusion: list[list[int]]


def classification_scores(logits: np.ndarray, classes: np.ndarray) -> Scores:
    logits = by_class(logits)
    count = logits.shape[1]
    confusion = np.bincount(classes * count + logits.argmax(1), minlength=count**2).reshape(count, count)
    hits, present, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    either = present + predicted
    return Scores(
        accuracy=float(hits.sum() / len(classes)),
        balanced_accuracy=float((hits[present > 0] / present[present > 0]).mean()),
        macro_f1=float((2 * hits[either > 0] / either[either > 0]).mean()),
        confusion=confusion.tolist(),
    )


def map_agreement(first: np.ndarray, second: np.ndarray) -> dict[str, np.ndarray]:
    """Compare two arrays of (images, patches) maps, image by image. Equal maps agree fully, even if they are flat."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    count = max(round(first.shape[1] / 10), 1)  # the top 10% of the patches
    same = (first == second).all(1)
    ranks = [rankdata(maps, axis=1) - (maps.shape[1] + 1) / 2 for maps in (first, second)]
    tops = [(-maps).argsort(1, kind="stable").argsort(1) < count for maps in (first, second)]
    measures = {
        "map_cosine": _cosines(first, second),
        "rank_correlation": _cosines(*ranks),
        "top_overlap": (tops[0] & tops[1]).sum(1) / count,
    }
    return {name: np.where(same, 1.0, values) for name, values in measures.items()}


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines: np.ndarray = (first * second).sum(1) / np.maximum(lengths, 1e-300)
    return cosines
