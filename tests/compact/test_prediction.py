import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from zoo import assert_same

import vitscope
from vitscope.compact.recipe import SEEDS
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.splits import read_splits


@pytest.fixture
def teapots(trained, tmp_path):
    """A folder of one teapot that the model was trained on, and two that it was not."""
    splits = read_splits(trained / "photos", 4, SEEDS[0])
    chosen = [example for example in splits.train if example.label == "teapot"][:1]
    chosen += [example for example in splits.test if example.label == "teapot"]
    (tmp_path / "teapots").mkdir()
    for number, example in enumerate(chosen):
        shutil.copy(example.source, tmp_path / f"teapots/{number}.png")
    return tmp_path / "teapots"


def test_predict_imports_no_torch_and_agrees_with_the_trained_model(trained, teapots, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from vitscope.cli import main; main()"
    command = ["compact", "predict", trained / "model.onnx", teapots, "--out", tmp_path / "out", "--json"]
    ran = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    rows = json.loads(ran.stdout)
    assert {row["label"] for row in rows} == {"teapot"} and Image.open(rows[2]["picture"]).width > 500
    explained = vitscope.explain(trained / "model", teapots / "0.png", method="evidence")
    assert explained.label == "teapot"
    assert explained.probability == pytest.approx(rows[0]["probabilities"]["teapot"], abs=1e-3)
    assert_same(explained.patches, torch.tensor(rows[0]["evidence"]), 0.05)
    other = vitscope.predict_compact(trained / "model.onnx", trained / "photos/goldfish/0.png", progress=False)[0]
    assert other["label"] == "goldfish" and np.sum(other["evidence"]) == pytest.approx(other["logit"], rel=1e-4)
    assert other.label == "goldfish" and other["picture"] is None and other.probability > 0.5


def test_predict_keeps_the_picture_of_another_image_of_the_same_name(trained, tmp_path):
    pictures = [
        vitscope.predict_compact(trained / "model.onnx", trained / "photos" / label / "0.png", tmp_path)[0].picture
        for label in ("teapot", "goldfish", "teapot")
    ]
    assert [Path(picture).name for picture in pictures] == ["0.png", "0-2.png", "0.png"]


def test_a_prediction_shows_itself_and_does_not_keep_its_image(trained):
    (prediction,) = vitscope.predict_compact(trained / "model.onnx", Image.open(trained / "photos/teapot/0.png"))
    assert "0: teapot (" in prediction._repr_html_() and json.loads(json.dumps(prediction)) == prediction
    assert json.loads(json.dumps(vars(prediction))) == prediction


def test_a_table_is_read_and_an_unreadable_image_is_skipped(run, trained):
    Path("table.csv").write_text(f"image\n{trained / 'photos/teapot/0.png'}")
    Path("broken.png").write_text("not an image")
    code, out, err = run("compact", "predict", trained / "model.onnx", "table.csv", "broken.png")
    assert code == 2 and out.count("\n") == 1 and ": teapot (" in out and "Skipped" in err
    with pytest.raises(vitscope.InputError, match=r"broken\.png"):
        vitscope.predict_compact(trained / "model.onnx", "broken.png")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("labels", '"teapot"', "does not have the metadata"),
        ("key", "not JSON", "does not have the metadata"),
        ("format_version", "not JSON", "does not have the metadata"),
        ("format_version", "99", "Upgrade"),
    ],
)
def test_the_metadata_is_validated(trained, key, value, words):
    model = onnx.load(trained / "model.onnx")
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | {key: value})
    with pytest.raises(vitscope.InputError, match=words):
        OnnxModel(model.SerializeToString())


@pytest.mark.parametrize("command", ["predict", "verify"])
def test_after_ctrl_c_the_exported_file_is_run_on_the_other_images_only(
    run, trained, teapots, monkeypatch, untimed, command
):
    call, calls, stop = OnnxModel.__call__, [], [0]

    def counted(deployed, images):
        calls.append(1)
        if len(calls) == stop[0]:
            raise KeyboardInterrupt
        return call(deployed, images)

    monkeypatch.setattr(OnnxModel, "__call__", counted)
    words = [trained / "model.onnx", teapots, "--json", "--out=out"]
    words = ["compact", command, *([trained / "model", *words, "--batch-size=1"] if command == "verify" else words)]
    uninterrupted = run(*words)[1]
    count, stop[0] = len(calls), 2 * len(calls)
    assert count > 1 and run(*words)[0] == 130
    assert run(*words)[1] == uninterrupted and len(calls) == stop[0] + 1 and not list(Path("out").glob(".*"))
    assert not Path("out/vitscope-work").exists()
