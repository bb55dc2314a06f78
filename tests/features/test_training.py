import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zoo
from helpers import same_weights, torchrun
from zoo import assert_same

import vitscope
from vitscope.data.dataset import read_data
from vitscope.drawing.tables import number
from vitscope.models.passes import data_key
from vitscope.runs.keys import digest
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse import activations, buffer
from vitscope.sparse.trainer import BATCH, Trainer
from vitscope.sparse.training_loop import first_release_key

SMALL = {"features": 48, "k": 4, "steps": 12, "progress": False}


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
def test_a_run_that_is_stopped_ends_as_an_unbroken_one(tiny, photos, tmp_path, monkeypatch):
    options = {"features": 48, "steps": 30, "max_fvu": 0.5, "progress": False}
    unbroken = vitscope.train_features(tiny, photos, **options)
    step, steps = Trainer.step, []

    def counted(trainer, tokens):
        steps.append(trainer.done)
        if len(steps) == 50:
            raise KeyboardInterrupt
        step(trainer, tokens)

    monkeypatch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
    monkeypatch.setattr(Trainer, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        vitscope.train_features(tiny, photos, tmp_path, **options)
    same_weights(vitscope.train_features(tiny, photos, tmp_path, **options), unbroken)
    assert steps[50] == 16


def stop_at_step(step, monkeypatch, *args, **options):
    """Leave a run unfinished, with a checkpoint."""
    take_step = Trainer.step

    def stopping(trainer, tokens):
        if trainer.done == step:
            raise KeyboardInterrupt
        take_step(trainer, tokens)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
        patch.setattr(Trainer, "step", stopping)
        vitscope.train_features(*args, **options)


def forbid_collecting(monkeypatch):
    compute = activations.Store.compute

    def only_for_shapes(source, images, layers):
        assert list(images) == [0], "activations were collected again"
        return compute(source, images, layers)

    monkeypatch.setattr(activations.Store, "compute", only_for_shapes)


def test_the_shards_of_a_stopped_run_on_other_images_are_removed(tiny, photos, tmp_path, monkeypatch):
    stop_at_step(3, monkeypatch, tiny, photos, tmp_path / "f", **SMALL)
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


def test_the_first_releases_key_stays_what_that_release_computed():
    module = zoo.timm_vit()
    for parameter in module.parameters():
        parameter.data.copy_(torch.arange(parameter.numel()).view_as(parameter) % 13 / 64)
    assert (
        first_release_key(vitscope.load(module, device="cpu"), {1: torch.Size([17, 32])}, "images")
        == "c451cc80d6165585"
    )


def test_a_run_that_the_first_release_left_unfinished_resumes(tiny, photos, tmp_path, monkeypatch, capsys):
    options, work = SMALL | {"layers": 1}, tmp_path / "f/vitscope-work"
    unbroken = vitscope.train_features(tiny, photos, **options)
    stop_at_step(5, monkeypatch, tiny, photos, tmp_path / "f", **options)
    (shard,), (checkpoint,) = work.rglob("*.npy"), work.rglob("*.pt")
    key = first_release_key(tiny, {1: torch.Size([17, 32])}, data_key(read_data(photos), tiny))
    formerly = shard.parent.rename(work / key)
    checkpoint.rename(formerly / f".checkpoint-{digest((48, 4, 12, 0.15), 0)}.pt")

    forbid_collecting(monkeypatch)
    same_weights(vitscope.train_features(tiny, photos, tmp_path / "f", **options | {"progress": True}), unbroken)
    assert "Resumed at step 5 of 12" in capsys.readouterr().err and not work.exists()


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


def test_a_layer_may_be_a_numpy_integer(tiny, photos, tmp_path):
    vitscope.train_features(tiny, photos, tmp_path / "f", layers=np.int64(1), **SMALL)
    assert list(vitscope.load_features(tmp_path / "f")) == [1]


def test_results_have_fields_save_their_json_and_show_themselves(tiny, tiny_features, photos, tmp_path):
    sweep = vitscope.sweep_features(tiny, photos, steps=2, progress=False)
    detectors = vitscope.find_detectors(tiny_features, photos, layers=1, progress=False)
    for name, result in (("sweep", sweep), ("detectors", detectors)):
        result.save(tmp_path)
        assert json.loads((tmp_path / f"{name}.json").read_text()) == result
    assert f"<td>{number(sweep.layers['1'].runs[0].fvu)}</td>" in sweep._repr_html_()
    assert f"{detectors.layers['1'].coverage:.0%}" in detectors._repr_html_()
    assert f"| 1 | 48 | 6 | {tiny_features.scores[1]['fvu']:.3f} |" in tiny_features._repr_markdown_()


def test_two_processes_match_one(tiny_folder, photos, tmp_path):
    options = ["--features=48", "--k=4", "--steps=12", "--device=cpu", "--json"]
    out = torchrun("features", "train", photos, "--model", tiny_folder, "--out", tmp_path / "two", *options)
    assert json.loads(out)["steps"] == 12  # one value, from one process
    alone = vitscope.train_features(vitscope.load(tiny_folder, device="cpu"), photos, **SMALL)
    same_weights(vitscope.load_features(tmp_path / "two"), alone, 2e-3)


def test_the_buffer_stays_one_size_and_serves_every_image(tiny, monkeypatch):
    monkeypatch.setattr(buffer, "BUFFER_BYTES", 1)
    source, asked = activations.Activations(tiny, read_data(list(zoo.pixels(200))), [0], 64), []
    read = source.read
    monkeypatch.setattr(source, "read", lambda images: asked.append(images) or read(images))
    batches = buffer.ActivationBuffer(source, range(200), 0, ProcessGroup()).batches(0)
    assert {len(next(batches)[0].values) for _ in range(4)} == {BATCH}
    assert {len(images) for images in asked} == {64} and set().union(*asked) == set(range(200))


def test_half_precision_storage_survives_outliers():
    x = torch.tensor([[1e6, -3e5, 2e4], [1e-9, 0, 2e-9]])
    assert torch.allclose(activations.Packed.of(x).unpack(), x, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["swin", "timm-swinv2", "siglip2", "dinov2-registers", "torchvision", "open-clip"])
def test_other_families_train_and_their_features_can_be_explained(name):
    model, pixels = zoo.model(name), zoo.pixels(6)
    features = vitscope.train_features(model, list(pixels), **SMALL | {"steps": 2})
    for layer in (0, len(model.blocks) - 1):
        totals = features[layer].encode(model.hidden_states(pixels[:1], [layer])[layer]).sum(1)[0]
        for method in (None, "reslrp", "activation-map"):
            e = vitscope.explain(model, pixels[0], f"L{layer}#{totals.argmax()}", method, features=features)
            assert e.score == pytest.approx(totals.max().item(), rel=1e-3) and e.relevance.isfinite().all()


def test_a_features_heatmaps(tiny, tiny_features):
    pixels = zoo.pixels()[0]
    z = tiny_features[1].encode(tiny.hidden_states(pixels[None], [1])[1])[0]
    unit = int(z[1:].sum(0).argmax())
    fires = vitscope.explain(tiny, pixels, f"L1#{unit}", "activation-map", features=tiny_features)
    assert_same(fires.patches.flatten(), z[1:, unit])

    x, outputs = pixels[None].clone().requires_grad_(), []
    with tiny.blocks[1].register_forward_hook(lambda *call: outputs.append(call[2])):
        tiny.module(x)
    (gradient,) = torch.autograd.grad(tiny_features[1].encode(outputs[0])[..., unit].sum(), x)
    mixed = vitscope.explain(tiny, pixels, ["L0#1", f"l1#{unit}", "teapot"], "input-x-grad", features=tiny_features)
    assert [e.label for e in mixed] == ["L0#1", f"L1#{unit}", "teapot"]
    assert_same(mixed[1].relevance, (x * gradient)[0].sum(0))

    result = vitscope.evaluate(tiny, [pixels], target=f"L1#{unit}", features=tiny_features, steps=3, progress=False)
    curves = [row.values["curves"] for row in result.scored]
    assert "activation-map" in result.methods and max(max(c["most_first"] + c["least_first"]) for c in curves) == 1


@pytest.mark.parametrize(
    ("target", "given", "message"),
    [("L1#48", True, "from 0 to 47"), ("L7#1", True, "no features for block 7"), ("L1#1", False, "--features DIR")],
)
def test_a_feature_that_does_not_exist(tiny, tiny_features, target, given, message):
    with pytest.raises(vitscope.InputError, match=message):
        vitscope.explain(tiny, zoo.pixels()[0], target, features=tiny_features if given else None)


def test_features_of_another_model_are_refused_but_another_precision_is_not(tiny_folder, tiny_features):
    other = vitscope.load(zoo.shaken(zoo.module("vit"), seed=1))
    with pytest.raises(vitscope.InputError, match="has other weights"):
        vitscope.explain(other, zoo.pixels()[0], "L1#1", features=tiny_features)
    vitscope.explain(vitscope.load(tiny_folder, dtype="bfloat16"), zoo.pixels()[0], "L1#1", features=tiny_features)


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


def test_faults_leave_earlier_features_whole(tiny, tiny_features, photos, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_features.folder, tmp_path / "f")
    broken = vitscope.load(zoo.module("vit"))
    next(broken.blocks[1].parameters()).data[0] = torch.nan
    with pytest.raises(vitscope.InputError, match="Block 1 gave NaN"):
        vitscope.train_features(broken, photos, folder, **SMALL)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(100, 99, 1))
        with pytest.raises(vitscope.InputError, match="--stream"):
            vitscope.train_features(tiny, photos, folder, **SMALL)

    write, written = Path.write_bytes, []

    def filling(path, content):
        written.append(path)
        write(path, content[: 10 if len(written) == 2 else None])
        if len(written) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling)
    with pytest.raises(OSError, match="No space"):
        vitscope.train_features(tiny, photos, folder, **SMALL)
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
    code, out, _ = run("features", "sweep", *common, "--json")
    assert len(json.loads(out)["layers"]["1"]["runs"]) == 9 and (tmp_path / "vitscope-out/sweep/sweep.png").is_file()
    code, out, _ = run("features", "detectors", "f", photos, "--json")
    assert list(json.loads(out)["layers"]) == ["0", "1"] and (tmp_path / "vitscope-out/detectors/curves.png").is_file()
    assert run("features", "export", "f", "--out", "lens")[0] == 0
    assert run("features", "import", "lens", "--model", tiny_folder, "--data", photos, "--out", "back")[0] == 0
    same_weights(vitscope.load_features("back"), vitscope.load_features("f"))
    code, _, error = run("features", "train", *common, "--layers", "3")
    assert code == 2 and "no block 3" in error


def test_a_change_to_attention_alone_makes_another_model_and_other_preprocessing_is_named(tiny_folder, tiny_features):
    tuned = vitscope.load(tiny_folder, device="cpu")
    tuned.blocks[1].attention.q_proj.weight.data += 0.01
    with pytest.raises(vitscope.InputError, match="has other weights"):
        tiny_features.on(tuned)
    with pytest.warns(UserWarning, match="mean 0.1 0.1 0.1"):
        tiny_features.on(vitscope.load(tiny_folder, device="cpu", mean=0.1))


def test_names_move_with_the_features_and_other_runs_keep_their_work(tiny, photos, tmp_path):
    with torch.inference_mode():
        features = vitscope.train_features(tiny, photos, tmp_path / "a", layers=0, keep_activations=True, **SMALL)
    features.names.update({"L0#1": "fur"})
    features.save(tmp_path / "b")
    assert vitscope.load_features(tmp_path / "b").names.user_given == {"L0#1": "fur"}
    vitscope.train_features(tiny, photos, tmp_path / "a", layers=1, **SMALL)
    assert len(list((tmp_path / "a/vitscope-work").iterdir())) == 1
