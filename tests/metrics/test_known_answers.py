import math
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import toys
import zoo
from scipy.stats import wilcoxon
from toys import spot

import vitscope
from vitscope.data.example import IGNORE
from vitscope.metrics import localisation, robustness
from vitscope.metrics.occlusion import Occluder
from vitscope.metrics.statistics import summarise
from vitscope.targets.resolving import Target

IMAGE = torch.full((3, 32, 32), 2.0)
RIGHT = spot(1, 2)


def occluder(model, image=IMAGE, seed=0):
    return Occluder(model, image, model.predict(image[None])[0], Target(0), seed=seed)


def noise(seed, size=(32, 32)):
    return torch.rand(size, generator=torch.Generator().manual_seed(seed))


@pytest.fixture(scope="module")
def reader():
    return toys.one_patch_reader()


@pytest.mark.parametrize(("rounding", "counts"), [(0.01, True), (0.1, False)])
def test_curves_are_in_float32_if_rounding_moves_the_score(reader, monkeypatch, rounding, counts):
    @contextmanager
    def lowered(dtype):
        with reader.module.register_forward_hook(lambda _, __, logits: logits + rounding):
            yield

    monkeypatch.setattr("vitscope.models.precision.has_native_bfloat16", lambda device: True)
    monkeypatch.setattr("vitscope.metrics.occlusion.lowered", lowered)
    assert occluder(reader).curves(RIGHT, 4).least_first[1] == pytest.approx(2 + rounding * counts)


def test_srg_of_the_right_map_and_of_its_reverse(reader):
    # The logit of 2 is lost in the first of 16 steps, or in the last.
    assert occluder(reader).curves(RIGHT, 16).srg == pytest.approx(2 * 15 / 16)
    assert occluder(reader).curves(-RIGHT, 16).srg == pytest.approx(-2 * 15 / 16)
    assert occluder(reader).curves(RIGHT, 4).srg == pytest.approx(2 * 3 / 4)


def test_srg_of_random_and_of_flat_maps_is_near_chance(reader):
    judge = occluder(reader)
    assert abs(np.mean([judge.curves(noise(seed), 4).srg for seed in range(150)])) < 0.25
    flat = [occluder(reader, seed=seed).curves(torch.ones(32, 32), 4).srg for seed in range(150)]
    assert abs(np.mean(flat)) < 0.25 < np.std(flat)


def test_the_fill_is_the_imagenet_mean_colour_under_any_normalisation():
    model = toys.reader(lambda x: x[:, :, 0, 0], mean=0.5, std=0.5)
    assert occluder(model).curves(RIGHT, 2).most_first[-1] == pytest.approx((0.485 - 0.5) / 0.5, abs=1e-6)


def test_deletion_insertion_and_sufficiency(reader):
    image = IMAGE * RIGHT
    shown, hidden = 1 / (1 + math.exp(-2)), 0.5
    right, wrong = (occluder(reader, image).curves(relevance, 16) for relevance in (RIGHT, -RIGHT))
    assert right.deletion == wrong.insertion == pytest.approx(hidden + (shown - hidden) / 32)
    assert right.insertion == wrong.deletion == pytest.approx(shown - (shown - hidden) / 32)
    assert occluder(reader, image).sufficiency(RIGHT) == pytest.approx(0, abs=1e-6)
    assert occluder(reader, image).sufficiency(-RIGHT) == pytest.approx(shown - hidden)


def test_saco():
    model = toys.reader(lambda x: torch.stack([x.square().mean((1, 2, 3)), 0 * x.sum((1, 2, 3))], dim=1))
    image = zoo.pixels()[0]
    judge, effect = occluder(model, image), image.square().sum(0)
    assert judge.saco(effect) == pytest.approx(1)
    assert judge.saco(-effect) == pytest.approx(-1)
    assert abs(np.mean([judge.saco(noise(seed)) for seed in range(40)])) < 0.15
    assert judge.saco(torch.full((32, 32), 0.1)) == 0


def test_rise_finds_the_patch_that_is_read(reader):
    assert vitscope.explain(reader, IMAGE * RIGHT, 0, "rise", batch_size=64).patches.argmax() == 1 * 4 + 2


def test_localisation():
    mask = (spot(0, 0) + spot(0, 1)).byte()
    assert localisation.mass_inside(3 * spot(0, 0) + spot(3, 3), mask) == 0.75
    assert localisation.area(mask) == localisation.mass_inside(torch.zeros(32, 32), mask) == 0.125
    assert localisation.mass_inside(noise(0), mask) == pytest.approx(0.125, abs=0.02)
    mask[spot(3, 3) > 0] = IGNORE
    assert localisation.mass_inside(3 * spot(0, 0) + spot(3, 3), mask) == 1
    assert localisation.area(mask) == pytest.approx(2 / 15)


def test_average_precision():
    mask = (spot(0, 0) + spot(0, 1)).byte()

    def score(relevance):
        return localisation.average_precision(relevance, mask, (8, 8))

    ranked = 3 * spot(0, 0) + 2 * spot(2, 2) + spot(0, 1)
    assert score(ranked) == score(ranked**4) == pytest.approx((1 + 2 / 3) / 2)
    assert score(mask.float()) == 1
    assert score(torch.zeros(32, 32)) == score(-mask.float()) == 0.125


def test_class_switch():
    a, b, overlap = spot(0, 0), spot(2, 2), spot(1, 1)
    masks = (a + overlap).byte(), (b + overlap).byte()
    assert localisation.class_switch(a + 9 * overlap - b, b + spot(3, 3), *masks) == 1
    assert localisation.class_switch(b, a, *masks) == -1
    assert localisation.class_switch(noise(0), noise(0), *masks) == 0
    assert localisation.class_switch(3 * a + b, a + b, *masks) == 0.25


def test_similarities():
    assert robustness.cosine(RIGHT, -2 * RIGHT) == pytest.approx(-1)
    assert robustness.jensen_shannon(RIGHT, 5 * RIGHT) == pytest.approx(0, abs=1e-9)
    assert robustness.jensen_shannon(RIGHT, spot(0, 0)) == pytest.approx(1)
    assert robustness.rank_correlation(noise(0), noise(0) ** 3) == pytest.approx(1)


def test_stability_and_randomisation_tell_an_edge_detector_from_an_explanation():
    model = zoo.model("vit")
    weights = [parameter.clone() for parameter in model.module.parameters()]
    methods = {
        "edges": lambda model, pixels, target: pixels.diff(dim=2, append=pixels[..., :1]).abs(),
        "ours": "reslrp",
        "noise": "random",
    }
    result = vitscope.evaluate(model, list(zoo.pixels(4)), methods, ["stability", "randomisation"], seed=7)
    moved, steady = result.ranking("randomisation"), result.ranking("stability-js")
    assert moved["edges"].mean == pytest.approx(1) and moved["ours"].mean < 0.2
    assert steady["edges"].mean < 0.001 and steady["noise"].mean > 0.03
    assert result.ranking("stability")["edges"].mean > 0.999
    assert all(map(torch.equal, weights, model.module.parameters()))


@pytest.mark.parametrize("name", ["clip", "siglip", "open-clip"])
def test_randomising_a_two_tower_model_changes_the_image_side_of_a_copy(name):
    model = zoo.model(name)
    before = model.predict(zoo.pixels())
    twin = robustness.randomised(model, 0)
    assert not any(map(torch.equal, twin.network.backbone.parameters(), model.network.backbone.parameters()))
    assert torch.equal(model.predict(zoo.pixels()), before)


def test_summaries():
    good, bad = [5.0, 7, 6, 9, 8, 7.5], [4.0, 7.1, 3, 5, 6, 2]
    scores = {"bad": dict(enumerate(bad)), "good": dict(reversed(list(enumerate(good))))}
    summary = summarise(scores, higher_is_better=True)
    assert list(summary) == ["good", "bad"] == list(summarise(scores, higher_is_better=False))[::-1]
    assert summary["bad"].standard_error == pytest.approx(np.std(bad, ddof=1) / 6**0.5)
    assert summary["bad"].p_value == summary["good"].p_value == wilcoxon(good, bad).pvalue


def test_saco_on_a_model_that_is_sure():
    model = toys.reader(lambda x: torch.stack([22 + x.square().mean((1, 2, 3)), 0 * x.sum((1, 2, 3))], dim=1))
    image = zoo.pixels()[0]
    assert occluder(model, image).saco(-image.square().sum(0)) == pytest.approx(-1)
