"""The test that each picture carries."""

import json
from dataclasses import replace
from statistics import fmean, stdev

import pytest
import talkers
import torch
import toys
import zoo

import vitscope
from vitscope.attribution.base import Attribution
from vitscope.attribution.registry import Method
from vitscope.attribution.smoothing import blurred
from vitscope.data.images import SAMPLE
from vitscope.drawing.figures import WARNING
from vitscope.metrics.check import VERDICTS, Checker, outcome_of, shifted_copies
from vitscope.targets.resolving import Target

ONES = torch.ones(3, 32, 32)


def fixed(relevance):
    return Method("fixed", lambda request: Attribution(relevance[None], request.model.predict(request.pixels)))


def adder(weights, patch=8):
    """A model whose score is the weighted sum of the pixels. Hiding sets them to 0."""
    return toys.reader(
        lambda x: (x.mean(1) * weights).sum((1, 2))[:, None], len(weights), patch, mean=(0.485, 0.456, 0.406)
    )


def test_the_scores_are_the_models_with_those_patches_hidden():
    by_patch = torch.tensor([[9.0, 8, 1, 0], [7, 6, 0, 1], [5, 4, 0, 0], [3, 2, 0, 1]])
    weights = torch.kron(by_patch, torch.ones(8, 8)) / 64
    check = vitscope.explain(adder(weights), ONES, method="input-x-grad").check
    assert (check.score, check.top_hidden, check.bottom_hidden) == pytest.approx((47, 3, 44), abs=1e-3)
    controls = [by_patch[~copy].sum().item() for copy in shifted_copies(by_patch > 1, by_patch)]
    assert (check.random_hidden, check.random_deviation) == pytest.approx((fmean(controls), stdev(controls)), abs=1e-3)
    assert (
        check.figures
        == f"Score 47. Without the relevant half: 3. Without the other: 44. Lowest control: {min(controls):g}."
    )


def test_a_control_has_the_heatmaps_shape_in_another_place():
    mask = torch.zeros(6, 8, dtype=torch.bool)
    mask[1:4, 1], mask[3, 2] = True, True
    copies = shifted_copies(mask, mask.float())
    shifts = [mask.roll((down, right), (0, 1)) for down in range(6) for right in range(8)]
    assert len(copies) == 3 and all(any(torch.equal(copy, shift) for shift in shifts) for copy in copies)
    assert sum(copies, mask.int()).max() == 1


@pytest.mark.parametrize(
    ("hidden", "outcome"),
    [
        ([5, 10, 8, 9, 11], "supported"),
        ([5, 10, 7, 9, 11], "inconclusive"),  # a shifted copy does over half as much
        ([5, 7, 10, 10, 10], "inconclusive"),
        ([11, 14, 14, 14, 14], "inconclusive"),  # hiding the top half raises the score
        ([14, 11, 14, 14, 14], "inconclusive"),
        ([10 - 1e-6, 10, 10, 10, 10], "inconclusive"),
        ([10, 10 - 1e-6, 10, 10, 10], "inconclusive"),
        ([8, 5, 4, 9, 11], "contradicted"),
        ([8, 5, 4, 4, 6], "inconclusive"),
        ([7, 5, 10, 10, 10], "inconclusive"),
    ],
)
def test_the_three_outcomes(hidden, outcome):
    assert outcome_of(10, hidden, rounding=1e-5) == outcome


@pytest.mark.parametrize("offset", [0, -5])
def test_no_control_is_the_relevant_half_itself(offset):
    weights = torch.zeros(112, 112)
    weights[:, :56] = 1 / 64
    check = Checker(adder(weights), torch.ones(3, 112, 112))(weights + offset, Target(0), 98)
    assert check.outcome == "supported" and check.lowest_shifted == pytest.approx(98, abs=1e-3)


def test_a_constant_heatmap_is_inconclusive_however_its_ties_are_broken():
    model = adder(toys.spot(1, 2))
    checks = [Checker(model, ONES, seed=seed)(torch.zeros(32, 32), Target(0), 64) for seed in range(20)]
    assert {check.outcome for check in checks} == {"inconclusive"}


def test_one_rounding_step_of_a_half_precision_model_decides_nothing(monkeypatch):
    scores = torch.tensor([2.3125, *[2.328125] * 4])[:, None]
    monkeypatch.setattr(Checker, "without_patches", lambda *_: scores)
    outcomes = [
        Checker(zoo.model("vit", dtype=dtype), ONES)(toys.spot(1, 2), Target(0), 2.328125).outcome
        for dtype in ("float32", "bfloat16")
    ]
    assert outcomes == ["supported", "inconclusive"]


def test_a_heatmap_of_one_decisive_patch_is_supported_and_its_reverse_is_contradicted():
    weights = torch.zeros(80, 80)
    weights[24:32, 40:48] = 1
    model, pixels = adder(weights), torch.ones(3, 80, 80)
    for seed in range(10):
        heatmap = weights + 0.01 * torch.randn(80, 80, generator=torch.Generator().manual_seed(seed))
        right, wrong = (Checker(model, pixels)(sign * heatmap, Target(0), 64) for sign in (1, -1))
        assert (right.outcome, right.beats_chance, right.is_warning) == ("supported", True, False)
        assert (wrong.outcome, wrong.beats_chance, wrong.is_warning) == ("contradicted", False, True)


@pytest.mark.parametrize("blur", [0, 8])
def test_noise_is_seldom_supported(blur):
    weights, generator = torch.zeros(80, 80), torch.Generator().manual_seed(0)
    weights[24:56, 16:48] = 1
    checker = Checker(adder(weights), torch.ones(3, 80, 80))
    assert checker(blurred(weights[None], 8)[0], Target(0), 1024).beats_chance
    noise = blurred(torch.randn(100, 160, 160, generator=generator), blur)[:, 40:120, 40:120]
    assert sum(checker(heatmap, Target(0), 1024).beats_chance for heatmap in noise) <= 10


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
    for outcome in VERDICTS:
        checked = replace(e, check=replace(e.check, outcome=outcome))
        page = checked.save(tmp_path / "page.html").read_text()
        assert (f'class="warning">{checked.check}' in page) == (outcome == "contradicted")


@pytest.mark.parametrize(
    ("heatmap", "verdict", "warns"),
    [(lambda weights: -weights, "Contradicted", True), (lambda weights: weights.T, "Inconclusive", False)],
)
def test_only_a_contradicted_heatmap_is_drawn_as_a_warning(heatmap, verdict, warns, tmp_path):
    weights = torch.linspace(1, 0, 32).expand(32, 32) ** 2
    svg = vitscope.explain(adder(weights), ONES, 0, fixed(heatmap(weights))).save(tmp_path / "map.svg").read_text()
    assert verdict in svg and (WARNING.lower() in svg.lower()) == warns


def test_the_terminal_and_the_json_have_the_check(run, tiny_folder, photos):
    assert "Lowest control" in run("explain", SAMPLE, "--model", tiny_folder)[1]
    assert "Lowest control" not in run("explain", SAMPLE, "--model", tiny_folder, "--no-check")[1]
    for flags in ([], ["--check"]):
        written = json.loads(run("explain", photos, "--limit", 2, "--model", tiny_folder, "--json", *flags)[1])[
            "written"
        ]
        assert [entry["explanations"][0]["check"] is not None for entry in written] == [bool(flags)] * 2
