"""Refitting the head on a repair's training set. With z an image's features, s its swap's and c its control's:

    CE(z)/10 + CE(s) + CE(c) + λ·‖h(s) − h(c)‖² + κ·‖mean over a class of h(s) − h(c)‖² + σ·‖h(c) − h(z)‖²

h is the head, and CE its cross-entropy. The originals count little, since the cue predicts their label. The λ term
ignores the cue in each image, and the κ term leaves no pull towards a class on average. The σ term ignores the seams,
by which a head could otherwise tell real images from made ones, and use the cue only in the real ones.

The weights are fixed, and not tuned to the held-out images that judge the result. They were set on the tuning half
of benchmarks/verdicts.py, where the accuracy hardly changed with them.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.tasks.task import Task
from vitscope.audits.training_set import Row
from vitscope.models.heads import LinearHead
from vitscope.models.refit import RefitSettings, balanced, refit

ORIGINALS, PAIR_WEIGHT, MEAN_WEIGHT, SEAM_WEIGHT, PENALTY = 0.1, 0.6, 10.0, 0.15, 0.05
LOGIT_SCALES = 2 ** torch.arange(-2, 4.1, 0.25)  # the inverse temperatures that are tried
SMOOTHING = 0.02  # of the labels when a temperature is chosen, or a perfect head would get huge logits
LEAST_TO_RELEARN = 10  # images of a class

Head = tuple[Tensor, Tensor]  # weight and bias


@dataclass(frozen=True)
class Problem:
    """The training set as a softmax head sees it: the input `features` and the target of each of the `rows`."""

    head: LinearHead
    task: Task
    rows: Sequence[Row]
    features: Tensor
    targets: Tensor
    _fits: dict[frozenset[int], Head] = field(default_factory=dict, init=False)

    @cached_property
    def classes(self) -> Tensor:
        return self.task.classes(self.targets)

    @cached_property
    def starts_afresh(self) -> bool:
        """The data cannot replace what the head knows of an absent or a rare class. It then starts from its own."""
        sizes = self.classes[self.outside((), "original")].bincount(minlength=len(self.head.weight))
        return bool(sizes.min() >= LEAST_TO_RELEARN)

    @property
    def kept_labels(self) -> list[str]:
        """The audited labels whose outputs are not refitted."""
        return []

    @property
    def settings(self) -> RefitSettings:
        return RefitSettings(0.0 if self.starts_afresh else 1.0, PAIR_WEIGHT, PENALTY)

    def places(self, folds: Collection[int], *kinds: str) -> list[int]:
        """Return the rows in these folds, of the given kinds or else of all."""
        return [at for at, row in enumerate(self.rows) if row.fold in folds and (not kinds or row.kind in kinds)]

    def outside(self, folds: Collection[int], *kinds: str) -> list[int]:
        return self.places({row.fold for row in self.rows} - set(folds), *kinds)

    def importance(self, places: Sequence[int]) -> Tensor:
        """Return weights under which all classes and groups count the same, and a donor's class says nothing."""
        rows, others = [self.rows[place] for place in places], len(self.classes.unique()) - 1
        shares = {
            "original": ORIGINALS,
            "clean": 1.0,
            "swapped": 2 * others / (others + 1),
            "control": 2 / (others + 1),
        }
        kinds, groups = [row.kind for row in rows], [row.example.group for row in rows]
        weights = balanced(self.classes[places].tolist(), kinds, groups) * torch.tensor(
            [shares[kind] for kind in kinds]
        )
        return weights / weights.sum()

    def fit(self, without: Collection[int] = ()) -> Head:
        """Refit the head on all folds but these. The rounds of swaps and the result ask for the same fits."""
        if (folds := frozenset(without)) not in self._fits:
            places = self.outside(folds)
            self._fits[folds] = self.refitted(places, self.importance(places), self._differences(places))
        return self._fits[folds]

    def fit_without_swaps(self, without: Collection[int]) -> Head:
        """Return what the model's own head would be like, if it had never seen these folds."""
        places = self.outside(without, "original")
        return self.refitted(places, balanced(self.classes[places].tolist()), None)

    def refitted(self, places: Sequence[int], importance: Tensor, differences: Tensor | None) -> Head:
        fitted_on = self.features[places], self.classes[places], importance
        return refit(self.head.weight, self.head.bias, *fitted_on, differences, self.settings)

    def calibrated(self, head: Head, logits: Tensor, places: Sequence[int]) -> Head:
        """Return the head at the temperature that suits the held-out `logits` of these rows. No prediction changes."""
        _, scale = self.loss(logits, places)
        return scale * head[0], scale * head[1]

    def _differences(self, places: Sequence[int]) -> Tensor | None:
        """Return the feature differences of the three squared terms, scaled so that `refit` gives each its weight."""
        rows = self.rows
        pairs = [(at, other) for at in places if (other := rows[at].partner) is not None]
        pairs = [(at, other) for at, other in pairs if rows[at].is_changed or rows[other].is_changed]
        if not pairs:
            return None
        changed, partners = torch.tensor(pairs).T
        cues, labels = self.features[changed] - self.features[partners], self.classes[changed]
        means = torch.stack([cues[labels == label].mean(0) for label in labels.unique()])
        controls = [at for at in places if rows[at].kind == "control" and rows[at].is_changed]
        seams = self.features[controls] - self.features[[rows[at].original for at in controls]]
        terms = (cues, PAIR_WEIGHT), (means, MEAN_WEIGHT), (seams, SEAM_WEIGHT)
        total = sum(len(term) for term, _ in terms)
        return torch.cat([term * (weight * total / max(len(term), 1) / PAIR_WEIGHT) ** 0.5 for term, weight in terms])

    def loss(self, logits: Tensor, places: Sequence[int]) -> tuple[float, float]:
        """Return the lowest loss over `LOGIT_SCALES`, and the scale that gives it."""
        has_all_classes = len(self.classes.unique()) == len(self.head.weight)
        factors = LOGIT_SCALES if has_all_classes else torch.ones(1)  # absent classes must keep their logits
        classes, smoothing = self.classes[places], SMOOTHING * has_all_classes
        losses = [
            F.cross_entropy(each * logits, classes, reduction="none", label_smoothing=smoothing) for each in factors
        ]
        least, best = (torch.stack(losses) @ self.importance(places)).min(0)
        return float(least), float(factors[best])
