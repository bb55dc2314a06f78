"""Two models on the same images: their accuracies, a paired test, and the images on which they differ.

An image is fixed ("mended" in the JSON) if only the second model predicts it correctly, and broken if only the first
does. McNemar's exact test asks whether a fair coin could have split those images so unevenly.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image
from scipy.stats import ttest_1samp
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.attribution.registry import CONTRASTIVE, choose_method
from vitscope.audits.class_matching import ClassMatch, match_classes, match_tasks
from vitscope.audits.config import CompareConfig
from vitscope.audits.tasks.task import Task
from vitscope.audits.trials import in_turn
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.metrics.groups import ClassifierScores, Interval, group_members, separation
from vitscope.metrics.statistics import holm, mcnemar_p, wilson
from vitscope.models.model import Model
from vitscope.models.passes import predict
from vitscope.runs.records import Record, optional
from vitscope.runs.run import Run
from vitscope.targets.resolving import Target, Targets, class_index

SHOWN = 4  # the number of images of each outcome that get heatmaps
Outcome = Literal["mended", "broken", "both wrong", "unlabelled"]


@dataclass(frozen=True, eq=False)
class PairedTest(Record):
    """McNemar's exact test of the two models, on all images or on those of one class or group.

    Attributes:
        images: The number of images.
        mended: How many of them only the second model predicts correctly.
        broken: How many only the first model predicts correctly.
        p_value: Two-sided. Tests by class, and tests by group, are adjusted for their number by Holm's method.
        label: The class of the images, unless the test is on all images.
        group: The group of the images, if the test is on one group.
    """

    images: int
    mended: int
    broken: int
    p_value: float
    label: str | None = optional()
    group: str | None = optional()

    @property
    def change(self) -> float:
        """The second model's accuracy minus the first's."""
        return (self.mended - self.broken) / self.images

    @property
    def significant(self) -> bool:
        """Whether p is below 0.05."""
        return self.p_value < 0.05


@dataclass(frozen=True, eq=False)
class PairedErrors(Record):
    """The mean absolute errors of two regressions, with a paired t-test.

    Attributes:
        before: The first model's.
        after: The second model's.
        interval: The 95% interval of `after` minus `before`.
        p_value: Two-sided.
        constant: The error of always predicting the median label.
    """

    before: float
    after: float
    interval: Interval
    p_value: float
    constant: float

    @classmethod
    def of(cls, before: Tensor, after: Tensor, targets: Tensor) -> "PairedErrors":
        """`before` and `after` have each image's absolute error."""
        changes, constant = (after - before).double(), float((targets - targets.median()).abs().mean())
        (low, high), p_value = (float(changes[0]),) * 2, float(len(changes) < 2 or not changes.any())
        if len(changes.unique()) > 1:
            test = ttest_1samp(changes.numpy(), 0)
            (low, high), p_value = map(float, test.confidence_interval()), float(test.pvalue)
        return cls(float(before.mean()), float(after.mean()), (low, high), p_value, constant)

    @property
    def significant(self) -> bool:
        """Whether p is below 0.05."""
        return self.p_value < 0.05


@dataclass(frozen=True, eq=False)
class Difference(Record):
    """An image on which the two models disagree.

    Attributes:
        image: Its name.
        label: Its true class, labels or value, if it has any.
        group: Its group, if it has one.
        before: The first model's prediction.
        after: The second model's prediction.
        outcome: "mended" if only the second is correct, "broken" if only the first is, "both wrong" or "unlabelled".
    """

    image: str
    label: str | None
    group: str | None
    before: str
    after: str
    outcome: Outcome


class Heatmap(NamedTuple):
    photo: Image.Image  # as the model saw it
    relevance: np.ndarray  # for what it predicted


class ExplainedDifference(NamedTuple):
    difference: Difference
    before: Heatmap
    after: Heatmap


@dataclass(frozen=True, eq=False)
class ModelComparison(Record):
    """The measurements. `Comparison` documents them, and adds their wording and their page."""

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
    errors: PairedErrors | None = optional()
    scoring: str | None = optional()

    @property
    def worsened(self) -> list[PairedTest]:
        """The classes and groups whose accuracy fell: significant drops first, and then the largest."""
        dropped = [test for test in (*(self.by_class or ()), *(self.by_group or ())) if test.change < 0]
        return sorted(dropped, key=lambda test: (not test.significant, test.change))


def compare_on_images(
    run: Run,
    before: Model,
    after: Model,
    examples: Sequence[Example],
    cue_images: Sequence[Example],
    config: CompareConfig,
) -> ModelComparison:
    """Run both models and compare their predictions. The `cue_images`, if any, show a class's cue without the class."""
    cue_class = None if config.target is None else class_index(before, config.target, partial=True)
    tasks, targets = match_tasks(before, after, examples)
    if cue_images and tasks[0].kind != "one class":
        raise InputError("Cue-only images can be scored only for a head that gives each image one class. Omit them.")
    first = _outputs(run, before, [*examples, *cue_images], config.batch_size, "Scoring the first model")
    second = _outputs(run, after, [*examples, *cue_images], config.batch_size, "Scoring the second model")
    predicted = (
        task.answers(task.logits(outputs[: len(examples)]))
        for task, outputs in zip(tasks, (first, second), strict=True)
    )
    compared = compare_predictions(tasks, examples, targets, *predicted, shown=0 if config.scores_only else SHOWN)
    if not cue_images or targets is None:
        return compared
    return _with_cue_scores(compared, match_classes(before, after), targets, first, second, cue_class)


def compare_predictions(
    tasks: tuple[Task, Task],
    examples: Sequence[Example],
    targets: Tensor | None,
    first: Tensor,
    second: Tensor,
    *,
    shown: int = SHOWN,
) -> ModelComparison:
    """Compare predictions that have already been made. The models run only to make the heatmaps.

    Args:
        tasks: Of the two models. An answer means the same in both.
        examples: The images.
        targets: Each image's true answer. None if there are no labels.
        first: The first model's answers.
        second: The second model's answers.
        shown: How many images of each outcome get heatmaps. Without labels, twice as many do.
    """
    task, differences = tasks[0], _differences(tasks[0], examples, targets, first, second)
    explained = [
        ExplainedDifference(
            differences[at],
            predicted_heatmap(tasks[0], examples[at], first[at], second[at]),
            predicted_heatmap(tasks[1], examples[at], second[at], first[at]),
        )
        for at in _varied(differences, 2 * shown if targets is None else shown)
    ]
    images, agreeing = len(examples), int(task.is_correct(first, second).sum())
    compared = ModelComparison(
        images=images,
        models=(tasks[0].model.name, tasks[1].model.name),
        agreement=agreeing / images,
        agreement_interval=wilson(agreeing, images),
        differences=list(differences.values()),
        _explained=explained,
        scoring=task.scoring,
    )
    return compared if targets is None else _with_scores(compared, task, examples, targets, first, second)


def _with_scores(
    compared: ModelComparison, task: Task, examples: Sequence[Example], targets: Tensor, first: Tensor, second: Tensor
) -> ModelComparison:
    groups = [example.group for example in examples]
    before, after = task.is_correct(first, targets), task.is_correct(second, targets)
    rows_before, rows_after = task.correct_by_class(first, targets), task.correct_by_class(second, targets)
    by_class = [_paired_test(rows_before[label], rows_after[label], label) for label in rows_before]
    members = group_members(task.class_labels(targets), groups)
    by_group = [_paired_test(before[at], after[at], *pair) for pair, at in members.items()]
    old, new = task.absolute_errors(first, targets), task.absolute_errors(second, targets)
    return replace(
        compared,
        before=task.scores(first, targets, groups),
        after=task.scores(second, targets, groups),
        paired=_paired_test(before, after),
        by_class=_adjusted(by_class),
        by_group=_adjusted(by_group) or None,
        errors=None if old is None or new is None else PairedErrors.of(old, new, targets),
    )


def _differences(
    task: Task, examples: Sequence[Example], targets: Tensor | None, first: Tensor, second: Tensor
) -> dict[int, Difference]:
    """Two regressions differ if only one is correct, or if both are wrong and further apart than the tolerance."""
    differ = ~task.is_correct(first, second)
    outcomes: dict[Outcome, Tensor] = {"unlabelled": differ}
    if targets is not None:
        before, after = task.is_correct(first, targets), task.is_correct(second, targets)
        outcomes = {"mended": after & ~before, "broken": before & ~after, "both wrong": differ & ~before & ~after}
    labels = None if targets is None else task.names(targets)
    old, new = task.names(first), task.names(second)
    found = sorted((at, outcome) for outcome, holds in outcomes.items() for at in holds.nonzero()[:, 0].tolist())
    return {
        at: Difference(examples[at].name, labels[at] if labels else None, examples[at].group, old[at], new[at], outcome)
        for at, outcome in found
    }


def _outputs(run: Run, model: Model, examples: Sequence[Example], batch_size: int, title: str) -> Tensor:
    outputs = predict(run, model, examples, batch_size, title)
    if not (finite := outputs.isfinite().all(1)).all():
        name = examples[int(finite.int().argmin())].name
        raise InputError(f"{model.name} gave NaN or infinity on {name} in {model.dtype}. Try --dtype float32.")
    return outputs


def _paired_test(before: Tensor, after: Tensor, label: str | None = None, group: str | None = None) -> PairedTest:
    """`before` and `after` say whether each model predicts each image correctly."""
    mended, broken = int((after & ~before).sum()), int((before & ~after).sum())
    return PairedTest(len(before), mended, broken, mcnemar_p(mended, broken), label, group)


def _adjusted(tests: Sequence[PairedTest]) -> list[PairedTest]:
    return [replace(test, p_value=p) for test, p in zip(tests, holm([test.p_value for test in tests]), strict=True)]


def _varied(differences: Mapping[int, Difference], count: int) -> list[int]:
    """Pick up to `count` images of each outcome, alternating between the kinds of change, the most common first."""
    kinds: dict[Outcome, dict[tuple[str | None, ...], list[int]]] = {}
    for at, difference in differences.items():
        kind = difference.before, difference.after, difference.group
        kinds.setdefault(difference.outcome, {}).setdefault(kind, []).append(at)
    chosen = []
    for of_outcome in kinds.values():
        chosen += in_turn(sorted(of_outcome.values(), key=len, reverse=True)[:count])[:count]
    return chosen


def predicted_heatmap(task: Task, example: Example, answer: Tensor, instead_of: Tensor) -> Heatmap:
    """Return a heatmap of why the model gives this answer. The method is fixed, so that two models compare fairly."""
    model, (output, sign) = task.model, task.explained(answer, instead_of)
    pixels = example.read(model.preprocess).pixels
    attribution = choose_method(model, CONTRASTIVE)(Request(model, pixels[None], Targets([Target(output)])))
    return Heatmap(model.preprocess.restore(pixels), sign * attribution.relevance[0].cpu().numpy())


def _with_cue_scores(
    compared: ModelComparison, match: ClassMatch, classes: Tensor, first: Tensor, second: Tensor, cue_class: int | None
) -> ModelComparison:
    """Add how well each model separates a class from its cue.

    `first` and `second` are the models' outputs on the labelled images, followed by those on the cue-only images.
    """
    cue = int(first[len(classes) :].argmax(1).mode().values) if cue_class is None else cue_class
    if not (classes == cue).any():
        raise InputError(
            f"The data have no image of {match.names[cue]!r} to compare with the cue. Add some, or give --target."
        )

    def scored(scores: ClassifierScores | None, outputs: Tensor, output: int) -> ClassifierScores:
        assert scores is not None
        real, cue_only = (outputs[:, output] - outputs.mean(1)).tensor_split([len(classes)])
        measured = separation(real[classes == cue], cue_only)
        return replace(scores, roc_auc=measured["roc_auc"], average_precision=measured["average_precision"])

    return replace(
        compared,
        before=scored(compared.before, first, cue),
        after=scored(compared.after, second, match.of_after.tolist().index(cue)),
        cue_class=match.names[cue],
    )
