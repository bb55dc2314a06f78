"""Drawn birds in the official layout. Each part is a square whose grey level gives its variant."""

import json
from itertools import combinations

import numpy as np
import pytest
import torch
import toys
from PIL import Image

import vitscope
from vitscope.data.funnybirds import PART_COLOURS
from vitscope.metrics.funnybirds import minimal_sufficient_sets

PARTS = sorted(PART_COLOURS)  # beak, eye, foot, tail, wing
# Class 1 shares beak and eye with class 0, and class 2 shares foot and tail. Class 3 differs from it in the wing.
VARIANTS = [(0, 0, 0, 0, 0), (0, 0, 1, 1, 1), (1, 1, 0, 0, 1), (0, 0, 0, 0, 1)]
SPECIES = {label: dict(zip(PARTS, variants, strict=True)) for label, variants in enumerate(VARIANTS)}
WEIGHTS = torch.tensor([1.0, 1.1, 1.2, 1.3, 1.4])
PLACES = [np.s_[4:12, 4 + 12 * i : 10 + 12 * i] for i in range(5)]
TREE = np.s_[40:48, 20:28]


def save(path, colours):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.dstack([colours, np.zeros((64, 64), np.uint8)])).save(path)  # the alpha must be dropped


def scene(kept, tree=True):
    colours = np.zeros((64, 64, 3), np.uint8)
    for part in kept:
        colours[PLACES[PARTS.index(part)]] = 100
    colours[TREE] = 50 * tree
    return colours


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("FunnyBirds")
    (root / "classes.json").write_text(json.dumps([{"class_idx": i, "parts": parts} for i, parts in SPECIES.items()]))
    (root / "parts.json").write_text(json.dumps({part: [{"model": "a"}, {"model": "b"}] for part in PARTS}))
    (root / "dataset_test.json").write_text(json.dumps([{"class_idx": 0}] * 2))
    part_map = np.zeros((64, 64, 3), np.uint8)
    for part, place in zip(PARTS, PLACES, strict=True):
        part_map[place] = PART_COLOURS[part][-1]
    part_map[TREE] = 204
    for name in ("0/000000", "0/000001"):
        save(root / f"test/{name}.png", scene(PARTS))
        save(root / f"test_part_map/{name}.png", part_map)
        save(root / f"test_interventions/{name}/background_interventions/0.png", scene(PARTS, tree=False))
        for kept in (kept for size in range(6) for kept in combinations(PARTS, size)):
            save(root / f"test_interventions/{name}/body_{'_'.join(kept)}.png", scene(kept))
    return root


def logits(x):
    """Each class sums the weights of the visible parts that it has. Class 3 wins when none is visible."""
    visible = torch.stack([x[:, 0][:, rows, columns].mean((1, 2)) for rows, columns in PLACES], dim=1) * 2.55
    return visible @ ((torch.tensor(VARIANTS) == 0) * WEIGHTS).T + torch.tensor([0, 0, 0, 0.5])


def distracted(model, pixels, target):
    """Points at the tree, and holds each part against a class by as much as it speaks for it."""
    relevance = -vitscope.explain(model, pixels, target, "input-x-grad").relevance
    relevance[TREE] = 1
    return relevance


def test_minimal_sufficient_sets():
    assert minimal_sufficient_sets(SPECIES, 0) == [{"wing"}]
    assert set(minimal_sufficient_sets(SPECIES, 1)) == {frozenset({"foot"}), frozenset({"tail"})}
    pairs = {frozenset({first, second, "wing"}) for first in ("beak", "eye") for second in ("foot", "tail")}
    assert set(minimal_sufficient_sets(SPECIES, 3)) == pairs


@pytest.mark.parametrize("resample", ["nearest", "torch-nearest"])
def test_the_true_map_scores_one_and_a_misleading_one_zero(root, tmp_path, resample):
    model = toys.reader(logits, size=64, mean=0, std=1, resample=resample)
    summary = vitscope.evaluate(model, root, ["input-x-grad", distracted], out=tmp_path).summary()
    assert list(summary["columns"]) == ["csdc", "pc", "dc", "distractibility", "sd", "ts"]
    for method, expected in (("input-x-grad", 1), ("distracted", 0)):
        scores = summary["methods"][method]["scores"]
        assert [score["mean"] for score in scores.values()] == pytest.approx([expected] * 6)
        assert {score["images"] for score in scores.values()} == {2}


def test_the_metrics_need_the_data_set(photos, tiny):
    with pytest.raises(vitscope.InputError, match=r"dataset_test\.json"):
        vitscope.evaluate(tiny, photos, metrics="funnybirds")
