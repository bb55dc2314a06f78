import hashlib
import json

import numpy as np
import pytest
import torch
import zoo
from PIL import Image
from safetensors.torch import save_file

import vitscope
from vitscope import InputError
from vitscope.api.model_folders import DERIVED
from vitscope.compact.stored import COMPACT
from vitscope.loading.model_folders import MODEL_INDEXES
from vitscope.probes.fitting import fit_head


@pytest.fixture
def backbone(tmp_path):
    zoo.module("dinov2-registers").save_pretrained(tmp_path / "backbone")
    return tmp_path / "backbone"


def test_the_fit_is_the_optimum_of_its_loss():
    generator = torch.Generator().manual_seed(0)
    features, classes = 5 + 3 * torch.randn(60, 4, generator=generator), torch.arange(60) % 3
    head = fit_head(features, classes, penalty=0.1)
    errors = head(features).softmax(1) - torch.eye(3)[classes]
    assert errors.mean(0).abs().max() < 1e-3
    assert torch.allclose(errors.T @ (features - 5) / 60, -0.1 * features.var(0).mean() * head.weight, atol=5e-3)


def test_a_probe_loads_with_its_backbone_from_anywhere(run, photos, backbone, tmp_path, monkeypatch):
    code, out, _ = run("probe", photos, "--model", "backbone", "--out", "probe", "--mean", "0.3", "--json")
    assert code == 0 and json.loads(out)["held_out_accuracy"] == 1
    monkeypatch.chdir(photos)
    model = vitscope.load(tmp_path / "probe")
    assert model.preprocess.mean == (0.3, 0.3, 0.3)
    assert [vitscope.explain(model, photos / f"{label}/0.png").label for label in model.labels] == [
        "goldfish",
        "teapot",
    ]


@pytest.mark.parametrize("name", ["vit", "deit", "timm-swin", "torchvision", "clip", "siglip"])
def test_a_probe_replaces_the_models_own_head(photos, name):
    model = zoo.model(name)
    before = model.predict(zoo.pixels())
    probe = vitscope.fit_probe(model, photos)
    assert probe.train_accuracy == 1 and probe.model.head.in_features > zoo.CLASSES
    assert vitscope.explain(probe.model, photos / "teapot/1.png").label == "teapot"
    assert torch.equal(model.predict(zoo.pixels()), before)


def test_a_damaged_or_newer_probe_is_refused(photos, backbone, tmp_path):
    vitscope.fit_probe(backbone, photos, tmp_path / "probe")
    (head,), config = tmp_path.glob("probe/head-*.safetensors"), tmp_path / "probe/probe.json"
    head.write_bytes(head.read_bytes()[:-4])
    with pytest.raises(InputError, match="damaged"):
        vitscope.load(tmp_path / "probe")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        vitscope.load(tmp_path / "probe")


def test_data_that_cannot_be_fitted(photos, backbone):
    with pytest.raises(InputError, match=r"0\.png has no label"):
        vitscope.fit_probe(backbone, photos / "teapot")
    with pytest.raises(InputError, match="two classes"):
        vitscope.fit_probe(backbone, photos, limit=1)


def test_format_1_opens(backbone, tmp_path):
    """Written out here, so that a change to the writer cannot hide a break with folders that users have."""
    head = {"weight": torch.eye(2, 32), "bias": torch.tensor([0.0, 1.0])}
    save_file(head, tmp_path / "head.safetensors")
    config = {
        "format_version": 1,
        "model": {"name": str(backbone), "weights": None, "image_size": None},
        "preprocess": {
            "size": [32, 32], "resize": [36, 36], "fit": "cover", "resample": "bicubic", "mean": [0.5] * 3,
            "std": [0.25] * 3, "patch": 8, "round_crop": False, "origin": "the checkpoint's own",
        },
        "labels": ["no", "yes"],
        "head_sha256": hashlib.sha256((tmp_path / "head.safetensors").read_bytes()).hexdigest(),
    }  # fmt: skip
    (tmp_path / "probe.json").write_text(json.dumps(config))
    model = vitscope.load(tmp_path)
    assert (model.labels, model.preprocess.resize) == (["no", "yes"], (36, 36))
    features = vitscope.load(backbone).predict(zoo.pixels()).cpu()
    assert torch.allclose(model.predict(zoo.pixels()).cpu(), features[:, :2] + head["bias"])


def test_a_wrong_data_path_is_reported_before_the_model_is_loaded(run):
    code, _, err = run("probe", "missing/", "--model", "missing.py:build")
    assert code == 2 and "missing.py" not in err


def test_a_refused_save_leaves_no_folder(photos, tmp_path):
    on_live_module = vitscope.fit_probe(zoo.module("vit"), photos, progress=False)
    with pytest.raises(vitscope.InputError, match="live module"):
        on_live_module.save(tmp_path / "probe")
    assert not (tmp_path / "probe").exists()


def test_every_kind_of_model_folder_is_protected():
    assert {kind.index for kind in (*DERIVED, COMPACT)} <= MODEL_INDEXES


def test_a_probe_stores_the_scale_of_its_files_and_is_not_exported_without_it(tiny_folder, tmp_path):
    for number in range(8):
        values = np.random.default_rng(number).integers(0, 2000, (32, 32)) + number % 2 * 2000
        values[0, 0] = 60000 * (number == 0)
        (tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values.astype("u2")).save(tmp_path / "data" / "ab"[number % 2] / f"{number}.png")
    probe = vitscope.fit_probe(tiny_folder, tmp_path / "data", tmp_path / "probe", progress=False)
    assert probe.train_accuracy == 1 and vitscope.load(tmp_path / "probe").preprocess.levels == (0, 4095)
    with pytest.raises(vitscope.InputError, match="not 8-bit"):
        vitscope.export(tmp_path / "probe", tmp_path / "exported", progress=False)
