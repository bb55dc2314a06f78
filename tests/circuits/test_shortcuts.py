import json
from functools import partial

import numpy as np
import pytest
import torch
import zoo
from PIL import Image
from torch import nn

import vitscope
from vitscope.circuits.objective import class_objective
from vitscope.circuits.reliance import reliance
from vitscope.data.example import Example, Region
from vitscope.features.autoencoder import Autoencoder, Baseline
from vitscope.features.collection import Features


class Counter(nn.Module):
    """Class 1 counts red and green patches alike, and class 0 blue ones. Its one block does nothing."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 3, 8, 8, bias=False)
        self.embed.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 8, 8) / 64
        self.blocks = nn.Sequential(Idle())

    def forward(self, x):
        return self.blocks(self.embed(x).flatten(2).mT).sum(1) @ torch.tensor([[0.0, 1], [0, 1], [1, 0]])


class Idle(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.Linear(3, 3, bias=False)
        nn.init.zeros_(self.attn.weight)

    def forward(self, x):
        return x + self.attn(x)


@pytest.fixture
def features(monkeypatch):
    """L0#0 is red, L0#1 green and L0#2 blue."""
    monkeypatch.setattr("vitscope.tracing.families._families", [vitscope.Family("counter", Counter, "blocks", "attn")])
    model = vitscope.load(Counter(), image_size=32, resize="squash", mean=0, std=1, labels=["sky", "<b>leaf"])
    coder = Autoencoder(torch.eye(3), torch.zeros(3), torch.eye(3), torch.zeros(3), 1, standardises=False)
    coder.baseline = Baseline(*torch.zeros(3, 16, 3))
    return Features({0: coder}, model.snapshot(), model=model)


def scene(label, marks, place=0, **known):
    """Two patches of the class's own colour on the left, and red marks on the right."""
    colours = np.zeros((32, 32, 3), np.uint8)
    colours[8 * place : 8 * place + 8, :16, 2 - label] = 255
    colours[: 8 * marks, 24:, 0] = 255
    return Example(f"{label}-{marks}-{place}", colours, label, **known)


def stop(*args):
    raise KeyboardInterrupt


def suspects(result):
    return {listing["label"]: (listing["evidence"], listing["features"][0]["id"]) for listing in result["classes"]}


def test_without_groups_or_masks_a_mark_that_stays_in_one_place_comes_first(features):
    result = vitscope.find_shortcuts(features, [scene(1, 2, place) for place in range(4)], progress=False)
    assert suspects(result) == {"<b>leaf": ("reliance", "L0#0")} and result["suggested"] == []
    assert [entry["reliance"] for entry in result["classes"][0]["features"]] == pytest.approx([0.5, 0.5])


def test_masks_single_out_a_weak_mark(features, tmp_path):
    Image.fromarray(np.tile(np.arange(32) < 16, (32, 1))).save(tmp_path / "mask.png")
    result = vitscope.find_shortcuts(features, [scene(1, 1, regions=(Region(tmp_path / "mask.png"),))], progress=False)
    assert [entry["id"] for entry in result["classes"][0]["features"]] == ["L0#0"]


def test_a_stopped_run_does_not_resume_with_masks_that_have_changed(features, tmp_path, monkeypatch):
    data = [scene(1, 1, regions=(Region(tmp_path / "mask.png"),))]
    Image.fromarray(np.tile(np.arange(32) >= 16, (32, 1))).save(tmp_path / "mask.png")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("vitscope.runs.run.Run.save", stop)
        vitscope.find_shortcuts(features, data, tmp_path / "out", progress=False)
    assert list((tmp_path / "out").rglob("*.pt"))
    first = vitscope.find_shortcuts(features, data, progress=False)
    Image.fromarray(np.tile(np.arange(32) < 16, (32, 1))).save(tmp_path / "mask.png")
    second = vitscope.find_shortcuts(features, data, tmp_path / "out", progress=False)
    assert first != second == vitscope.find_shortcuts(features, data, progress=False)


def test_groups_find_the_mark_and_removing_it_repairs_the_worst_group(features, browser, tmp_path):
    data = [scene(label, marks, group=f"{marks} marks") for label in (0, 1) for marks in (0, 3)]
    result = vitscope.find_shortcuts(features, data, tmp_path, progress=False)
    assert suspects(result) == dict.fromkeys(("sky", "<b>leaf"), ("groups", "L0#0")) and result["suggested"] == ["L0#0"]
    repaired = vitscope.edit(features, tmp_path / "remove.txt")
    scores = vitscope.compare_models(features.model, repaired, data, progress=False)
    assert (scores["before"]["worst_group"], scores["after"]["worst_group"]) == (0, 1)
    script = '$("input").click(); return [$("#command").textContent, $$("summary")[1].textContent, drawn()]'
    command, label, drawn = browser(tmp_path / "shortcuts.html", script)
    assert command.endswith('--remove "L0#0"') and label == "<b>leaf" and all(drawn)


def test_the_commands(run, tiny_features, photos, monkeypatch):
    monkeypatch.setattr("vitscope.circuits.evaluation_result.CircuitScores._write", lambda *_: None)
    unlabelled = "shortcuts", photos / "teapot", "--features", tiny_features.folder  # which the model takes for dogs
    code, out, _ = run(*unlabelled, "--target", "golden", "--top", 3, "--json")
    (listing,) = json.loads(out)["classes"]
    assert code == 0 and (listing["label"], listing["images"], len(listing["features"])) == ("golden retriever", 6, 3)
    assert "no image of that class" in run(*unlabelled, "--target", "teapot")[2]
    code, out, _ = run(
        "circuit-eval", photos, "--features", tiny_features.folder, "--limit=1", "--sizes=2,4", "--no-published"
    )
    assert code == 0 and "edges-plain" in out and "within" in out


def test_images_in_a_batch_get_the_reliance_that_each_has_alone(tiny, tiny_features):
    measure, pixels = partial(reliance, class_objective(tiny, 3), tiny_features, [0, 1]), zoo.pixels(3)
    for image, together in zip(pixels, measure(pixels), strict=True):
        (alone,) = measure(image[None])
        assert together.value == pytest.approx(alone.value, abs=1e-4)
        zoo.assert_same(together.by_token[0], alone.by_token[0])
