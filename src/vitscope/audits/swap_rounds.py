"""Running the model on a repair's swaps, in rounds, until the new head's answers have settled.

Each round doubles the swaps. After it, the head is refitted with all of them and with the first half, and both are
asked about held-out images. Only how often they differ is looked at, and not which is right, so those images can still
judge the result.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.config import RepairConfig
from vitscope.audits.cue_maps import Pattern
from vitscope.audits.cue_selection import Choice
from vitscope.audits.head_fitting import Problem
from vitscope.audits.output_fitting import problem_type
from vitscope.audits.survey import Survey
from vitscope.audits.swaps import Swap
from vitscope.audits.tasks.task import Task
from vitscope.audits.training_set import Row, held_out_folds
from vitscope.data.dataset import read_pixels
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.heads import LinearHead
from vitscope.models.passes import collect
from vitscope.models.precision import lowered
from vitscope.runs.run import Run

FIRST_ROUND, FIRST_OF_A_CLASS = 1000, 40  # swaps and controls, whichever of these is more
SETTLED = 0.02  # the head has settled once a doubling changes no more than this share of its held-out answers
LEAST_ANSWERS = 200  # swaps and controls of each cue. Fewer cannot show that, so a rare cue gets more rounds.
WORTH_TESTING = 1.25  # a round takes all the swaps, unless there are this many times as many as it would take
SPOT_CHECKS, ROUNDING = 4, 1e-4  # on this many images, the audit's features must agree with new ones this closely


def problem_in_rounds(run: Run, choice: Choice, head: LinearHead, rows: Sequence[Row], config: RepairConfig) -> Problem:
    """Return the problem of refitting the head, on as many of the `rows` as that needs. Blocks are given all."""
    survey, batch_size = choice.survey, config.batch_size
    features, targets = _original_features(run, survey, head, rows, batch_size), survey.targets[_images(rows)]
    first_round = max(FIRST_ROUND, FIRST_OF_A_CLASS * len(survey.classes.unique()))

    @cache  # a problem remembers its fits, and one round's whole is the next one's half
    def up_to(end: int) -> Problem:
        return problem_type(survey.task)(head, survey.task, rows[:end], features[:end], targets[:end])

    swapper = survey.swapper(choice.patterns)
    done, passes = 0, math.inf if config.blocks else first_round
    while True:
        end = _end_after(rows, passes) if _end_after(rows, WORTH_TESTING * passes) < len(rows) else len(rows)
        changed = [place for place in range(done, end) if rows[place].is_changed]
        if changed:
            swapper.measure_ahead(rows[place].image for place in changed)
            made = [rows[place].example for place in changed]
            features[changed] = made_features(run, head, made, batch_size, "Swapping cues")
        if not features.isfinite().all():
            raise InputError(f"{head.model.name} returned NaN or infinity in {head.model.dtype}. Try --dtype float32.")
        if end == len(rows) or _has_settled(run, choice, up_to(_end_after(rows, passes / 2)), up_to(end)):
            return up_to(end)
        done, passes = end, 2 * passes


def made_features(run: Run, head: LinearHead, made: Sequence[Example], batch_size: int, title: str) -> Tensor:
    def read(pixels: Tensor) -> Tensor:
        with lowered(head.model.precision.product_dtype):
            return head.features(pixels)

    return collect(run, head.model, made, batch_size, title, read)


def _images(rows: Sequence[Row]) -> list[int]:
    return [row.image for row in rows]


def _end_after(rows: Sequence[Row], passes: float) -> int:
    """How many rows it takes to spend these passes on swaps and controls. A swap is never parted from its control."""
    for place, row in enumerate(rows):
        if row.kind == "swapped" and passes <= 0:
            return place
        passes -= row.is_changed and row.kind != "clean"
    return len(rows)


def _has_settled(run: Run, choice: Choice, half: Problem, whole: Problem) -> bool:
    """The real images must keep their answers, and so must the swaps of each cue. Every class counts the same."""
    folds = held_out_folds(whole.rows)
    groups = [whole.places(folds, "original"), *(_swaps_of(choice, cue, whole, folds) for cue in choice.patterns)]
    if min(map(len, groups)) < LEAST_ANSWERS:
        return False
    share, differs = run.group.share(folds), torch.zeros(len(whole.rows))
    with run.bar("Testing whether more swaps are needed", len(share)) as advance:
        for fold in share:
            places = whole.places([fold])
            logits = (F.linear(whole.features[places], *problem.fit([fold])) for problem in (half, whole))
            first, second = map(whole.task.answers, logits)
            differs[places] = answers_differ(whole.task, first, second, whole.targets[places]).float()
            advance(1)
    differs = torch.stack(run.group.gather(differs)).sum(0)
    return all(differs[places] @ whole.importance(places) <= SETTLED for places in groups)


def _swaps_of(choice: Choice, pattern: Pattern, problem: Problem, folds: Sequence[int]) -> list[int]:
    """The rows in these folds whose swap moves this cue, with their controls."""
    swapper, places = choice.survey.swapper([pattern]), []
    for place in problem.places(folds, "swapped"):
        row = problem.rows[place]
        assert row.donor is not None and row.partner is not None
        if swapper.changes(Swap(row.image, row.donor)):
            places += [place, row.partner]
    return places


def answers_differ(task: Task, first: Tensor, second: Tensor, targets: Tensor) -> Tensor:
    """Two numbers differ if they are far apart, or if only one of them is close enough to the target."""
    return ~task.is_correct(first, second) | (task.is_correct(first, targets) != task.is_correct(second, targets))


def _original_features(run: Run, survey: Survey, head: LinearHead, rows: Sequence[Row], batch_size: int) -> Tensor:
    """For each row, the features of its original."""
    if (audited := _audited_features(run, survey, head, batch_size)) is not None:
        return audited[_images(rows)]
    originals = [row.example for row in rows if row.kind == "original"]
    features = collect(run, head.model, originals, batch_size, "Reading the images", head.features)
    return features[[row.original for row in rows]]


def _audited_features(run: Run, survey: Survey, head: LinearHead, batch_size: int) -> Tensor | None:
    """The features that the audit kept, unless the model now gives others, after training or in another precision."""
    if survey.head_features is None:
        return None
    every = len(survey.examples) // SPOT_CHECKS + 1
    kept, checked = survey.head_features[::every], survey.examples[::every]
    now = torch.cat([head.features(pixels) for pixels in read_pixels(checked, head.model.preprocess).split(batch_size)])
    agree = now.shape == kept.shape and bool((now - kept).norm() <= ROUNDING * kept.norm())
    return survey.head_features if run.group.broadcast(agree) else None
