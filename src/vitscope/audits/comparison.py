"""Two classifiers on the same images: their accuracies, a paired test, and the images on which they differ.

An image is mended if only the second model gets it right, and broken if only the first does. McNemar's exact test
asks whether a fair coin could have split those images so unevenly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.attribution.registry import choose_method
from vitscope.audits.class_matching import ClassMatch, match_classes, shared_classes
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.metrics.groups import (
    ClassifierScores,
    Interval,
    class_members,
    group_accuracies,
    group_members,
    separation,
)
from vitscope.metrics.statistics import holm, mcnemar_p, wilson
from vitscope.models.model import Model
from vitscope.models.passes import predict
from vitscope.runs.records import Record, optional
from vitscope.runs.run import Run
from vitscope.targets.resolving import Target, Targets

SHOWN = 4  # images of each outcome that get heatmaps
Outcome = Literal["mended", "broken", "both wrong", "unlabelled"]


@dataclass(frozen=True, eq=False)
class PairedTest(Record):
    """McNemar's exact test on some `images`, of which the second model `mended` some and has `broken` others.

    p_value:       two-sided. Among classes, and among groups, it is adjusted for their number by Holm's method.
    label, group:  those of the images, unless they are all.
    """

    images: int
    mended: int
    broken: int
    p_value: float
    label: str | None = optional()
    group: str | None = optional()

    @property
    def change(self) -> float:
        """In accuracy."""
        return (self.mended - self.broken) / self.images

    @property
    def significant(self) -> bool:
        return self.p_value < 0.05


@dataclass(frozen=True, eq=False)
class Difference(Record):
    """An `image` with its `label` and `group`, the classes predicted `before` and `after`, and the `outcome`."""

    image: str
    label: str | None
    group: str | None
    before: str
    after: str
    outcome: Outcome


class Heatmap(NamedTuple):
    photo: Image.Image  # as the model saw it
    relevance: np.ndarray  # for the class that it predicted


class ExplainedDifference(NamedTuple):
    difference: Difference
    before: Heatmap
    after: Heatmap


@dataclass(frozen=True, eq=False)
class ModelComparison(Record):
    """The fields from `before` on are None, and no key, unless the images have labels.

    images:              how many there were.
    models:              the two names.
    agreement:           the share of the images for which both predict one class.
    agreement_interval:  its 95% interval.
    differences:         all the other images.
    before, after:       each model's accuracy: overall, by class and by (class, group) pair.
    paired:              the paired test on all images.
    by_class, by_group:  that on each of `before.classes`, and on each of `before.groups`.
    cue_class:           if there were images of a cue, the class that they were set against.
    """

    images: int
    models: tuple[str, str]
    agreement: float
    agreement_interval: Interval
    differences: list[Difference] = field(repr=False)
    _explained: list[ExplainedDifference] = field(repr=False)
    before: ClassifierScores | None = optional()
    after: ClassifierScores | None = optional()
    paired: PairedTest | None = optional()
    by_class: list[PairedTest] | None = optional()
    by_group: list[PairedTest] | None = optional()
    cue_class: str | None = optional()

    @property
    def worsened(self) -> list[PairedTest]:
        """The classes and groups whose accuracy fell: first those beyond chance, and then the largest falls."""
        fallen = [test for test in (*(self.by_class or ()), *(self.by_group or ())) if test.change < 0]
        return sorted(fallen, key=lambda test: (not test.significant, test.change))


def compare_classifiers(
    run: Run,
    before: Model,
    after: Model,
    examples: Sequence[Example],
    batch_size: int,
    *,
    cues: Sequence[Example] = (),
    cue_class: int | None = None,
    shown: int = SHOWN,
) -> ModelComparison:
    """Run both models on the images, which all have labels or all have none, and compare their predictions.

    cues:       images that show a class's cue without the class.
    cue_class:  that class. By default, the one that the first model most often predicts for them.
    shown:      as in `compare_predictions`.
    """
    match = match_classes(before, after)
    classes = shared_classes(before, after, match, examples)
    first = _outputs(run, before, [*examples, *cues], batch_size, "Scoring the first model")
    second = _outputs(run, after, [*examples, *cues], batch_size, "Scoring the second model")
    predicted = (outputs[: len(examples)].argmax(1) for outputs in (first, second))
    compared = compare_predictions(before, after, examples, classes, *predicted, shown=shown)
    if not cues or classes is None:
        return compared
    return _with_cue_scores(compared, match, classes, first, second, cue_class)


def compare_predictions(
    before: Model,
    after: Model,
    examples: Sequence[Example],
    classes: Tensor | None,
    predicted_before: Tensor,
    predicted_after: Tensor,
    *,
    shown: int = SHOWN,
) -> ModelComparison:
    """Compare predictions that are already made. The models run only for the heatmaps.

    classes:  each image's true class, as an output of the first model; or None if that is unknown.
    predicted_before, predicted_after: each image's predicted class, as an output of that model itself.
    shown:    how many images of each outcome get heatmaps. Without labels, twice as many do.
    """
    match = match_classes(before, after)
    first, second = predicted_before.cpu(), match.of_after[predicted_after.cpu()]
    labels = None if classes is None else [match.names[index] for index in classes.tolist()]
    differences = {
        at: _difference(examples[at], labels[at] if labels else None, match.names[first[at]], match.names[second[at]])
        for at in (first != second).nonzero()[:, 0].tolist()
    }
    explained = [
        ExplainedDifference(
            differences[at],
            predicted_heatmap(before, examples[at], int(predicted_before[at])),
            predicted_heatmap(after, examples[at], int(predicted_after[at])),
        )
        for at in _varied(differences, shown if labels else 2 * shown)
    ]
    images, agreeing = len(examples), len(examples) - len(differences)
    compared = ModelComparison(
        images=images,
        models=(before.name, after.name),
        agreement=agreeing / images,
        agreement_interval=wilson(agreeing, images),
        differences=list(differences.values()),
        _explained=explained,
    )
    if classes is None or labels is None:
        return compared

    right_before, right_after = first == classes.cpu(), second == classes.cpu()
    gains, groups = right_after.int() - right_before.int(), [example.group for example in examples]
    by_class = [_paired_test(gains[at], label) for label, at in class_members(labels).items()]
    by_group = [_paired_test(gains[at], *pair) for pair, at in group_members(labels, groups).items()]
    return replace(
        compared,
        before=group_accuracies(right_before, labels, groups),
        after=group_accuracies(right_after, labels, groups),
        paired=_paired_test(gains),
        by_class=_adjusted(by_class),
        by_group=_adjusted(by_group) or None,
    )


def _outputs(run: Run, model: Model, examples: Sequence[Example], batch_size: int, title: str) -> Tensor:
    outputs = predict(run, model, examples, batch_size, title)
    if not (finite := outputs.isfinite().all(1)).all():
        name = examples[int(finite.int().argmin())].name
        raise InputError(f"{model.name} gave NaN or infinity on {name} in {model.dtype}. Try --dtype float32.")
    return outputs


def _paired_test(gains: Tensor, label: str | None = None, group: str | None = None) -> PairedTest:
    mended, broken = int((gains > 0).sum()), int((gains < 0).sum())
    return PairedTest(len(gains), mended, broken, mcnemar_p(mended, broken), label, group)


def _adjusted(tests: Sequence[PairedTest]) -> list[PairedTest]:
    return [replace(test, p_value=p) for test, p in zip(tests, holm([test.p_value for test in tests]), strict=True)]


def _difference(example: Example, label: str | None, before: str, after: str) -> Difference:
    outcomes: dict[str | None, Outcome] = {after: "mended", before: "broken", None: "unlabelled"}
    return Difference(example.name, label, example.group, before, after, outcomes.get(label, "both wrong"))


def _varied(differences: Mapping[int, Difference], count: int) -> list[int]:
    """Up to `count` images of each outcome. They come in turn from each kind of change, the commonest first."""
    kinds: dict[Outcome, dict[tuple[str | None, ...], list[int]]] = {}
    for at, difference in differences.items():
        kind = difference.before, difference.after, difference.group
        kinds.setdefault(difference.outcome, {}).setdefault(kind, []).append(at)
    chosen = []
    for of_outcome in kinds.values():
        turns = zip_longest(*sorted(of_outcome.values(), key=len, reverse=True)[:count])
        chosen += [at for turn in turns for at in turn if at is not None][:count]
    return chosen


def predicted_heatmap(model: Model, example: Example, output: int) -> Heatmap:
    pixels = example.read(model.preprocess).pixels
    attribution = choose_method(model, None)(Request(model, pixels[None], Targets([Target(output)])))
    return Heatmap(model.preprocess.restore(pixels), attribution.relevance[0].cpu().numpy())


def _with_cue_scores(
    compared: ModelComparison, match: ClassMatch, classes: Tensor, first: Tensor, second: Tensor, cue_class: int | None
) -> ModelComparison:
    """`first` and `second` are the models' outputs on the labelled images, and then on those of the cue."""
    cue = int(first[len(classes) :].argmax(1).mode().values) if cue_class is None else cue_class
    if not (classes == cue).any():
        raise InputError(f"The data have no {match.names[cue]!r} to set against the cue. Add some, or give --target.")

    def scored(scores: ClassifierScores | None, outputs: Tensor, output: int) -> ClassifierScores:
        assert scores is not None
        real, cue_only = (outputs[:, output] - outputs.mean(1)).tensor_split([len(classes)])
        apart = separation(real[classes == cue], cue_only)
        return replace(scores, roc_auc=apart["roc_auc"], average_precision=apart["average_precision"])

    return replace(
        compared,
        before=scored(compared.before, first, cue),
        after=scored(compared.after, second, match.of_after.tolist().index(cue)),
        cue_class=match.names[cue],
    )
