"""A repair, step by step. The combination is ours; DFR (Kirichenko et al.) refits a head on labelled groups.

1. The model gives the head's input features for as many swaps and controls as the head needs (`swap_rounds.py`). Those
   of the images come from the audit.
2. The head is refitted on all of them. It is also refitted without each fold, to give held-out predictions.
3. Those predictions, and any test images, decide the outcome (`judging.py`). If it is "failed", the original head
   is kept. Otherwise the audit's cues are tested again, on the repaired model.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.auditing import audit_repaired
from vitscope.audits.comparison import SHOWN, ModelComparison, compare_predictions
from vitscope.audits.config import AuditConfig, RepairConfig
from vitscope.audits.cue_selection import Choice
from vitscope.audits.cues import Cue
from vitscope.audits.fine_tuning import Supervision, fine_tune
from vitscope.audits.head_fitting import PAIR_WEIGHT, Head, Problem
from vitscope.audits.judging import LEAST_OF_A_CLASS, Accuracies, Evidence, Reason, judge, outcome_of
from vitscope.audits.real_images import LEAST_DISAGREEING, Gain, disagreeing, unseen_images
from vitscope.audits.remaining import RemainingDependence, Scorer, measure_reliance
from vitscope.audits.swap_precision import model_for_swaps
from vitscope.audits.swap_rounds import made_features, problem_in_rounds
from vitscope.audits.training_set import Row, held_out_folds, row_of, training_rows
from vitscope.data.example import Example
from vitscope.metrics.statistics import wilson
from vitscope.models.heads import LinearHead, Weights, with_weights
from vitscope.models.model import Model
from vitscope.models.passes import collect, predict
from vitscope.models.refit import RefitSettings, balanced
from vitscope.runs.run import Run

TUNED_GAIN = 0.99  # fine-tuned blocks are kept if their held-out loss is below this share of the head's
JUDGING_FOLD, CHOOSING_FOLD = 0, 1  # blocks are trained on neither


class Repaired(NamedTuple):
    """What a repair produced.

    Attributes:
        model: The repaired model, or the original if the repair failed.
        weights: The weights in which `model` may differ from the original.
        rows: The training set.
        settings: The settings of the refit.
        blocks: How many of the last blocks have changed.
        held_out: The original against the new heads, each scored on images and swaps that it was not fitted on.
        test_copies: The number of test images that were left out as copies.
        kept_labels: Of a head with several labels, the audited ones that were not refitted.
        evidence: What was measured about the new head.
        reason: What decided the outcome.
        cues_after: The audit's cues, as they measure on the repaired model. None if the repair failed.
    """

    model: Model
    weights: Weights
    rows: list[Row]
    settings: RefitSettings
    blocks: int
    held_out: ModelComparison
    test_copies: int
    kept_labels: list[str]
    evidence: Evidence
    reason: Reason
    cues_after: list[Cue] | None


class _Candidate(NamedTuple):
    """New weights, and how they do on images that they were not fitted on.

    Attributes:
        weights: The new weights.
        blocks: How many of the last blocks they change.
        folds: The held-out folds.
        logits: The logits of each row of the training set. Only those in `folds` are filled in.
        score: From other images of those folds, their features in the original model and their folds, to their logits.
    """

    weights: Weights
    blocks: int
    folds: Sequence[int]
    logits: Tensor
    score: Callable[[Sequence[Example], Tensor, Sequence[int]], Tensor]


def repair(run: Run, choice: Choice, head: LinearHead, test: Sequence[Example], config: RepairConfig) -> Repaired:
    """Refit the model to ignore the chosen cues. The `test` images decide only whether the result is kept."""
    survey, task, original = choice.survey, choice.survey.task, choice.survey.model
    run.hold(survey.originals.keeping())
    unseen = unseen_images(run, survey, test)
    head = replace(head, model=model_for_swaps(survey, config.batch_size))
    rows = training_rows(survey, choice.patterns, config.seed)
    problem = problem_in_rounds(run, choice, head, rows, config)
    candidate = (_fine_tuned(run, problem, config) if config.blocks else None) or _refitted(run, problem)

    model = with_weights(original, candidate.weights, f"{original.name} (repaired)")
    held_out = _compare_held_out(problem, candidate, model, shown=0 if test else SHOWN)
    evidence = _held_out_evidence(run, choice, problem, candidate, config)
    if test:
        tested, gain = _compare_on_test(run, problem, model, candidate, unseen.examples, config.batch_size)
        evidence = evidence._replace(test=gain, tested=tested, test_chance=task.chance(task.targets(unseen.examples)))
    reason, weights, blocks = run.group.broadcast(judge(evidence)), candidate.weights, candidate.blocks
    if outcome_of(reason) == "failed":
        model, weights, blocks, cues_after = original, head.named(head.weight, head.bias), 0, None
    else:
        cues_after = _audited_again(run, choice, model, problem, candidate, config)
    return Repaired(
        model,
        weights,
        list(problem.rows),
        problem.settings,
        blocks,
        held_out,
        unseen.copies,
        problem.kept_labels,
        evidence,
        reason,
        cues_after,
    )


def _audited_again(
    run: Run, choice: Choice, model: Model, problem: Problem, candidate: _Candidate, config: RepairConfig
) -> list[Cue]:
    """Only the images of the training set have predictions, so only they can be swapped."""
    survey, task, places = choice.survey, replace(problem.task, model=model), problem.outside((), "original")
    images, targets = [problem.rows[place].image for place in places], problem.targets[places]
    if candidate.blocks:
        examples = [survey.examples[image] for image in images]
        logits = task.logits(predict(run, model, examples, config.batch_size, "Predicting again"))
    else:
        logits = F.linear(problem.features[places], *candidate.weights.values())
    predictions = task.predictions(logits)
    margins = task.correct_margins(predictions, targets)
    correct, odds = torch.zeros_like(survey.correct), torch.zeros(len(survey.correct), *margins.shape[1:])
    correct[images], odds[images] = task.is_correct(predictions.predicted, targets), margins
    again = replace(survey, reader=replace(survey.reader, model=model), task=task, correct=correct, odds=odds)
    return audit_repaired(run, again, choice.audit, AuditConfig(batch_size=config.batch_size, seed=config.seed + 1))


def _by_fold(heads: dict[int, Head], features: Tensor, folds: Sequence[int]) -> Tensor:
    """Return each row's logits under the head of its fold, or zeros if that fold has none."""
    logits, numbers = torch.zeros(len(features), len(next(iter(heads.values()))[0])), torch.tensor(folds)
    for fold, head in heads.items():
        logits[numbers == fold] = F.linear(features[numbers == fold], *head)
    return logits


def _refitted(run: Run, problem: Problem) -> _Candidate:
    """The processes divide the fits."""
    folds = held_out_folds(problem.rows)
    share, fitted = run.group.share([[], *([fold] for fold in folds)]), []
    with run.bar("Refitting the head", len(share)) as advance:
        for without in share:
            fitted.append(problem.fit(without))
            advance(1)
    whole, *others = run.group.unshare(fitted)
    heads, places = dict(zip(folds, others, strict=True)), problem.places(folds)
    logits = _by_fold(heads, problem.features, [row.fold for row in problem.rows])
    weights = problem.head.named(*problem.calibrated(whole, logits[places], places))
    return _Candidate(weights, 0, folds, logits, lambda _, features, numbers: _by_fold(heads, features, numbers))


def _fine_tuned(run: Run, problem: Problem, config: RepairConfig) -> _Candidate | None:
    """Train the head and the last blocks. Return None unless they beat the head alone."""
    head, held_out = problem.head, (JUDGING_FOLD, CHOOSING_FOLD)
    fitted, choosing, places = problem.outside(held_out), problem.places([CHOOSING_FOLD]), problem.places(held_out)
    unscaled = run.group.broadcast(problem.fit(held_out))
    untuned_loss, scale = problem.loss(F.linear(problem.features[choosing], *unscaled), choosing)
    start = [scale * part for part in unscaled]
    importance = torch.zeros(len(problem.rows)).index_copy(0, torch.tensor(fitted), problem.importance(fitted))
    supervision = Supervision(problem.classes, importance, F.linear(problem.features, *start), PAIR_WEIGHT / scale**2)
    model = with_weights(head.model, head.named(*start), head.model.name)
    weights = run.group.broadcast(head.named(*start) | fine_tune(run, model, problem.rows, supervision, config))
    tuned = with_weights(head.model, weights, model.name)

    def score(examples: Sequence[Example], *_: object) -> Tensor:
        return problem.task.logits(predict(run, tuned, examples, config.batch_size, "Scoring the blocks"))

    logits = torch.zeros_like(supervision.logits)
    logits[places] = score([problem.rows[row_of(problem.rows, place)].example for place in places])
    if problem.loss(logits[choosing] / scale, choosing)[0] < TUNED_GAIN * untuned_loss:
        return _Candidate(weights, config.blocks, [JUDGING_FOLD], logits, score)
    return None


def _once_each(problem: Problem, places: Sequence[int]) -> list[int]:
    """Keep one row of each kind for each image, since more swaps of it would not be independent evidence."""
    first: dict[tuple[int, str], int] = {}
    for place in places:
        first.setdefault((problem.rows[place].image, problem.rows[place].kind), place)
    return list(first.values())


def _compare_held_out(problem: Problem, candidate: _Candidate, repaired: Model, shown: int) -> ModelComparison:
    places = _once_each(problem, problem.places(candidate.folds, "original", "swapped", "clean"))
    examples = [
        replace(problem.rows[row_of(problem.rows, place)].example, group=problem.rows[place].kind) for place in places
    ]
    before = F.linear(problem.features[places], problem.head.weight, problem.head.bias)
    tasks = problem.task, replace(problem.task, model=repaired)
    predicted = map(problem.task.answers, (before, candidate.logits[places]))
    return compare_predictions(tasks, examples, problem.targets[places], *predicted, shown=shown)


def _held_out_evidence(
    run: Run, choice: Choice, problem: Problem, candidate: _Candidate, config: RepairConfig
) -> Evidence:
    head, task, rows, classes, targets = problem.head, problem.task, problem.rows, problem.classes, problem.targets
    originals = problem.places(candidate.folds, "original")
    made = problem.places(candidate.folds, "swapped", "control") or originals
    plain = {fold: problem.fit_without_swaps([fold]) for fold in candidate.folds}
    before = F.linear(problem.features, head.weight, head.bias)
    refitted = _by_fold(plain, problem.features, [row.fold for row in rows])
    correct = torch.stack(
        [task.is_correct(task.answers(each), targets) for each in (before, refitted, candidate.logits)]
    )
    unchanged = Accuracies(*(correct[:, originals].float() @ balanced(classes[originals].tolist())).tolist())
    on_made = Accuracies(*(correct[:, made].float() @ problem.importance(made)).tolist())
    voters = len({rows[place].image for place in made})

    conflicts = disagreeing(choice.survey, choice.patterns, [rows[place].image for place in originals])
    gain = None
    if conflicts is not None and conflicts.sum() >= LEAST_DISAGREEING:
        correct_before, _, correct_after = correct[:, originals]
        gain = Gain.of(correct_before, correct_after, classes[originals], conflicts.tolist())

    def both_logits(examples: Sequence[Example], folds: Sequence[int]) -> tuple[Tensor, Tensor]:
        features = made_features(run, head, examples, config.batch_size, "Measuring what remains")
        return F.linear(features, head.weight, head.bias), candidate.score(examples, features, folds)

    old, new = (task.typical_margin(each[originals], targets[originals]) for each in (before, candidate.logits))
    held_out, scorer, remaining = [rows[place] for place in originals], Scorer(both_logits, (old, new)), []
    left_in = [(ids, choice.survey.find(ids), False) for ids in choice.left_in]
    for ids, patterns, is_swapped in [(choice.ids, choice.patterns, True), *left_in]:
        if measured := measure_reliance(choice.survey, patterns, held_out, scorer, config.seed):
            remaining.append(RemainingDependence(ids, is_swapped, *measured))
    sizes = classes[problem.outside((), "original")].bincount()
    return Evidence(
        unchanged=unchanged,
        made=on_made,
        beats_chance=wilson(round(on_made.after * voters), voters)[0] > task.chance(targets),
        checked_classes=int((sizes >= LEAST_OF_A_CLASS).sum()),
        is_proven=choice.is_proven,
        remaining=remaining,
        disagreeing=None if conflicts is None else int(conflicts.sum()),
        held_out=gain,
        test=None,
        tested=None,
    )


def _compare_on_test(
    run: Run, problem: Problem, model: Model, candidate: _Candidate, test: Sequence[Example], batch_size: int
) -> tuple[ModelComparison, Gain]:
    """If only the head differs, one pass serves both models."""
    head, task, targets = problem.head, problem.task, problem.task.targets(test)
    features = collect(run, head.model, test, batch_size, "Scoring the test images", head.features)
    if candidate.blocks:
        logits = task.logits(predict(run, model, test, batch_size, "Scoring the repaired model"))
    else:
        logits = F.linear(features, *candidate.weights.values())
    before, after = task.answers(F.linear(features, head.weight, head.bias)), task.answers(logits)
    correct = task.is_correct(before, targets), task.is_correct(after, targets)
    gain = Gain.of(*correct, task.classes(targets), [example.group for example in test])
    return compare_predictions((task, replace(task, model=model)), test, targets, before, after), gain
