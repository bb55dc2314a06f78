"""The statistics of the checks, on made-up numbers."""

import subprocess
import sys
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact

from vitscope.audits.checks.doubtful_labels import find_doubtful_labels
from vitscope.audits.checks.facts import Bins, Fact, _column
from vitscope.audits.checks.properties import is_decided, score_properties
from vitscope.audits.checks.slice_rules import Rule
from vitscope.audits.checks.slices import Counted, _at_least, find_slices
from vitscope.audits.tasks.one_class import OneClass

NAMES = "a", "b", "c"


def numeric(numbers):
    return Fact([f"{each:.4f}" for each in numbers], np.asarray(numbers, float))


def test_the_auc_of_a_shifted_normal_is_about_the_known_one():
    rng, classes = np.random.default_rng(0), np.arange(4000) % 2
    (found,) = score_properties({"x": numeric(rng.normal(size=4000) + classes)}, classes, NAMES, [])
    assert found.auc == pytest.approx(0.760, abs=0.02) and found.p_value < 1e-9 and not found.predicts_label


def test_a_class_in_the_middle_of_a_range_is_found():
    rng, classes = np.random.default_rng(0), np.arange(300) % 3
    numbers = np.where(classes == 1, rng.uniform(-1, 1, 300), rng.uniform(1, 2, 300) * rng.choice((-1, 1), 300))
    (found,) = score_properties({"x": numeric(numbers)}, classes, NAMES, [])
    assert (found.label, found.predicts_label) == ("b", True)


def test_a_source_of_a_third_of_one_class_is_found():
    classes = np.arange(180) % 2
    scanners = ["old" if number % 6 == 1 else "new" for number in range(180)]
    (found,) = score_properties({"scanner": Fact(scanners)}, classes, NAMES, [])
    assert found.auc < 0.7 and found.predicts_label and found.label == "b"
    assert found.telltale == {"value": "old", "share": pytest.approx(1 / 3), "elsewhere": 0}


def test_random_properties_of_a_few_images_predict_nothing():
    rng, classes = np.random.default_rng(0), np.arange(24) % 2
    for _ in range(20):
        facts = {str(at): numeric(rng.normal(size=24)) for at in range(5)}
        facts |= {f"kind {at}": Fact(list(rng.choice(list("uvw"), 24))) for at in range(5)}
        assert not any(each.predicts_label for each in score_properties(facts, classes, NAMES, []))


def test_a_perfect_property_of_ten_patients_is_not_cleared():
    classes = np.arange(10) % 2
    facts = {"size": Fact(["small", "large"] * 5), **{str(at): Fact(["same"] * 10) for at in range(7)}}
    found = score_properties(facts, classes, NAMES, [])
    assert (found[0].auc, found[0].predicts_label, is_decided(found)) == (1, False, False)


def test_the_row_numbers_of_a_sorted_table_predict_nothing():
    (found,) = score_properties({"row": _column(list(map(str, range(100))))}, np.arange(100) // 50, NAMES, [])
    assert found.auc == 0.5


def test_each_number_falls_in_the_bin_that_is_named_after_it():
    fact = _column([*["7"] * 8, "", *map(str, range(10, 26))])
    bins = Bins.fit(fact)
    assert [bins.names[each] for each in bins.assign(fact)] == [
        *["7"] * 8,
        "any other",
        *["10 to 17"] * 8,
        *["18 to 25"] * 8,
    ]


def test_numbers_that_only_round_alike_are_no_common_value():
    assert Bins.fit(Fact(["2.4"] * 20, np.linspace(2.36, 2.44, 20))).common == []


def image_set(classes, predicted=None, embeddings=None):
    return SimpleNamespace(
        task=OneClass(SimpleNamespace(labels=NAMES)),
        classes=classes,
        targets=torch.as_tensor(classes),
        predicted=predicted,
        correct=predicted == classes,
        descriptors=SimpleNamespace(embeddings=torch.ones(len(classes), 2) if embeddings is None else embeddings),
        path=str,
        paths=lambda images: list(map(str, images)),
    )


def clusters(classes, distance):
    generator = torch.Generator().manual_seed(0)
    centres = distance * torch.randn(3, 32, generator=generator)
    return (centres[classes] + torch.randn(len(classes), 32, generator=generator)).half()


def test_flipped_labels_are_found_even_where_copies_repeat_them():
    true = np.arange(300) % 3
    labels = np.where(np.arange(300) < 12, (true + 1) % 3, true)
    listed = np.concatenate([np.arange(300), np.zeros(30, int)])
    doubted = find_doubtful_labels(image_set(labels[listed], embeddings=clusters(true, 1)[listed]), listed, NAMES)
    assert {listed[int(each.image)] for each in doubted} == set(range(12)) and len(doubted) == 42
    assert all(each.suggested == NAMES[true[listed[int(each.image)]]] for each in doubted)


def test_labels_are_checked_after_a_program_has_set_its_threads():
    """It runs apart, because MKL might never return."""
    program = """
import numpy, torch
from vitscope.audits.checks.doubtful_labels import second_opinions
torch.set_num_threads(2)
second_opinions(torch.randn(600, 384), torch.arange(600) % 2, numpy.arange(600))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("classes", [np.arange(300) % 3, (np.arange(300) < 10).astype(int)])
def test_labels_that_the_embeddings_cannot_predict_are_not_doubted(classes):
    assert find_doubtful_labels(image_set(classes, embeddings=clusters(classes, 0)), np.arange(300), NAMES) == []


@pytest.mark.parametrize(("distance", "flipped", "least", "most"), [(0.2, 0, 0, 6), (1, 120, 114, 126)])
def test_a_hard_task_has_few_doubtful_labels_and_a_noisy_one_has_many(distance, flipped, least, most):
    true = np.arange(600) % 2
    images = image_set(true ^ (np.arange(600) < flipped), embeddings=clusters(true, distance))
    assert least <= len(find_doubtful_labels(images, np.arange(600), NAMES)) <= most


def test_the_exact_test_is_fishers_in_one_stratum_and_a_count_of_draws_in_two():
    assert _at_least(7, [40], [12], [10]) == pytest.approx(fisher_exact([[7, 3], [5, 25]], "greater").pvalue)
    first, second = ([sum(draw) for draw in combinations(wrong, 2)] for wrong in ([1, 1, 0, 0, 0], [1, 0, 0, 0]))
    assert _at_least(2, [5, 4], [2, 1], [2, 2]) == pytest.approx((np.add.outer(first, second) >= 2).mean())


def slices(classes, wrong, rules, step=1):
    test = image_set(classes, np.where(wrong, (classes + 1) % 3, classes))
    return find_slices(
        image_set(classes),
        test,
        Counted(np.arange(len(classes)), np.arange(0, len(classes), step)),
        [("property", rules)],
        [],
        NAMES,
    )


def test_random_mistakes_seldom_give_a_slice():
    rng, classes = np.random.default_rng(0), np.arange(120) % 2
    rules = [Rule(str(at), rng.random(120) < 0.3) for at in range(8)]
    assert sum(bool(slices(classes, rng.random(120) < 0.25, rules)) for _ in range(60)) <= 3


def test_a_weak_class_is_one_slice_and_is_not_blamed_on_what_goes_with_it():
    rng, classes = np.random.default_rng(0), np.arange(300) % 3
    wrong = rng.random(300) < np.where(classes == 2, 0.6, 0.1)
    (found,) = slices(classes, wrong, [Rule("that are dark", rng.random(300) < np.where(classes == 2, 0.8, 0.1))])
    assert (found.description, found.kind, len(found.images)) == ("“c” images", "class", 100)
    assert (found.accuracy, found.elsewhere) == pytest.approx((1 - wrong[2::3].mean(), 1 - wrong[classes < 2].mean()))


def test_a_weakness_in_every_class_is_one_slice():
    rng, classes, is_dark = np.random.default_rng(0), np.arange(300) % 3, np.arange(300) < 60
    (found,) = slices(classes, rng.random(300) < np.where(is_dark, 0.6, 0.1), [Rule("that are dark", is_dark)])
    assert found.description == "images that are dark" and sorted(map(int, found.images)) == list(range(60))


def test_overlapping_slices_are_each_reported_on_all_their_images():
    classes, numbers = np.zeros(600, int), np.arange(600)
    is_dark, is_north = numbers < 150, (numbers >= 100) & (numbers < 300)
    wrong = is_dark | (is_north & (numbers % 5 < 2))
    found = slices(classes, wrong, [Rule("dark", is_dark), Rule("north", is_north)], step=3)
    for each, holds in zip(found, (is_dark, is_north), strict=True):
        assert sorted(map(int, each.images)) == np.flatnonzero(holds).tolist()
        assert (each.accuracy, each.elsewhere) == pytest.approx((1 - wrong[holds].mean(), 1 - wrong[~holds].mean()))
