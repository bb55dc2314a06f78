"""A repair, step by step. The combination is ours; DFR (Kirichenko et al.) refits a head on labelled groups.

1. One pass gives the features that the head reads, of the images and of their swaps.
2. For each setting, heads are refitted with a fold left out. The setting with the least held-out loss wins.
3. The repair has helped if its held-out predictions are clearly better than the model's own, and no class pays for it.
4. If so, the head is refitted on all the images. Or the last blocks are trained, if that does better still.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.comparison import SHOWN, ModelComparison, compare_predictions
from vitscope.audits.fine_tuning import fine_tune
from vitscope.audits.layout import Pattern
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
SHARPNESS = 2 ** torch.arange(-1, 4.1, 0.25)  # factors on the logits
TUNED_GAIN = 0.99  # blocks are kept if they leave less than this share of the held-out loss
HELD_OUT = 600  # images; no more folds are left out than it takes to have these
FREER = 0.01  # the p-value at which a gain on the swaps alone counts
MOST_LOSS = 0.03  # of any class's accuracy

Head = tuple[Tensor, Tensor]  # weight and bias


class Repaired(NamedTuple):
    """weights:   those that `model` has in place of the original's.
    held_out:  the original against heads that were not fitted on the images and swaps that they are scored on.
    refusal:   why the original head is kept, if it is.
    blocks:    how many of the last blocks have changed.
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
    """The `rows`, with the `features` that the head reads of each, and its class."""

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
        """Each class, group and kind of row counts the same."""
        rows = [self.rows[place] for place in places]
        return balanced(self.classes[places].tolist(), [row.kind for row in rows], [row.example.group for row in rows])

    def fit(self, settings: RefitSettings, without: int | None = None) -> Head:
        places = self.places(set(range(FOLDS)) - {without})
        changed = [place for place in places if self.rows[place].is_changed]
        differences = self.features[changed] - self.features[[self.rows[place].original for place in changed]]
        fitted_on = self.features[places], self.classes[places], self.importance(places)
        return refit(self.head.weight, self.head.bias, *fitted_on, differences, settings)

    def loss(self, logits: Tensor, places: Sequence[int]) -> tuple[float, float]:
        """The least over `SHARPNESS`, and that factor. Classes that the data lack must keep their logits."""
        factors, importance = SHARPNESS if self.has_all_classes else torch.ones(1), self.importance(places)
        losses = [_cross_entropy(factor * logits, self.classes[places]) for factor in factors]
        least, best = (torch.stack(losses) @ importance.double()).min(0)
        return float(least), float(factors[best])


def _cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """Each row's. The usual form rounds to 0 at a margin of 17, and then rounding would choose between two repairs."""
    margins = logits.double() - logits.double().gather(1, classes[:, None])
    return F.softplus(margins.scatter(1, classes[:, None], -torch.inf).logsumexp(1))


class _Trial(NamedTuple):
    """The `logits` of the held-out rows at these `places`."""

    loss: float
    sharpness: float
    settings: RefitSettings
    places: list[int]
    logits: Tensor


def repair(
    run: Run,
    survey: Survey,
    head: LinearHead,
    patterns: Collection[Pattern],
    test: Sequence[Example],
    blocks: int,
    batch_size: int,
    seed: int,
) -> Repaired:
    """Make the model blind to these `patterns`. The `test` images only report."""
    original, rows = survey.model, training_rows(survey, patterns, seed)
    problem = Problem(head, rows, _features(run, head, rows, batch_size), survey.classes[[row.image for row in rows]])
    trial = _best_setting(run, problem)
    weights, tuned_blocks = head.named(*(trial.sharpness * part for part in problem.fit(trial.settings))), 0
    if blocks and (tuned := _tuned(run, problem, trial, blocks, batch_size, seed)):
        (weights, trial), tuned_blocks = tuned, blocks
    weights, trial = run.group.broadcast((weights, trial))
    model = with_weights(original, weights, f"{original.name} (repaired)")
    held_out = _held_out(problem, trial, model, shown=0 if test else SHOWN)
    if refusal := _refusal(held_out):
        model, weights, tuned_blocks = original, head.named(head.weight, head.bias), 0
    tested = _tested(run, head, model, weights, test, batch_size) if test else None
    return Repaired(model, weights, rows, trial.settings, held_out, refusal, tuned_blocks, tested)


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


def _best_setting(run: Run, problem: Problem) -> _Trial:
    images = sum(row.kind == "original" for row in problem.rows)
    folds = range(min(-(-HELD_OUT * FOLDS // images), FOLDS))
    kept = (1.0, 0.0) if problem.has_all_classes else (1.0,)
    candidates = [RefitSettings(*values) for values in product(kept, PAIR_WEIGHTS, PENALTIES)]
    places, share, trials = [problem.places([fold]) for fold in folds], run.group.share(candidates), []
    with run.bar("Choosing the settings", len(share)) as advance:
        for settings in share:
            logits = torch.cat([F.linear(problem.features[places[k]], *problem.fit(settings, k)) for k in folds])
            held_out = [place for of_fold in places for place in of_fold]
            trials.append(_Trial(*problem.loss(logits, held_out), settings, held_out, logits))
            trials = [min(trials, key=lambda trial: trial.loss)]
            advance(1)
    return min((trial for best in run.group.gather(trials) for trial in best), key=lambda trial: trial.loss)


def _tuned(
    run: Run, problem: Problem, trial: _Trial, blocks: int, batch_size: int, seed: int
) -> tuple[Weights, _Trial] | None:
    """The last blocks and the head, trained without the first fold; or None if the head alone does better there."""
    head, fitted, held_out = problem.head, problem.places(range(1, FOLDS)), problem.places([0])
    start = [trial.sharpness * part for part in problem.fit(trial.settings, without=0)]
    importance = torch.zeros(len(problem.rows)).index_copy(0, torch.tensor(fitted), problem.importance(fitted))
    logits = F.linear(problem.features, *start)
    model = with_weights(head.model, head.named(*start), head.model.name)
    pair_weight = trial.settings.pair_weight / trial.sharpness**2
    weights = head.named(*start) | fine_tune(
        run, model, blocks, problem.rows, problem.classes, importance, logits, pair_weight, batch_size, seed
    )
    examples = [_readable(problem.rows, place) for place in held_out]
    outputs = predict(run, with_weights(head.model, weights, model.name), examples, batch_size, "Scoring the blocks")
    tuned = outputs.log() if model.link == "identity" else outputs
    loss, untuned_loss = (problem.loss(each / trial.sharpness, held_out)[0] for each in (tuned, logits[held_out]))
    if loss < TUNED_GAIN * untuned_loss:
        return weights, trial._replace(loss=loss, places=held_out, logits=tuned)
    return None


def _readable(rows: Sequence[Row], place: int) -> Example:
    return rows[place if rows[place].is_changed else rows[place].original].example


def _held_out(problem: Problem, trial: _Trial, repaired: Model, shown: int) -> ModelComparison:
    """Each image counts once as it is and once swapped, since further swaps of it would be no new evidence."""
    first: dict[tuple[int, str], int] = {}
    for at, place in enumerate(trial.places):
        first.setdefault((problem.rows[place].image, problem.rows[place].kind), at)
    chosen = list(first.values())
    places = [trial.places[at] for at in chosen]
    examples = [replace(_readable(problem.rows, place), group=problem.rows[place].kind) for place in places]
    before = F.linear(problem.features[places], problem.head.weight, problem.head.bias)
    predicted = before.argmax(1), trial.logits[chosen].argmax(1)
    return compare_predictions(problem.head.model, repaired, examples, problem.classes[places], *predicted, shown=shown)


def _refusal(held_out: ModelComparison) -> str | None:
    assert held_out.paired is not None and held_out.by_class is not None
    swapped = [test for test in held_out.by_group or () if test.group == "swapped"]
    mended, broken = sum(test.mended for test in swapped), sum(test.broken for test in swapped)
    # Where a cue says much that is true, what is gained on the swaps is lost on the images as they are.
    is_freer = mcnemar_p(mended, broken, "greater") < FREER and held_out.paired.change > -MOST_LOSS
    if not (is_freer or (held_out.paired.significant and held_out.paired.change > 0)):
        return "the new head was not clearly better"
    # In a small class, one or two images are over the limit, and show nothing.
    # A class that a shortcut favoured must lose a little, so a loss counts once it is more than the whole has gained.
    limit = max(MOST_LOSS, held_out.paired.change)
    losers = [test for test in held_out.by_class if test.change < -limit and test.broken - test.mended > 2]
    if worst := min(losers, key=lambda test: test.change, default=None):
        return f"the new head cost the class {worst.label!r} {-100 * worst.change:.0f} points"
    return None


def _tested(
    run: Run, head: LinearHead, model: Model, weights: Weights, test: Sequence[Example], batch_size: int
) -> ModelComparison:
    """Where only the head differs, one pass serves both models."""
    features = collect(run, head.model, test, batch_size, "Scoring the test images", head.features)
    before = F.linear(features, head.weight, head.bias)
    if len(weights) == 2:
        after = F.linear(features, *weights.values())
    else:
        after = predict(run, model, test, batch_size, "Scoring the repaired model")
    return compare_predictions(head.model, model, test, classes_of(model, test), before.argmax(1), after.argmax(1))
