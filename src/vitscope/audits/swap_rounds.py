"""Running the model on a repair's swaps, in rounds, until more of them would no longer change the new head.

Each round doubles the swaps. After it, the head is refitted with all of them and with the first half, and both are
asked about held-out images. Only how often they differ is looked at, and not which is right, so those images can still
judge the result.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.config import RepairConfig
from vitscope.audits.cue_selection import Choice
from vitscope.audits.head_fitting import Problem
from vitscope.audits.output_fitting import problem_type
from vitscope.audits.survey import Survey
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
LEAST_ANSWERS = 200  # for each cue. Fewer cannot show that, so a rare cue gets all the swaps.
SPOT_CHECKS, ROUNDING = 4, 1e-4  # on this many images, the audit's features must agree with new ones this closely


def problem_in_rounds(run: Run, choice: Choice, head: LinearHead, rows: Sequence[Row], config: RepairConfig) -> Problem:
    """Return the problem of refitting the head, on as many of the `rows` as that needs. Blocks are given all."""
    survey, batch_size = choice.survey, config.batch_size
    features, targets = _original_features(run, survey, head, rows, batch_size), survey.targets[_images(rows)]
    first_round = max(FIRST_ROUND, FIRST_OF_A_CLASS * len(survey.classes.unique()))

    def up_to(end: int) -> Problem:
        return problem_type(survey.task)(head, survey.task, rows[:end], features[:end], targets[:end])

    done, passes = 0, math.inf if config.blocks else first_round
    while True:
        end = _end_after(rows, passes)
        changed = [place for place in range(done, end) if rows[place].is_changed]
        if changed:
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
    rows, task = whole.rows, whole.task
    folds = held_out_folds(sum(row.kind != "original" for row in rows))
    made, groups = whole.places(folds, "swapped", "control"), [whole.places(folds, "original")]
    for pattern in choice.patterns:
        shows = choice.survey.swapper([pattern]).shows | (pattern.kind == "look")
        groups.append([at for at in made if shows[rows[at].image] or shows[rows[at].donor]])
    if min(map(len, groups)) < LEAST_ANSWERS:
        return False
    differs = torch.zeros(len(rows))
    with run.bar("Testing whether more swaps are needed", len(folds)) as advance:
        for fold in folds:
            places = whole.places([fold])
            logits = (F.linear(whole.features[places], *problem.fit([fold])) for problem in (half, whole))
            with_half, with_all = (task.is_correct(task.answers(each), whole.targets[places]) for each in logits)
            differs[places] = (with_half != with_all).float()
            advance(1)
    return run.group.broadcast(all(differs[places] @ whole.importance(places) <= SETTLED for places in groups))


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
