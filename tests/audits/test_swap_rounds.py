"""A repair makes as many swaps as its head needs."""

from functools import partial
from zlib import crc32

import pytest
import torch
import zoo
from audits import planted

import vitscope
from vitscope.audits import swap_rounds

repair = partial(vitscope.repair, progress=False)
BUDGET, FIRST_ROUND = 640, 160


@pytest.fixture(autouse=True)
def small_rounds(quick, monkeypatch):
    monkeypatch.setattr("vitscope.audits.training_set.LEAST_PASSES", BUDGET)
    for name, value in {"FIRST_ROUND": FIRST_ROUND, "LEAST_ANSWERS": 30}.items():
        monkeypatch.setattr(swap_rounds, name, value)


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


def test_swaps_go_on_until_each_cue_has_enough_answers_to_show_that_it_settled(cheat):
    """Every image of one class has its mark, and only a few of the other do."""
    marked, plain = planted.examples(120, "own"), planted.examples(120, "none")
    examples = [marked[number] if number % 2 or number < 20 else plain[number] for number in range(120)]
    audit = vitscope.audit(cheat, examples, progress=False)
    common, rare = (next(cue.id for cue in audit.cues if cue.images == count) for count in (60, 10))
    assert repair(audit, ignore=[common]).swaps == FIRST_ROUND < repair(audit, ignore=[common, rare]).swaps


def test_blocks_are_tuned_on_every_swap(audited):
    assert repair(audited, blocks=1).swaps == BUDGET
