"""The test that each picture carries."""

import json

import pytest
import talkers
import torch
import toys
import zoo
from toys import spot

import vitscope
from vitscope.attribution.base import Attribution
from vitscope.attribution.registry import Method
from vitscope.data.images import SAMPLE
from vitscope.metrics.check import Checker
from vitscope.targets.resolving import Target

ONES = torch.ones(3, 32, 32)


def fixed(relevance):
    return Method("fixed", lambda request: Attribution(relevance[None], request.model.predict(request.pixels)))


def test_the_scores_are_the_models_with_those_patches_hidden():
    weights = torch.ones(32, 32) + 20 * spot(1, 2) + 10 * spot(2, 2)
    model = toys.reader(lambda x: (x.mean(1) * weights).sum((1, 2))[:, None] / 64, mean=(0.485, 0.456, 0.406))
    check = vitscope.explain(model, ONES, method="input-x-grad").check  # a tenth is 2 of the 16 patches
    assert (check.score, check.top_hidden) == pytest.approx((46, 46 - 21 - 11), abs=1e-3)
    assert 46 - 22 < check.random_hidden <= 46 - 2 + 1e-3
    wrong = vitscope.explain(model, ONES, method=fixed(spot(0, 0) + spot(0, 1))).check
    assert wrong.top_hidden == pytest.approx(44, abs=1e-3) and wrong.random_hidden == check.random_hidden
    assert not wrong.beats_chance and "not clearly beat chance" in str(wrong)


def test_a_true_map_passes_and_noise_seldom_does():
    generator = torch.Generator().manual_seed(0)
    weights = torch.rand(80, 80, generator=generator)
    model = toys.reader(lambda x: (x.mean(1) * weights).sum((1, 2))[:, None], 80, 4, mean=(0.485, 0.456, 0.406))
    pixels, score = torch.ones(3, 80, 80), weights.sum().item()
    checkers = [Checker(model, pixels, seed=seed) for seed in range(150)]
    assert all(checker(weights, Target(0), score).beats_chance for checker in checkers[:20])
    lucky = [checker(torch.rand(80, 80, generator=generator), Target(0), score).beats_chance for checker in checkers]
    assert 1 <= sum(lucky) <= 15


def test_a_map_does_not_pass_if_hiding_it_raises_the_score():
    weights = -torch.ones(32, 32) + 0.9 * (spot(0, 0) + spot(0, 1))
    model = toys.reader(lambda x: (x.mean(1) * weights).sum((1, 2))[:, None], mean=(0.485, 0.456, 0.406))
    check = vitscope.explain(model, ONES, method="input-x-grad", seed=1).check
    assert check.score < check.top_hidden < check.random_hidden and not check.beats_chance


def test_one_image_is_checked_and_a_list_on_request(tiny):
    pixels = zoo.pixels(2)
    alone = vitscope.explain(tiny, pixels[1])
    assert vitscope.explain(tiny, pixels[1], check=False).check is None
    assert [e.check for e in vitscope.explain(tiny, pixels)] == [None, None]
    in_a_list = vitscope.explain(tiny, pixels, check=True)[1].check
    assert vars(in_a_list) == pytest.approx(vars(alone.check), abs=1e-4)
    assert json.loads(json.dumps(alone.summary()))["check"] == vars(alone.check)


def test_an_answer_is_checked_for_the_part_that_was_asked_for(tmp_path):
    model = talkers.model("llava")
    e = vitscope.explain(model, talkers.photo(), "cat", prompt="Who?", answer="a cat")
    assert e.check.score == e.score != e.check.top_hidden
    assert e.check.verdict in e.save(tmp_path / "page.html").read_text()


def test_the_picture_and_the_terminal_say_when_a_map_fails(run, tiny_folder, photos, tmp_path):
    model = toys.one_patch_reader()
    svg = vitscope.explain(model, ONES, 0, fixed(spot(0, 0) + spot(0, 1))).save(tmp_path / "map.svg").read_text()
    assert "The heatmap did not clearly beat chance." in svg
    assert "Top 10% hidden" in run("explain", SAMPLE, "--model", tiny_folder)[1]
    assert "Top 10% hidden" not in run("explain", SAMPLE, "--model", tiny_folder, "--no-check")[1]
    for flags in ([], ["--check"]):
        written = json.loads(run("explain", photos, "--limit", 2, "--model", tiny_folder, "--json", *flags)[1])[
            "written"
        ]
        assert [entry["explanations"][0]["check"] is not None for entry in written] == [bool(flags)] * 2
