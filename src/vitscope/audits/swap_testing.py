"""Making the swaps of some cues and running the model on them. `trials.py` decides what they show."""

import random
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor

from vitscope.audits.candidates import Associations, find_rivals
from vitscope.audits.config import AuditConfig
from vitscope.audits.cue_maps import Pattern
from vitscope.audits.survey import Survey
from vitscope.audits.swap_precision import model_for_swaps
from vitscope.audits.trials import Due, Trial, Trials, plan, run_trials
from vitscope.models.passes import collect
from vitscope.models.precision import lowered
from vitscope.runs.run import Run

MOST_TRIALS = 240  # of one cue, times the `effort`


def swap_cues(
    run: Run, survey: Survey, tested: Mapping[Pattern, bool], goes_with: Associations, config: AuditConfig, passes: int
) -> dict[Pattern, Trials]:
    trials = _plan_trials(survey, tested, find_rivals(survey, goes_with), config)
    _run_trials(run, survey, list({id(each): each for each in trials.values()}.values()), config.batch_size, passes)
    return trials


def _plan_trials(
    survey: Survey, tested: Mapping[Pattern, bool], rivals: Mapping[Pattern, list[Pattern]], config: AuditConfig
) -> dict[Pattern, Trials]:
    """`tested` says of each cue whether it is decisive. Marks that are swapped together share their trials."""
    classes, voters = survey.classes.numpy(), survey.correct.numpy() & survey.distinct
    rng, shared = random.Random(config.seed), dict[frozenset[Pattern], Trials]()
    trials, present, most = {}, np.unique(classes).tolist(), MOST_TRIALS * config.effort
    for pattern, is_decisive in tested.items():
        swapped = frozenset([pattern, *rivals.get(pattern, ())])
        if swapped not in shared:
            swapper, shows = survey.swapper(swapped), survey.layout.shows(pattern)
            if len(swapped) > 1:
                shows = swapper.shows
            planned = plan(swapper, shows, classes, voters, rng, most)
            is_look, is_cut_short = pattern.kind == "look", len(planned) == most
            shared[swapped] = Trials(swapper, planned, present, is_decisive, is_look, is_cut_short=is_cut_short)
        if shared[swapped].planned:
            trials[pattern] = shared[swapped]
    return trials


def _run_trials(run: Run, survey: Survey, trials: Sequence[Trials], batch_size: int, passes: int) -> None:
    model, task, rounds = model_for_swaps(survey, batch_size), survey.task, count(1)

    def predict(pixels: Tensor) -> Tensor:
        with lowered(model.precision.product_dtype):
            return task.logits(model.predict(pixels, batch_size))

    def run_round(due: Due) -> int:
        """A swap that changes nothing needs no pass."""
        assert survey.odds is not None
        survey.looks.measure_ahead(pair.swap.recipient for cue, pair in due if cue.is_look)
        swaps = [(cue.swapper, swap) for cue, pair in due for swap in pair]
        changed = [place for place, (swapper, swap) in enumerate(swaps) if swapper.changes(swap)]
        left = torch.ones(len(swaps))
        if changed:
            examples = [swapper.example(swap) for swapper, swap in map(swaps.__getitem__, changed)]
            logits = collect(run, model, examples, batch_size, f"Swapping cues, round {next(rounds)}", predict)
            recipients = [swaps[place][1].recipient for place in changed]
            donors = [due[place // 2][1].swap.donor for place in changed]  # a control is judged as its swap is
            answers = survey.targets[recipients], survey.targets[donors]
            left[changed] = task.share_left(logits, *answers, survey.odds[recipients])
        for (cue, pair), shares in zip(due, left.view(-1, 2).tolist(), strict=True):
            cue.done.append(Trial(int(survey.classes[pair.swap.recipient]), *shares))
        return len(changed)

    run_trials(trials, passes, run_round)
