import json
import subprocess
import sys

import numpy as np
import pytest
import transformers as hf
import zoo
from PIL import Image

import vitscope
from vitscope.data.images import SAMPLE


def test_help_imports_no_torch():
    script = """if True:
        import sys
        from vitscope.cli import main
        for command in [], ["explain"], ["evaluate"]:
            try:
                main([*command, "--help"])
            except SystemExit as stopped:
                assert not stopped.code
        assert "typer" in sys.modules and "torch" not in sys.modules
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("Usage") == 3, done.stderr


@pytest.mark.real_weights
def test_no_arguments_explains_the_sample(run, vit_base, tmp_path):
    code, out, err = run("explain")
    assert code == 0 and "Egyptian cat" in out and "vitscope-out/chelsea.png" in out
    assert "Preprocessing: resize to 224×224" in err
    assert (tmp_path / "vitscope-out/chelsea.png").is_file()


def test_with_no_image_the_sample_is_explained(run, tiny_folder, tmp_path):
    code, out, err = run("explain", "--model", tiny_folder, "--method", "random", "--no-check")
    assert code == 0 and "vitscope-out/chelsea.png" in out and "Preprocessing: " in err
    assert (tmp_path / "vitscope-out/chelsea.png").is_file()


def test_a_grid_with_arrays_and_json(run, tiny, tiny_folder):
    grid = "--target", "teapot", "--target", "0 vs 1", "--method", "reslrp", "--method", "legrad", "--method", "rollout"
    code, out, _ = run("explain", SAMPLE, "--model", tiny_folder, *grid, "--save-raw", "--json", "--device", "cpu")
    (entry,) = json.loads(out)["written"]
    assert code == 0 and [e["label"] for e in entry["explanations"]] == ["teapot"] * 3 + ["tabby vs tiger cat"] * 3
    assert Image.open(entry["picture"]).height > 900
    arrays = np.load(entry["arrays"])
    assert arrays["relevance"].shape == (6, 32, 32)
    assert np.allclose(arrays["relevance"][1], vitscope.explain(tiny, SAMPLE, 3, "legrad").relevance)


def test_a_bad_file_in_a_folder_is_named_and_skipped(run, tiny_folder, photos, tmp_path):
    folder = photos / "teapot"
    (folder / "2.png").write_bytes((folder / "2.png").read_bytes()[:200])
    (folder / "3.png").rename(folder / "1.jpg")
    inputs = {file: file.read_bytes() for file in folder.iterdir()}
    code, out, err = run("explain", folder, "--model", tiny_folder, "--out", folder, "--json")
    result = json.loads(out)
    assert code == 2 and "2.png" in err and [entry["image"] for entry in result["skipped"]] == ["2.png"]
    assert len({entry["picture"] for entry in result["written"]}) == 5
    assert len(list(folder.iterdir())) == 6 + 5 + 1 and (folder / "index.html").is_file()
    assert all(file.read_bytes() == content for file, content in inputs.items())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.jpg"], "missing.jpg does not exist"),
        (["broken.jpg"], "broken.jpg is not an image"),
        (["--method", "reslpr"], "Did you mean 'reslrp'"),
        (["--target", "goldfsh"], "Did you mean 'goldfish'"),
        (["--model", "timm/vit_base_patch16_242"], "Did you mean 'vit_base_patch16_224'"),
        (["--model", "torchvision/vit_b16"], "Did you mean 'vit_b_16'"),
        (["--model", "./nowhere"], "does not exist"),
        (["--model", "bert"], "not a Vision Transformer"),
        (["--model", "headless"], "vitscope probe"),
        (["--layer", "3"], "0 to 2"),
        (["--layer", "1", "--method", "rise"], "no relevance for a layer"),
        (["--image-size", "big"], "not an image size"),
        (["--std", "0"], "above 0"),
        (["--weights", "broken.jpg"], "damaged"),
        (["--dtype", "int8"], "bfloat16"),
        (["--device", "tpu9"], "not available"),
        (["--out", "broken.jpg/maps"], "Cannot make the folder"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(run, tiny_folder, tmp_path, args, message):
    (tmp_path / "broken.jpg").write_text("not a photo")
    hf.BertConfig().save_pretrained(tmp_path / "bert")
    zoo.module("dinov3").save_pretrained(tmp_path / "headless")
    code, out, err = run("explain", "--model", tiny_folder, *args)
    assert (code, out) == (2, "") and message in err and len(err.splitlines()) == 1


def test_an_unknown_hub_model(run, monkeypatch):
    def not_found(name, **_):
        raise OSError(f"{name} is not a valid model identifier\nand more")

    monkeypatch.setattr(hf.AutoConfig, "from_pretrained", not_found)
    code, _, err = run("explain", "--model", "google/vit-base-patch16-242")
    assert code == 2 and "Did you mean 'google/vit-base-patch16-224'" in err and len(err.splitlines()) == 1


def test_methods(run, tmp_path):
    zoo.module("swin").save_pretrained(tmp_path / "swin")
    code, out, _ = run("methods", "--model", "swin", "--json")
    listed = {method["name"]: method for method in json.loads(out)}
    assert code == 0 and len(listed) == 22 and listed["measured-reslrp"]["default"]
    assert listed["grad-cam"]["why_not"] is None and "Swin" in listed["legrad"]["why_not"]
    assert "measured-reslrp (default)" in run("methods", "--out", "listed")[1]
    assert json.loads((tmp_path / "listed/methods.json").read_text()) == vitscope.methods()


def test_evaluate(run, tiny_folder, photos, tmp_path):
    args = "evaluate", photos, "--model", tiny_folder, "--method", "reslrp,random", "--metric", "all"
    args += "--limit", 3, "--steps", 3
    code, out, err = run(*args)
    assert code == 0 and "will take about" in err
    assert all(
        word in out for word in ("srg ↑", "deletion ↓", "saco", "randomisation", "±", "p = ", "chance", "s/image")
    )
    assert {file.name for file in (tmp_path / "vitscope-out/evaluate").iterdir()} == {
        "progress",
        "report.html",
        "scores.csv",
        "summary.json",
    }
    code, out, err = run(*args, "--json")
    assert code == 0 and "will take about" not in err and json.loads(out)["images"] == 3


def test_a_neighbouring_photo_is_never_overwritten(run, tiny_folder, photos):
    folder = photos / "teapot"
    (folder / "1.png").rename(folder / "0.jpg")
    before = (folder / "0.png").read_bytes()
    assert run("explain", folder / "0.jpg", "--model", tiny_folder, "--out", folder)[0] == 0
    assert (folder / "0.png").read_bytes() == before and (folder / "0-2.png").is_file()


@pytest.mark.parametrize("command", ["evaluate", "diagnose", "probe"])
def test_a_bad_file_stops_a_long_command_at_its_start(run, tiny_folder, photos, command):
    (photos / "teapot/5.png").write_text("not a photo")
    code, _, err = run(command, photos, "--model", tiny_folder)
    assert code == 2 and "5.png" in err and [line.split()[0] for line in err.splitlines()] == ["Read", "Error:"]
