"""A repair, step by step. The combination is ours; DFR (Kirichenko et al.) refits a head on labelled groups.

1. One pass gives the head's input features for the images and for their swaps.
2. The settings are tuned by cross-validation: those with the lowest held-out loss win.
3. The repair has helped if its held-out predictions are clearly better than the model's own, and no class loses much.
4. If so, the head is refitted on all the images. Fine-tuned blocks are used instead if they do better still.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.comparison import SHOWN, ModelComparison, compare_predictions
from vitscope.audits.config import RepairConfig
from vitscope.audits.cue_maps import Pattern
from vitscope.audits.fine_tuning import Supervision, fine_tune
from vitscope.audits.survey import Survey
from vitscope.audits.training_set import FOLDS, Row, training_rows
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.metrics.statistics import mcnemar_p
from vitscope.models.heads import LinearHead, Weights, with_weights
from vitscope.models.model import Model
from vitscope.models.passes import collect, predict
from vitscope.models.refit import RefitSettings, balanced, refit
from vitscope.runs.run import Run
from vitscope.targets.labels import classes_of

PAIR_WEIGHTS, PENALTIES = (0.1, 1.0), (0.03, 0.3, 3.0)
LOGIT_SCALES = 2 ** torch.arange(-1, 4.1, 0.25)  # the inverse temperatures that are tried
TUNED_GAIN = 0.99  # fine-tuned blocks are kept if their held-out loss is below this share of the head's
HELD_OUT = 600  # cross-validation uses only as many folds as it takes to hold out this many images
SWAP_GAIN_LEVEL = 0.01  # the p-value below which a gain on the swapped images alone counts
MOST_LOSS = 0.03  # the accuracy that a class, or all images together, may lose

Head = tuple[Tensor, Tensor]  # weight and bias


class Repaired(NamedTuple):
    """What a repair produced.

    Attributes:
        model: The repaired model, or the original if the repair was refused.
        weights: The weights in which `model` may differ from the original.
        rows: The training set.
        settings: The settings that won.
        held_out: The original against the new heads, each scored on images and swaps that it was not fitted on.
        refusal: Why the original head is kept, or None if the repair helped.
        blocks: How many of the last blocks have changed.
        test: The original against `model` on the test images, if there are any.
    """

    model: Model
    weights: Weights
    rows: list[Row]
    settings: RefitSettings
    held_out: ModelComparison
    refusal: str | None
    blocks: int
    test: ModelComparison | None


@dataclass(frozen=True)
class Problem:
    """The training set as the head sees it: the input `features` and the class of each of the `rows`."""

    head: LinearHead
    rows: Sequence[Row]
    features: Tensor
    classes: Tensor

    @property
    def has_all_classes(self) -> bool:
        return len(self.classes.unique()) == len(self.head.weight)

    def places(self, folds: Collection[int]) -> list[int]:
        return [place for place, row in enumerate(self.rows) if row.fold in folds]

    def importance(self, places: Sequence[int]) -> Tensor:
        """Return weights under which every combination of class, group and kind of row counts the same."""
        rows = [self.rows[place] for place in places]
        return balanced(self.classes[places].tolist(), [row.kind for row in rows], [row.example.group for row in rows])

    def fit(self, settings: RefitSettings, without: int | None = None) -> Head:
        """Refit the head on all folds, or on all but the fold `without`."""
        places = self.places(set(range(FOLDS)) - {without})
        changed = [place for place in places if self.rows[place].is_changed]
        differences = self.features[changed] - self.features[[self.rows[place].original for place in changed]]
        fitted_on = self.features[places], self.classes[places], self.importance(places)
        return refit(self.head.weight, self.head.bias, *fitted_on, differences, settings)

    def loss(self, logits: Tensor, places: Sequence[int]) -> tuple[float, float]:
        """Return the lowest loss over `LOGIT_SCALES`, and the scale that gives it."""
        # Classes that are not in the data must keep their logits, so a head that has such classes is not scaled.
        factors = LOGIT_SCALES if self.has_all_classes else torch.ones(1)
        importance = self.importance(places)
        losses = [_cross_entropy(factor * logits, self.classes[places]) for factor in factors]
        least, best = (torch.stack(losses) @ importance.double()).min(0)
        return float(least), float(factors[best])


def _cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each row's loss. The usual formula rounds to 0 at a margin of 17, which would make good repairs tie."""
    margins = logits.double() - logits.double().gather(1, classes[:, None])
    return F.softplus(margins.scatter(1, classes[:, None], -torch.inf).logsumexp(1))


class _Candidate(NamedTuple):
    """Some settings, with their held-out `loss` at the best logit `scale`, and the `logits` of the rows at `places`."""

    loss: float
    scale: float
    settings: RefitSettings
    places: list[int]
    logits: Tensor


def repair(
    run: Run,
    survey: Survey,
    head: LinearHead,
    patterns: Collection[Pattern],
    test: Sequence[Example],
    config: RepairConfig,
) -> Repaired:
    """Refit the model to ignore these `patterns`. The `test` images are only scored, and affect no choice."""
    _check_unseen(test, survey)
    original, rows = survey.model, training_rows(survey, patterns, config.seed)
    features = _features(run, head, rows, config.batch_size)
    problem = Problem(head, rows, features, survey.classes[[row.image for row in rows]])
    best = _tune_settings(run, problem)
    weights = head.named(*(best.scale * part for part in problem.fit(best.settings)))
    changed_blocks = 0
    if config.blocks and (tuned := _try_fine_tuning(run, problem, best, config)):
        weights, best = tuned
        changed_blocks = config.blocks
    weights, best = run.group.broadcast((weights, best))

    model = with_weights(original, weights, f"{original.name} (repaired)")
    held_out = _compare_held_out(problem, best, model, shown=0 if test else SHOWN)
    if refusal := _refusal(held_out):
        model, weights, changed_blocks = original, head.named(head.weight, head.bias), 0
    tested = _compare_on_test(run, head, model, weights, test, config.batch_size) if test else None
    return Repaired(model, weights, rows, best.settings, held_out, refusal, changed_blocks, tested)


def _check_unseen(test: Sequence[Example], survey: Survey) -> None:
    """Raise if a test image was audited: it is the same file, or else has the same name and pixels."""

    def place(example: Example) -> Path | str:
        return Path(example.source).resolve() if isinstance(example.source, str | Path) else example.name

    def is_audited(example: Example) -> bool:
        if (twin := audited.get(key := place(example))) is None:
            return False
        preprocess = survey.model.preprocess
        return isinstance(key, Path) or torch.equal(example.read(preprocess).pixels, twin.read(preprocess).pixels)

    audited = {place(example): example for example in survey.examples} if test else {}
    if seen := next(filter(is_audited, test), None):
        raise InputError(
            f"The test image {seen.name} was audited, so the repair is fitted on it. "
            "Give --test other images, or choose their split with --split."
        )


def _features(run: Run, head: LinearHead, rows: Sequence[Row], batch_size: int) -> Tensor:
    originals = [row.example for row in rows if row.kind == "original"]
    changed = [place for place, row in enumerate(rows) if row.is_changed]
    swaps = [rows[place].example for place in changed]
    features = collect(run, head.model, originals, batch_size, "Reading the images", head.features)
    features = features[[row.original for row in rows]]
    features[changed] = collect(run, head.model, swaps, batch_size, "Swapping cues", head.features)
    if not features.isfinite().all():
        raise InputError(f"{head.model.name} returned NaN or infinity in {head.model.dtype}. Try --dtype float32.")
    return features


def _tune_settings(run: Run, problem: Problem) -> _Candidate:
    """Cross-validate every combination of settings, and return the best. The processes divide the combinations."""
    images = sum(row.kind == "original" for row in problem.rows)
    folds = range(min(math.ceil(HELD_OUT * FOLDS / images), FOLDS))
    places = [problem.places([fold]) for fold in folds]
    held_out = [place for of_fold in places for place in of_fold]
    kept = (1.0, 0.0) if problem.has_all_classes else (1.0,)
    share = run.group.share([RefitSettings(*values) for values in product(kept, PAIR_WEIGHTS, PENALTIES)])
    best: list[_Candidate] = []  # at most one, since the logits can be large
    with run.bar("Tuning the settings", len(share)) as advance:
        for settings in share:
            logits = torch.cat([F.linear(problem.features[places[k]], *problem.fit(settings, k)) for k in folds])
            candidate = _Candidate(*problem.loss(logits, held_out), settings, held_out, logits)
            best = [min([*best, candidate], key=attrgetter("loss"))]
            advance(1)
    return min(run.group.unshare(best), key=attrgetter("loss"))


def _try_fine_tuning(
    run: Run, problem: Problem, best: _Candidate, config: RepairConfig
) -> tuple[Weights, _Candidate] | None:
    """Train the head and the last blocks without the first fold. Return None unless they beat the head alone on it."""
    head, fitted, held_out = problem.head, problem.places(range(1, FOLDS)), problem.places([0])
    start = [best.scale * part for part in problem.fit(best.settings, without=0)]
    importance = torch.zeros(len(problem.rows)).index_copy(0, torch.tensor(fitted), problem.importance(fitted))
    logits = F.linear(problem.features, *start)
    model = with_weights(head.model, head.named(*start), head.model.name)
    supervision = Supervision(problem.classes, importance, logits, best.settings.pair_weight / best.scale**2)
    weights = head.named(*start) | fine_tune(run, model, problem.rows, supervision, config)

    examples = [_example_at(problem.rows, place) for place in held_out]
    tuned_model = with_weights(head.model, weights, model.name)
    outputs = predict(run, tuned_model, examples, config.batch_size, "Scoring the blocks")
    tuned = outputs.log() if model.link == "identity" else outputs
    loss, untuned_loss = (problem.loss(each / best.scale, held_out)[0] for each in (tuned, logits[held_out]))
    if loss < TUNED_GAIN * untuned_loss:
        return weights, best._replace(loss=loss, places=held_out, logits=tuned)
    return None


def _example_at(rows: Sequence[Row], place: int) -> Example:
    """A swap that changes nothing has no image of its own, so its original is returned."""
    return rows[place if rows[place].is_changed else rows[place].original].example


def _compare_held_out(problem: Problem, best: _Candidate, repaired: Model, shown: int) -> ModelComparison:
    """Each image counts once unchanged and once swapped, since more swaps of it would not be independent evidence."""
    first: dict[tuple[int, str], int] = {}
    for at, place in enumerate(best.places):
        first.setdefault((problem.rows[place].image, problem.rows[place].kind), at)
    chosen = list(first.values())
    places = [best.places[at] for at in chosen]
    examples = [replace(_example_at(problem.rows, place), group=problem.rows[place].kind) for place in places]
    before = F.linear(problem.features[places], problem.head.weight, problem.head.bias)
    predicted = before.argmax(1), best.logits[chosen].argmax(1)
    return compare_predictions(problem.head.model, repaired, examples, problem.classes[places], *predicted, shown=shown)


def _refusal(held_out: ModelComparison) -> str | None:
    """Return why the new head is not good enough, or None if it is."""
    assert held_out.paired is not None and held_out.by_class is not None
    swapped = [test for test in held_out.by_group or () if test.group == "swapped"]
    mended, broken = sum(test.mended for test in swapped), sum(test.broken for test in swapped)
    # If a cue really does predict the class, the gain on the swaps is offset by a loss on the original images.
    is_better_on_swaps = mcnemar_p(mended, broken, "greater") < SWAP_GAIN_LEVEL and held_out.paired.change > -MOST_LOSS
    if not (is_better_on_swaps or (held_out.paired.significant and held_out.paired.change > 0)):
        return "the new head was not clearly better"
    # A class that the shortcut favoured is bound to lose a little, so it may lose as much as the overall gain.
    # In a small class, one or two images would exceed the limit without showing anything, so it takes three.
    limit = max(MOST_LOSS, held_out.paired.change)
    losers = [test for test in held_out.by_class if test.change < -limit and test.broken - test.mended > 2]
    if worst := min(losers, key=lambda test: test.change, default=None):
        return f"the new head lowered the accuracy on {worst.label!r} by {-100 * worst.change:.0f} percentage points"
    return None


def _compare_on_test(
    run: Run, head: LinearHead, model: Model, weights: Weights, test: Sequence[Example], batch_size: int
) -> ModelComparison:
    """If only the head differs, one pass serves both models."""
    features = collect(run, head.model, test, batch_size, "Scoring the test images", head.features)
    before = F.linear(features, head.weight, head.bias)
    if len(weights) == 2:
        after = F.linear(features, *weights.values())
    else:
        after = predict(run, model, test, batch_size, "Scoring the repaired model")
    return compare_predictions(head.model, model, test, classes_of(model, test), before.argmax(1), after.argmax(1))
