import csv
import json
import shutil
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch
import toys
import zoo
from PIL import Image
from toys import spot

import vitscope
from vitscope import InputError
from vitscope.evaluation.evaluation_result import Evaluation
from vitscope.targets.resolving import class_index

MARKUP = "<img src=x onerror=document.title='ran'>"
SYNSETS = {"n01440764": 0, "n03888257": 701, "n02012849": 134, "n03126707": 517}  # the last two are both "crane"


@pytest.fixture
def scenes(tmp_path):
    """Two masked objects where the one-patch reader looks for its two classes."""
    for name, cells in (("a", spot(1, 2)), ("b", spot(3, 0))):
        Image.fromarray(cells.numpy() > 0).save(tmp_path / f"{name}.png")
    rows = ["image,mask,label"]
    for number in range(3):
        Image.fromarray(np.full((32, 32, 3), 200 + number, np.uint8)).save(tmp_path / f"{number}.png")
        rows += [f"{number}.png,a.png,0", f"{number}.png,b.png,1"]
    (tmp_path / "scenes.csv").write_text("\n".join(rows))
    return tmp_path / "scenes.csv"


@pytest.fixture
def no_report(monkeypatch):
    """For tests of the stored scores, in which drawing the report would take most of the time."""
    monkeypatch.setattr(Evaluation, "_write", lambda *_: None)


def centre(model, pixels, target):
    return torch.tensor([[0.0] * 4, [0, 1, 1, 0], [0, 1, 1, 0], [0] * 4])


def test_a_users_function_is_ranked_beside_ours(scenes, tmp_path):
    result = vitscope.evaluate(toys.one_patch_reader(), scenes, [centre, "input-x-grad"], out=tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary == result.summary() == json.loads(json.dumps(result)) and list(summary["methods"]) == [
        "input-x-grad",
        "centre",
    ]
    for column, right, fixed, chance in (("localisation", 1, 1 / 8, 1 / 16), ("class-switch", 1, 0, 0)):
        assert [score.mean for score in result.ranking(column).values()] == pytest.approx([right, fixed])
        assert summary["columns"][column]["chance"] == chance
    assert result["methods"]["centre"].scores["localisation"].mean == pytest.approx(1 / 8)
    assert "<td>input-x-grad</td>" in result._repr_html_()
    rows = list(csv.DictReader((tmp_path / "out/scores.csv").open()))
    assert len(rows) == 6 and float(rows[1]["srg"]) == result.scores("srg", "input-x-grad")["0.png"] > 0


def test_an_evaluation_is_read_only(scenes):
    result = vitscope.evaluate(toys.one_patch_reader(), scenes, "random", "srg", steps=2)
    assert (result["format_version"], result["images"], result.methods) == (1, 3, ["random"])
    with pytest.raises(TypeError, match="read-only"):
        result["images"] = 4
    with pytest.raises(FrozenInstanceError):
        result.steps = 3
    result.ranking("srg").clear()
    assert list(result.ranking("srg")) == ["random"]


def test_the_report_opens_offline_and_text_stays_text(browser, tiny, photos, tmp_path):
    (photos / "teapot/0.png").rename(photos / "teapot/a&amp;b.png")
    vitscope.evaluate(tiny, photos / "teapot", {MARKUP: "reslrp", r"$\frac{$": "random"}, steps=3, out=tmp_path)
    drawn, text = browser(tmp_path / "report.html", "return [drawn(), document.body.textContent]")
    assert drawn == [True] * 13  # the curves, and six images for each method
    assert MARKUP in text and "a&amp;b.png" in text


def test_a_run_resumes_and_notices_changes(no_report, tiny, photos, tmp_path):
    calls, stop_at, sign = [], 6, 1

    def mine(model, pixels, target):
        calls.append(target)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return sign * pixels.numpy()

    def run(model=tiny, **options):
        calls.clear()
        return vitscope.evaluate(model, photos, [mine, "random"], steps=3, **options).scores("srg", "mine")

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "out")
    stop_at = None
    resumed = run(out=tmp_path / "out")
    assert len(calls) == 1 + 8  # one call to recognise the function, and four of twelve images were done
    assert resumed == run()
    sign = -1
    assert run(out=tmp_path / "out") == pytest.approx({name: -value for name, value in resumed.items()})
    sign = 1
    other = vitscope.load(zoo.shaken(zoo.module("vit"), seed=1), labels=tiny.labels)
    other = other.derive(preprocess=tiny.preprocess)
    assert run(other, out=tmp_path / "out") == run(other) != resumed


@pytest.mark.parametrize("change", ["neuron", "head", "activation", "hook"])
def test_a_changed_model_gets_new_scores(change, no_report, photos, tmp_path):
    module = zoo.shaken(zoo.module("vit"))

    def scores(**options):
        if change != "hook":  # a model from a folder is known by its weights and its config alone
            module.save_pretrained(tmp_path / "model")
        model = vitscope.load(module if change == "hook" else tmp_path / "model")
        result = vitscope.evaluate(model, photos, "input-x-grad", target=2, steps=2, limit=2, **options)
        return result.scores("srg", "input-x-grad")

    before = scores(out=tmp_path / "out")
    widening = next(m for m in module.modules() if getattr(m, "out_features", 0) == module.config.intermediate_size)
    with torch.no_grad():
        if change == "neuron":
            widening.weight[5] *= -3
        elif change == "head":
            module.classifier.weight[2] *= 2
        elif change == "activation":
            module.config.hidden_act = "relu"
        else:
            widening.register_forward_hook(lambda _, args, output: -output)
    assert scores(out=tmp_path / "out") == scores() != before


def test_labels_choose_the_target(tiny, photos):
    def targets(**options):
        return {row.target for row in vitscope.evaluate(tiny, photos, "random", steps=2, **options).scored}

    assert targets() == {"teapot", "goldfish"}
    assert targets(target="retriever") == {"golden retriever"}
    assert targets(target="top") == {
        e.label for e in vitscope.explain(tiny, sorted(photos.glob("*/*")), method="random")
    }


@pytest.mark.real_weights
def test_synsets_are_the_classes_of_a_real_imagenet_model(vit_base):
    assert {synset: class_index(vit_base, synset) for synset in SYNSETS} == SYNSETS


def test_synsets_are_imagenet_classes(tiny):
    labels = ["tench", "goldfish", *(f"class {index}" for index in range(2, 1000))]
    imagenet = vitscope.load(zoo.timm_vit(num_classes=1000, depth=1), labels=labels)
    assert {synset: class_index(imagenet, synset) for synset in SYNSETS} == SYNSETS
    assert class_index(tiny, "n02123045") == 0  # by name: tabby


def test_bad_data_is_named(scenes, tmp_path, tiny, photos):
    model = toys.one_patch_reader()
    Image.new("L", (10, 20)).save(tmp_path / "b.png")
    with pytest.raises(InputError, match=r"b\.png is 10×20 and its image is 32×32"):
        vitscope.evaluate(model, scenes, "random")
    (tmp_path / "b.png").unlink()
    with pytest.raises(InputError, match=r"mask .*b\.png does not exist"):
        vitscope.evaluate(model, scenes, "random")
    with pytest.raises(InputError, match=r"goldfish/0\.png has none"):
        vitscope.evaluate(tiny, photos, metrics="localization")
    with pytest.raises(InputError, match="two labelled masks"):
        vitscope.evaluate(tiny, photos, metrics="class-switch")
    with pytest.raises(InputError, match="wrong shape"):
        vitscope.evaluate(tiny, photos, lambda *_: torch.zeros(5, 5))
    shutil.move(photos / "teapot", photos / "kettle")
    with pytest.raises(InputError, match=r"kettle/0\.png: .* no label 'kettle'"):
        vitscope.evaluate(tiny, photos)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty holds no images"):
        vitscope.evaluate(tiny, tmp_path / "empty")
