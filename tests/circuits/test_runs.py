"""The results of circuits, shortcuts and edits, their folders, and the models that they are given."""

import copy
import json
import pickle
import shutil
from types import MethodType

import numpy as np
import pytest
import torch
import zoo
from zoo import assert_same

import vitscope
from vitscope.circuits import shortcut_search
from vitscope.circuits.replacement_graph import ReplacementGraph
from vitscope.data.example import Example

SCORING = {"methods": ["nodes"], "sizes": [2, 16], "limit": 2, "published": False, "progress": False}


@pytest.fixture
def grouped(photos):
    paths = [(label, n, photos / label / f"{n}.png") for label in ("goldfish", "teapot") for n in range(4)]
    return [Example(str(path), path, label, group=str(n % 2)) for label, n, path in paths]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_each_result_is_json_shows_itself_and_saves_what_out_gets(tiny, tiny_features, grouped, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    edited = vitscope.edit(tiny_features, "L1#1", "~/edit")
    assert edited.provenance.folders()[0] == (tmp_path / "edit").resolve()
    calls = {
        "circuit-eval.json": lambda out: vitscope.evaluate_circuits(tiny_features, grouped, out, **SCORING),
        "shortcuts.json": lambda out: vitscope.find_shortcuts(tiny_features, grouped, out, top=2, progress=False),
        "report.json": lambda out: vitscope.compare_models(tiny, edited, grouped, out, progress=False),
    }
    for name, call in calls.items():
        result = call(f"~/out/{name}")
        result.save(f"~/later/{name}")
        written = contents(tmp_path / "out" / name)
        assert written == contents(tmp_path / "later" / name)
        assert json.loads(written[name]) == {"format_version": 1, **json.loads(json.dumps(result))}
        assert "<table>" in result._repr_html_() and pickle.loads(pickle.dumps(result)) == result
    assert (tmp_path / "out/circuit-eval.json/circuit-eval.png").is_file() and not (tmp_path / "~").exists()


def test_a_nodes_heatmap_is_that_of_explain(tiny, tiny_features):
    pixels = zoo.pixels()[0]
    circuit = vitscope.circuit(tiny_features, pixels, nodes=3, layers=np.int64(1))
    nodes = circuit.nodes[:-1]
    heatmaps = circuit._inspector.heatmaps(1, [node.number for node in nodes], "contrastive-reslrp", batch_size=2)
    assert nodes[0].id in circuit._repr_html_() and "measured" not in nodes[0]
    for node, heatmap in zip(nodes, heatmaps, strict=True):
        explained = vitscope.explain(tiny, pixels, node.id, "contrastive-reslrp", features=tiny_features, check=False)
        assert_same(heatmap, explained.relevance)


def test_saving_a_measured_circuit_does_not_measure_again(tiny_features, tmp_path, monkeypatch):
    circuit = vitscope.circuit(tiny_features, zoo.pixels()[0], nodes=1, layers=1)
    circuit.measure()
    monkeypatch.setattr(ReplacementGraph, "measured_effects", None)
    monkeypatch.setattr("vitscope.circuits.circuit_drawing.save_figure", lambda *_: None)
    page = circuit.save(tmp_path, method="reslrp", progress=False)
    assert json.loads((tmp_path / "circuit.json").read_text())["nodes"] == circuit.nodes
    assert "above its baseline" not in page.read_text(encoding="utf-8")  # the caption of the default heatmap


@pytest.mark.parametrize("change", ["weight", "hook"])
def test_a_changed_model_is_scored_again(tiny, tiny_features, photos, tmp_path, change, monkeypatch):
    monkeypatch.setattr("vitscope.circuits.evaluation_result.CircuitScores._write", lambda *_: None)
    module = copy.deepcopy(tiny.module)

    def scores(out):
        model = vitscope.load(module, labels=tiny.labels).derive(preprocess=tiny.preprocess)
        return vitscope.evaluate_circuits(tiny_features, photos, out, model=model, target=3, **SCORING).methods

    before = scores(tmp_path / "out")
    if change == "weight":
        module.classifier.weight.data[1, 7] += 3
    else:
        module.classifier.register_forward_hook(lambda _, args, logits: logits.roll(1, 1))
    assert before != scores(None) == scores(tmp_path / "out")


def test_a_stopped_search_resumes_and_outlasts_other_runs(tiny, tiny_features, grouped, tmp_path, monkeypatch):
    options, out = {"top": 2, "suggest": 4, "progress": False}, tmp_path / "out"
    monkeypatch.setattr(shortcut_search, "BATCH", 1)
    vitscope.find_shortcuts(tiny_features, grouped, tmp_path / "whole", **options)
    weighed, reliance = [], shortcut_search.reliance

    def counted(*args):
        weighed.extend(args[-1])
        if len(weighed) == 7:  # within the second class
            raise KeyboardInterrupt
        return reliance(*args)

    monkeypatch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", 0)
    monkeypatch.setattr(shortcut_search, "reliance", counted)
    with pytest.raises(KeyboardInterrupt):
        vitscope.find_shortcuts(tiny_features, grouped, out, **options)
    vitscope.compare_models(tiny, vitscope.edit(tiny_features, "L1#1", out), grouped, out, progress=False)
    vitscope.find_shortcuts(tiny_features, grouped, out, **options)
    assert len(weighed) == len(grouped) + 1 and contents(tmp_path / "whole").items() <= contents(out).items()


def test_a_new_edit_leaves_no_report_of_the_old_one(tiny, tiny_features, grouped, tmp_path):
    out = tmp_path / "out"
    vitscope.compare_models(tiny, vitscope.edit(tiny_features, "L1#1", out), grouped, out, progress=False)
    assert (out / "report.json").is_file()
    vitscope.edit(tiny_features, "L1#2", out, overwrite=True)
    assert not (out / "report.json").exists()


def test_an_edit_reaches_a_model_whose_forward_is_bound_to_the_instance(tiny, tiny_features):
    module, pixels = copy.deepcopy(tiny.module), zoo.pixels(2)
    for part in module.modules():
        part.forward = MethodType(type(part).forward, part)
    model = vitscope.load(module).derive(preprocess=tiny.preprocess)
    removed = [f"L1#{number}" for number in range(24)]
    expected = vitscope.edit(tiny_features, removed).predict(pixels)
    assert not torch.allclose(expected, tiny.predict(pixels))
    assert_same(vitscope.edit(tiny_features, removed, model=model).predict(pixels), expected, 1e-5)


def test_an_edit_moves_with_its_model_and_is_not_saved_as_that_model(tiny_folder, tiny_features, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "here/vit")
    edited = vitscope.edit(tiny_features, [f"L1#{number}" for number in range(24)], tmp_path / "here/edit", model=model)
    (tmp_path / "here").rename(tmp_path / "there")
    moved = vitscope.load(tmp_path / "there/edit")
    assert_same(moved.predict(zoo.pixels()), edited.predict(zoo.pixels()), 1e-5)
    with pytest.raises(vitscope.InputError, match="export"):
        moved.module.save_pretrained(tmp_path / "saved")
