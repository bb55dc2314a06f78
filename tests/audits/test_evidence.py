"""The statistics of a repair against independent forms, and the outcome that each kind of evidence gives."""

from itertools import product
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from vitscope.audits import telltale
from vitscope.audits.judging import Accuracies, Evidence, Reason, judge, outcome_of
from vitscope.audits.real_images import Gain
from vitscope.audits.remaining import Reliance, RemainingDependence
from vitscope.audits.telltale import RIDGE, predicts_class, suggested_classes, suggested_for_others


@pytest.mark.parametrize("chunk", [7, 1024])
@pytest.mark.parametrize("width", [3, 80])
def test_the_suggested_classes_are_those_of_fits_that_leave_each_image_out(monkeypatch, width, chunk):
    monkeypatch.setattr(telltale, "CHUNK", chunk)
    rng, members = np.random.default_rng(0), np.repeat([0, 1, 2], [30, 12, 6])
    descriptors, others = 5 + 3 * (rng.normal(size=(2, 48, width)) + 0.7 * np.eye(3, width)[members])
    weights = 1 / (3 * np.bincount(members)[members])
    penalty = RIDGE * np.cov(descriptors.T, aweights=weights, bias=True).diagonal().mean()

    def predicted(asked, left_out=None):
        roots = np.sqrt(weights * (np.arange(48) != left_out))[:, None]
        inputs = np.column_stack([descriptors, np.ones(48)])
        rows = np.vstack([roots * inputs, np.sqrt(penalty) * np.eye(width, width + 1)])
        targets = np.vstack([roots * np.eye(3)[members], np.zeros((width, 3))])
        return [2, 5, 7][(np.append(asked, 1) @ np.linalg.lstsq(rows, targets)[0]).argmax()]

    given = torch.tensor(descriptors), torch.tensor([2, 5, 7])[members]
    assert suggested_classes(*given).tolist() == [predicted(row, image) for image, row in enumerate(descriptors)]
    assert suggested_for_others(*given, torch.tensor(others)).tolist() == list(map(predicted, others))


def test_descriptors_that_say_nothing_rarely_predict_the_class():
    torch.manual_seed(0)
    classes = (torch.arange(80) < 20).long()

    def predicts(descriptors):
        return predicts_class(suggested_classes(descriptors, classes), classes)

    assert sum(predicts(torch.randn(80, 32)) for _ in range(200)) <= 6 and not predicts(torch.ones(80, 3))
    assert predicts(torch.randn(80, 32) + classes[:, None])


def test_many_descriptors_of_two_equal_classes_keep_the_level_of_the_test():
    """A plain binomial test says yes in 3% of these."""
    torch.manual_seed(0)
    classes = torch.arange(200) % 2
    assert sum(predicts_class(suggested_classes(torch.randn(200, 64), classes), classes) for _ in range(500)) <= 5


@pytest.mark.parametrize(("fixed", "broken"), [(0, 0), (3, 0), (0, 6), (12, 4), (9, 9), (30, 2)])
def test_with_equal_classes_a_gain_is_mcnemars_test(fixed, broken):
    before, after = torch.ones(2, 80, dtype=torch.bool)
    before[:fixed], after[fixed : fixed + broken] = False, False
    gain = Gain.of(before, after, torch.arange(80) % 2, 80 * [None])
    assert (gain.images, gain.before, gain.after) == pytest.approx((80, 1 - fixed / 80, 1 - broken / 80))
    expected = binomtest(fixed, fixed + broken).pvalue if fixed + broken else 1
    assert gain.p_value == pytest.approx(expected, abs=4 * (expected * (1 - expected) / 20_000) ** 0.5 + 1e-4)


def test_with_unequal_groups_a_gain_counts_each_the_same():
    classes, groups = torch.tensor([0] * 44 + [1] * 10), ["common"] * 40 + ["rare"] * 4 + ["common"] * 10
    before, after = torch.ones(2, 54, dtype=torch.bool)
    before[40:45], after[:5] = False, False
    gain = Gain.of(before, after, classes, groups)
    assert (gain.before, gain.after) == pytest.approx(((1 + 0 + 0.9) / 3, (35 / 40 + 1 + 1) / 3))
    changes = np.array([-1] * 5 + [10] * 4 + [4])
    totals = np.array(list(product((1, -1), repeat=10))) @ changes
    assert gain.p_value == pytest.approx(np.mean(abs(totals) >= changes.sum()), abs=0.01)


def dependence(before, after, margin=0.05, swapped=True):
    shares = (Reliance(share, (share - margin, share + margin)) for share in (before, after))
    return [RemainingDependence(["C0"], swapped, *shares)]


def on_test(change, p_value, plain_change=None, by_group=False, before=0.6, classes=2):
    paired = SimpleNamespace(change=change if plain_change is None else plain_change)
    tested = SimpleNamespace(paired=paired, by_group=by_group, errors=None)
    return {"test": Gain(100, before, before + change, p_value), "tested": tested, "test_chance": 1 / classes}


def with_errors(error_after, p_value, accuracy_change):
    """A regression whose error was 10. Its accuracy changes clearly, which must decide nothing."""
    measured = on_test(accuracy_change, 0.001)
    measured["tested"].errors = SimpleNamespace(before=10, after=error_after, p_value=p_value)
    return measured


# The made images are as good as they can be, and there are no real ones.
UNCONFIRMED = Evidence(
    unchanged=Accuracies(1, 1, 0.9),
    made=Accuracies(0.5, 0.5, 1),
    beats_chance=True,
    checked_classes=2,
    is_proven=True,
    remaining=dependence(0.9, 0),
    disagreeing=0,
    held_out=None,
    test=None,
    tested=None,
)
HELD_OUT_GAIN = {"held_out": Gain(100, 0.6, 0.9, 0.001)}
CASES = [
    ({}, "no real image shows a gain"),
    (on_test(0.1, 0.06), "no real image shows a gain"),
    (on_test(-0.01, 0.5) | HELD_OUT_GAIN, "no real image shows a gain"),
    (on_test(0.1, 0.01, plain_change=-0.01), "no real image shows a gain"),
    ({"held_out": Gain(100, 0.6, 0.9, 0.02)}, "no real image shows a gain"),
    ({"is_proven": False}, "no real image shows a gain"),
    (on_test(0.1, 0.04), "better on the test images"),
    (on_test(0.1, 0.01, plain_change=-0.05, by_group=True), "better on the test images"),
    (on_test(0.4, 0.001, before=0.1), "no real image shows a gain"),
    (on_test(0.3, 0.001, classes=1), "no real image shows a gain"),
    (on_test(0.3, 0.001) | {"made": Accuracies(0.9, 0.9, 0.8)}, "worse on made images"),
    (HELD_OUT_GAIN | {"beats_chance": False}, "nothing else to learn from"),
    ({"remaining": dependence(0.06, 0.09)}, "dependence remains"),
    ({"remaining": dependence(0.3, 0, margin=0.5)}, "dependence remains"),
    (with_errors(8, 0.01, accuracy_change=0.1), "better on the test images"),
    (with_errors(8, 0.2, accuracy_change=0.1), "no real image shows a gain"),
    (with_errors(10.3, 0.5, accuracy_change=0.1), "worse on the test images"),
    (with_errors(10.1, 0.01, accuracy_change=0.1), "worse on the test images"),
    (HELD_OUT_GAIN, "better where cue and class disagree"),
    (on_test(-0.21, 0.3) | HELD_OUT_GAIN, "worse on the test images"),
    (on_test(-0.01, 0.01), "worse on the test images"),
    (on_test(0.2, 0.001, plain_change=-0.14), "worse on the test images"),
    (on_test(0.2, 0.001) | {"checked_classes": 1}, "too few images"),
    ({"remaining": dependence(0.9, 0, swapped=False)}, "too few images"),
    (on_test(0.2, 0.001) | {"remaining": dependence(0.9, -0.2)}, "reversed"),
    ({"is_proven": False, "remaining": dependence(0.08, 0)}, "no dependence"),
    ({"is_proven": False, "remaining": dependence(0.3, 0, margin=0.4)}, "no dependence"),
    ({"remaining": dependence(0.9, 0.4)}, "dependence remains"),
    ({"remaining": dependence(-0.9, -0.5)}, "dependence remains"),
    ({"beats_chance": False}, "nothing else to learn from"),
    ({"made": Accuracies(0.9, 0.9, 0.8)}, "worse on made images"),
    ({"made": Accuracies(1, 0.7, 0.8)}, "no real image shows a gain"),  # the original knows the images by heart
]


@pytest.mark.parametrize(("changes", "reason"), CASES)
def test_the_reason_follows_from_the_evidence(changes, reason):
    assert judge(UNCONFIRMED._replace(**changes)) == reason


def test_only_real_images_give_helped():
    assert {reason for _, reason in CASES} == set(get_args(Reason))
    assert {reason: outcome_of(reason) for reason in get_args(Reason) if outcome_of(reason) != "failed"} == {
        "better on the test images": "helped",
        "better where cue and class disagree": "helped",
        "no real image shows a gain": "unconfirmed",
    }
