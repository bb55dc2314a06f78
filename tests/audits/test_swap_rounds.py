"""A repair makes as many swaps as its head needs."""

import json
from functools import partial
from types import SimpleNamespace
from zlib import crc32

import pytest
import torch
import zoo
from audits import planted

import vitscope
from vitscope.audits import swap_rounds
from vitscope.audits.tasks.one_class import OneClass
from vitscope.audits.tasks.regression import Regression
from vitscope.audits.tasks.several_labels import SeveralLabels
from vitscope.runs.progress import watching

repair = partial(vitscope.repair, progress=False)
BUDGET, FIRST_ROUND = 640, 160


@pytest.fixture(autouse=True)
def small_rounds(quick, monkeypatch):
    changes = {
        "vitscope.audits.training_set.LEAST_PASSES": BUDGET,
        "vitscope.audits.swap_rounds.FIRST_ROUND": FIRST_ROUND,
        "vitscope.audits.swap_rounds.LEAST_ANSWERS": 30,
    }
    for name, value in changes.items():
        monkeypatch.setattr(name, value)
    return quick | changes


def test_an_easy_cue_takes_the_first_round_alone_and_is_gone(audited, home):
    result = repair(audited, test=home / "test.csv")
    assert result.swaps == FIRST_ROUND and result.helped and result.test.after.worst_group == 1


def test_a_head_that_keeps_changing_gets_every_swap_and_ends_as_in_one_round(audited, monkeypatch):
    """Noise in the features stands for a hard task."""
    exact = swap_rounds.made_features

    def noisy(run, head, made, *rest):
        features = exact(run, head, made, *rest)
        generators = (torch.Generator().manual_seed(crc32(example.name.encode())) for example in made)
        return features + torch.stack([torch.randn(features.shape[1], generator=each) for each in generators])

    monkeypatch.setattr(swap_rounds, "made_features", noisy)
    in_rounds = repair(audited)
    monkeypatch.setattr(swap_rounds, "FIRST_ROUND", BUDGET)
    at_once = repair(audited)
    assert in_rounds.swaps == at_once.swaps == BUDGET
    pixels = zoo.pixels(4, (planted.SIDE, planted.SIDE))
    zoo.assert_same(in_rounds.model.predict(pixels), at_once.model.predict(pixels), 0.01)


def test_swaps_go_on_until_each_cue_has_enough_answers_to_show_that_it_settled(cheat, monkeypatch):
    """Every image of one class has its mark, and only a few of the other do."""
    monkeypatch.setattr(swap_rounds, "LEAST_ANSWERS", 80)
    marked, plain = planted.examples(120, "own"), planted.examples(120, "none")
    examples = [marked[number] if number % 2 or number < 20 else plain[number] for number in range(120)]
    audit = vitscope.audit(cheat, examples, progress=False)
    common, rare = (next(cue.id for cue in audit.cues if cue.images == count) for count in (60, 10))
    assert repair(audit, ignore=[common]).swaps == FIRST_ROUND < repair(audit, ignore=[common, rare]).swaps


def test_a_look_is_not_settled_by_swaps_that_leave_it_as_it_is(audited):
    marks, look = [cue.id for cue in audited.cues if cue.ticked], next(c.id for c in audited.cues if c.kind == "look")
    assert repair(audited, ignore=[*marks, look]).swaps == BUDGET


def test_many_classes_get_a_larger_first_round(audited, monkeypatch):
    monkeypatch.setattr(swap_rounds, "FIRST_OF_A_CLASS", 120)
    assert repair(audited).swaps == 2 * 120


def test_two_processes_stop_after_the_same_later_round(audited, home, small_rounds, torchrun, tmp_path, monkeypatch):
    longer = {"vitscope.audits.swap_rounds.LEAST_ANSWERS": 50, "vitscope.audits.swap_rounds.FIRST_ROUND": 40}
    longer["vitscope.audits.swap_rounds.FIRST_OF_A_CLASS"] = 0
    for name, value in longer.items():
        monkeypatch.setattr(name, value)
    command = "repair", home / "audit", "--device=cpu", "--out", tmp_path / "two", "--json"
    assert 40 < json.loads(torchrun(*command, patch=small_rounds | longer).stdout)["swaps"] == repair(audited).swaps


def test_a_repair_that_stops_in_a_later_round_resumes_without_the_earlier_ones(audited, tmp_path, monkeypatch):
    monkeypatch.setattr(swap_rounds, "SETTLED", -1)
    monkeypatch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
    whole, totals = repair(audited), []

    def stop_in_the_second_round(title, done, total):
        if title == "Swapping cues" and not done:
            totals.append(total)
        if title == "Swapping cues" and len(totals) == 2 and done == 80:
            raise KeyboardInterrupt

    with watching(stop_in_the_second_round):
        with pytest.raises(KeyboardInterrupt):
            repair(audited, tmp_path)
        resumed = repair(audited, tmp_path)
    assert totals == [160, 160, 0, 80, 320]
    pixels = zoo.pixels(4, (planted.SIDE, planted.SIDE))
    zoo.assert_same(resumed.model.predict(pixels), whole.model.predict(pixels))


@pytest.mark.parametrize(
    ("is_correct", "first", "second", "target", "differ"),
    [
        (OneClass.is_correct, [1, 1, 0], [2, 1, 0], [0, 0, 0], [True, False, False]),
        (SeveralLabels.is_correct, [[0, 0], [0, 1]], [[0, 1], [0, 1]], [[1, 1], [1, 1]], [True, False]),
        (Regression.is_correct, [5, 0.9, 0.1], [8, 1.1, 0.5], [0, 0, 0], [True, True, False]),
    ],
)
def test_two_wrong_answers_can_differ(is_correct, first, second, target, differ):
    task = SimpleNamespace(tolerance=1, absolute_errors=lambda a, b: (a - b).abs())
    task.is_correct = partial(is_correct, task)
    assert swap_rounds.answers_differ(task, *map(torch.tensor, (first, second, target))).tolist() == differ


def test_blocks_are_tuned_on_every_swap(audited):
    assert repair(audited, blocks=1).swaps == BUDGET
