import copy
import errno
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zoo
from helpers import check_resuming, same_weights, stopped_at_step
from zoo import assert_same

import vitscope
from vitscope.data.dataset import read_data
from vitscope.drawing.tables import number
from vitscope.sparse import activations
from vitscope.sparse.base_trainer import Trainer

SMALL = {"features": 48, "k": 4, "steps": 4, "progress": False}


def test_saved_features_give_the_same_codes_and_the_baselines_are_medians(tiny, photos, tmp_path):
    trained = vitscope.train_features(tiny, photos, tmp_path / "f", **SMALL)
    loaded, x = vitscope.load_features(tmp_path / "f"), torch.randn(2, 17, 32)
    assert list(loaded) == [0, 1, 2] and 5 not in loaded and not (tmp_path / "f/vitscope-work").exists()
    assert all(torch.equal(loaded[layer].encode(x), trained[layer].encode(x)) for layer in loaded)
    assert {"fvu", "dead", "agreement", "accuracy"} <= loaded.scores[1].keys()

    same = vitscope.train_features(tiny, [photos / "teapot/0.png"] * 5, layers=1, **SMALL)[1]
    x = tiny.hidden_states(read_data(photos / "teapot/0.png")[0].read(tiny.preprocess).pixels[None], [1])[1][0]
    for median, expected in zip(same.baseline, (same.encode(x), x - same.reconstruct(x), x), strict=True):
        assert_same(median, expected, 0.02)


def test_streaming_equals_the_store(tiny, photos, monkeypatch):
    monkeypatch.setattr(activations, "SHARD", 5)
    same_weights(*(vitscope.train_features(tiny, photos, stream=s, batch_size=1, **SMALL) for s in (False, True)))


@pytest.mark.filterwarnings("ignore:The held-out FVU")
def test_a_run_that_is_stopped_ends_as_an_unbroken_one(tiny, photos, tmp_path):
    options = {"features": 48, "steps": 12, "max_fvu": 0.5, "progress": False}
    check_resuming(lambda out: vitscope.train_features(tiny, photos, out, **options), tmp_path, step=6)


def forbid_collecting(monkeypatch):
    compute = activations.StoredActivations.compute

    def only_for_shapes(source, images, layers):
        assert list(images) == [0], "activations were collected again"
        return compute(source, images, layers)

    monkeypatch.setattr(activations.StoredActivations, "compute", only_for_shapes)


def test_the_shards_of_a_stopped_run_on_other_images_are_removed(tiny, photos, tmp_path):
    with stopped_at_step(3):
        vitscope.train_features(tiny, photos, tmp_path / "f", **SMALL)
    assert list((tmp_path / "f").rglob("*.npy"))
    (photos / "teapot/0.png").unlink()
    vitscope.train_features(tiny, photos, tmp_path / "f", **SMALL)
    assert not (tmp_path / "f/vitscope-work").exists()


def test_kept_activations_serve_later_runs_until_one_does_not_keep_them(tiny, photos, tmp_path, monkeypatch):
    first = vitscope.train_features(tiny, photos, tmp_path / "f", keep_activations=True, **SMALL)
    forbid_collecting(monkeypatch)
    for keep in (True, False):
        same_weights(vitscope.train_features(tiny, photos, tmp_path / "f", keep_activations=keep, **SMALL), first)
        assert (tmp_path / "f/vitscope-work").exists() == keep


@pytest.mark.filterwarnings("ignore:The held-out FVU")
def test_a_run_that_an_older_version_left_unfinished_resumes(tmp_path, monkeypatch, capsys):
    """Training magnifies rounding, so final weights differ between processors. The state and the batches do not."""
    script = runpy.run_path(str(Path(__file__).with_name("unfinished_run.py")))
    (model, images), options = script["model_and_images"](), script["OPTIONS"]
    step, steps = Trainer.step, []

    def recorded(trainer, tokens):
        steps.append((tokens, copy.deepcopy(trainer.state())))
        step(trainer, tokens)

    monkeypatch.setattr(Trainer, "step", recorded)
    vitscope.train_features(model, images, nested=False, progress=False, **options)
    shutil.unpack_archive(Path(__file__).with_name("unfinished-run.zip"), tmp_path)
    (stored,) = torch.load(next(tmp_path.rglob("*.pt")))

    forbid_collecting(monkeypatch)
    vitscope.train_features(model, images, tmp_path, nested=False, **options)
    assert "Resumed at step 5 of 12" in capsys.readouterr().err and not (tmp_path / "vitscope-work").exists()
    for (unbroken, _), (resumed, _) in zip(steps[5:12], steps[12:], strict=True):
        assert_same(resumed, unbroken, 0.01)
    state = steps[12][1]
    torch.testing.assert_close(state["coder"], stored["coder"], rtol=0, atol=0)
    torch.testing.assert_close(state["optimiser"]["state"], stored["optimiser"]["state"], rtol=0, atol=0)
    assert state["k"] == stored["k"]


def test_a_stopped_plain_run_does_not_change_the_default(tiny, photos, tmp_path):
    options = {"layers": 1, "features": 48, "steps": 4, "progress": False}
    with stopped_at_step(2):
        vitscope.train_features(tiny, photos, tmp_path / "f", nested=False, **options)
    trained = vitscope.train_features(tiny, photos, tmp_path / "f", **options)
    assert trained.details["nested"]
    same_weights(trained, vitscope.train_features(tiny, photos, **options))


def test_one_rank_of_a_users_own_process_group_trains_alone(tiny, photos, tmp_path, monkeypatch):
    alone = vitscope.train_features(tiny, photos, **SMALL)

    def wait_for_ever(*args, **kwargs):
        raise TimeoutError("the other rank never makes this call")

    for name, value in {"is_initialized": True, "get_rank": 0, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    for name in ("all_gather_object", "all_reduce"):
        monkeypatch.setattr(torch.distributed, name, wait_for_ever)
    same_weights(vitscope.train_features(tiny, photos, tmp_path / "f", **SMALL), alone)
    assert len(vitscope.sweep_features(tiny, photos, features=[48], k=[4], steps=2, progress=False).layers) == 1
    with pytest.raises(TimeoutError):
        vitscope.train_features(tiny, photos, tmp_path / "g", shared=True, **SMALL)


@pytest.mark.filterwarnings("error")
def test_a_limit_that_is_met_gives_no_warning(tiny):
    features = vitscope.train_features(tiny, list(zoo.pixels(20)), layers=0, steps=2, max_fvu=0.99, progress=False)
    assert features.scores[0]["fvu"] < 0.99


def test_a_layer_may_be_a_numpy_integer(tiny, photos, tmp_path):
    vitscope.train_features(tiny, photos, tmp_path / "f", layers=np.int64(1), **SMALL)
    assert list(vitscope.load_features(tmp_path / "f")) == [1]


def test_results_have_fields_save_their_json_and_show_themselves(tiny, tiny_features, photos, tmp_path):
    sweep = vitscope.sweep_features(tiny, photos, features=[32], k=[4], steps=2, progress=False)
    detectors = vitscope.find_detectors(tiny_features, photos, layers=1, progress=False)
    for name, result in (("sweep", sweep), ("detectors", detectors)):
        result.save(tmp_path)
        assert json.loads((tmp_path / f"{name}.json").read_text()) == result
    assert f"<td>{number(sweep.layers['1'].runs[0].fvu)}</td>" in sweep._repr_html_()
    assert f"{detectors.layers['1'].coverage:.0%}" in detectors._repr_html_()
    assert sweep.format_version == detectors["format_version"] == 1 and "No scaling law" in sweep._repr_html_()
    assert f"| 1 | 48 | 6 | {tiny_features.scores[1]['fvu']:.3f} |" in tiny_features._repr_markdown_()


def test_two_processes_match_one(torchrun, tiny_folder, photos, tmp_path):
    options = ["--features=48", "--k=4", "--steps=4", "--device=cpu", "--json"]
    out = torchrun("features", "train", photos, "--model", tiny_folder, "--out", tmp_path / "two", *options).stdout
    assert json.loads(out)["steps"] == 4  # one value, from one process
    alone = vitscope.train_features(vitscope.load(tiny_folder, device="cpu"), photos, **SMALL)
    same_weights(vitscope.load_features(tmp_path / "two"), alone, 2e-3)


def test_damaged_and_newer_folders(tiny, tiny_features, photos, tmp_path):
    folder = shutil.copytree(tiny_features.folder, tmp_path / "f")
    file = next(folder.glob("L1-*"))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(vitscope.InputError, match="cut off"):
        vitscope.load_features(folder)
    (folder / "features.json").write_text('{"format_version": 2}')
    for attempt in (vitscope.load_features, lambda out: vitscope.train_features(tiny, photos, out, **SMALL)):
        with pytest.raises(vitscope.InputError, match="Upgrade vitscope"):
            attempt(folder)


def test_faults_leave_earlier_features_intact(tiny, tiny_features, photos, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_features.folder, tmp_path / "f")
    broken = vitscope.load(zoo.module("vit"))
    next(broken.blocks[1].parameters()).data[0] = torch.nan
    with pytest.raises(vitscope.InputError, match="Block 1 gave NaN"):
        vitscope.train_features(broken, photos, folder, overwrite=True, **SMALL)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 99, 1))
        with pytest.raises(vitscope.InputError, match="--stream"):
            vitscope.train_features(tiny, photos, folder, overwrite=True, **SMALL)

    write, written = Path.write_bytes, []

    def filling(path, content):
        written.append(path)
        write(path, content[: 10 if len(written) == 2 else None])
        if len(written) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(OSError, match="No space"):
        vitscope.train_features(tiny, photos, folder, overwrite=True, **SMALL)
    same_weights(vitscope.load_features(folder), tiny_features)
    assert len(list(folder.glob("*.safetensors"))) == 3


def test_it_says_when_the_images_are_too_few(tiny):
    with pytest.warns(UserWarning, match="images are too few"):
        vitscope.train_features(tiny, list(zoo.pixels(6)), layers=2, steps=60, max_fvu=0.05, progress=False)


def test_the_commands(run, tiny_folder, photos, tmp_path):
    common = photos, "--model", tiny_folder, "--steps", 3
    code, out, _ = run("features", "train", *common, "--k", 4, "--layers", "0-1", "--out", "f")
    assert code == 0 and "FVU" in out and "accuracy" in out
    assert run("features", "rename", "f", "L1#2", "stripes", "--out=f/features.json")[0] == 2
    assert run("features", "rename", "f", "L1#2", "stripes", "--out=mine.json")[0] == 0
    assert run("features", "rename", "f", "L1#2", "")[0] == run("features", "rename", "f", "mine.json")[0] == 0
    code, out, _ = run(
        "explain", photos / "teapot/0.png", "--features", "f", "--target", "L1#2", "--target", "teapot", "--json"
    )
    assert [e["label"] for e in json.loads(out)["written"][0]["explanations"]] == ["L1#2 stripes", "teapot"]
    assert "The scaling law fits" in run("features", "sweep", *common)[1]
    assert len(json.loads(Path("vitscope-out/sweep/sweep.json").read_text())["layers"]["1"]["runs"]) == 9
    assert (tmp_path / "vitscope-out/sweep/sweep.png").is_file()
    assert "is not a file" in run("features", "rename", "f", "L1#2")[2]
    assert json.loads(run("features", "rename", "f", "mine.json", "--json")[1]) == {"L1#2": "stripes"}
    code, out, _ = run("features", "detectors", "f", photos, "--json")
    assert list(json.loads(out)["layers"]) == ["0", "1"] and (tmp_path / "vitscope-out/detectors/curves.png").is_file()
    assert run("features", "export", "f", "--out", "lens")[0] == 0
    assert len(json.loads(run("features", "export", "f", "--json")[1])) == 2
    assert run("features", "import", "lens", "--model", tiny_folder, "--data", photos, "--out", "back")[0] == 0
    same_weights(vitscope.load_features("back"), vitscope.load_features("f"))
    code, _, error = run("features", "train", *common, "--layers", "3")
    assert code == 2 and "no block 3" in error


def test_names_move_with_the_features_and_other_runs_keep_their_work(tiny, photos, tmp_path):
    with torch.inference_mode():
        features = vitscope.train_features(tiny, photos, tmp_path / "a", layers=0, keep_activations=True, **SMALL)
    features.names.update({"L0#1": "fur"})
    features.save(tmp_path / "b")
    assert vitscope.load_features(tmp_path / "b").names.user_given == {"L0#1": "fur"}
    vitscope.train_features(tiny, photos, tmp_path / "a", layers=1, overwrite=True, **SMALL)
    assert len(list((tmp_path / "a/vitscope-work").iterdir())) == 1


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        ("train_features", {"max_fvu": 1.5}, "between 0 and 1"),
        ("train_features", {"features": 8, "k": 9}, "smaller --k"),
        ("train_features", {"limit": 2}, "too few to train on"),
        ("sweep_features", {"k": [4, 0]}, "1 or more"),
        ("sweep_features", {"features": [8, 32], "k": [9]}, "smaller --k"),
    ],
)
def test_options_that_cannot_work_are_refused(tiny, photos, function, options, message):
    with pytest.raises(vitscope.InputError, match=message):
        getattr(vitscope, function)(tiny, photos, progress=False, **options)
