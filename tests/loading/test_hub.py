"""Hub models, from a cache that the tests fill. No test reaches the hub."""

import http.server
import json
import os
import shutil
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest
import timm
import torch
import transformers as hf
import zoo
from helpers import serving
from huggingface_hub.errors import GatedRepoError
from zoo import assert_same

import vitscope
from vitscope import InputError

X = zoo.pixels()


def vit(seed=0, **options):
    return zoo.shaken(timm.create_model("test_vit", **{"num_classes": 3, "img_size": 32} | options), seed)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts a folder into the cache of a hub that is out of reach, as a revision of a repository."""
    cache = tmp_path / "cache"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def publish(save, name, revision="main"):
        root, commit = cache / f"models--{name.replace('/', '--')}", os.urandom(20).hex()
        save(root / "snapshots" / commit)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / revision).write_text(commit)
        return commit

    return publish


class Unreachable(http.server.BaseHTTPRequestHandler):
    def handle(self):
        """Hang up without an answer."""


class Silent(http.server.BaseHTTPRequestHandler):
    def handle(self):
        """Answer nothing until the client gives up."""
        self.rfile.read()


@pytest.mark.parametrize("hub", [Unreachable, Silent])
def test_without_a_network_or_offline_mode_nothing_waits_for_a_retry(hub, publish, tiny_folder, monkeypatch):
    save_timm = partial(timm.models.save_for_hf, vit(), model_args={"img_size": 32}, safe_serialization=True)
    publish(partial(shutil.copytree, tiny_folder), "lab/vit")
    publish(save_timm, "lab/timm")
    publish(partial(Path.mkdir, parents=True), "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")  # an aborted download
    monkeypatch.setattr("vitscope.models.hub.TIMEOUT", 0.05)
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(hub) as address:
        constants, template = huggingface_hub.constants, "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert vitscope.load("lab/vit").preprocess.resize == (40, 40)
        assert vitscope.load("hf-hub:lab/timm").num_outputs == vitscope.load("lab/timm").num_outputs == 3
        for name in ("lab/other", "timm/vit_tiny_patch16_224", "open_clip/ViT-B-32/openai"):
            with pytest.raises(InputError, match=r"\A.*out of reach.*\Z"):
                vitscope.load(name)
    assert not waits


def test_a_revision_has_its_own_weights_and_processor(publish, photos, tmp_path):
    def save(seed):
        module, processor = zoo.shaken(zoo.module("vit"), seed), hf.ViTImageProcessor(size=32, image_mean=seed / 4)
        return lambda folder: [part.save_pretrained(folder) for part in (module, processor)]

    commit, _ = publish(save(1), "lab/vit", "v1"), publish(save(2), "lab/vit")
    older = vitscope.load("lab/vit", revision="v1", device="cpu")
    assert older.provenance.revision == commit and older.preprocess.mean == (0.25,) * 3
    vitscope.fit_probe(older, photos, tmp_path / "probe", progress=False)
    reopened = vitscope.load(tmp_path / "probe", device="cpu")
    assert_same(reopened.probed.predict(X), zoo.shaken(zoo.module("vit"), 1)(X).logits, 1e-5)
    with pytest.raises(InputError, match=f"at revision {commit}.* --revision"):
        vitscope.load(tmp_path / "probe", revision="main")
    with pytest.raises(InputError, match="not a hub id"):
        vitscope.load("torchvision/vit_b_16", revision="v1")


def test_timms_names_for_the_hub_and_for_a_folder(publish, tmp_path):
    def save(seed):
        return lambda folder: timm.models.save_for_hf(vit(seed), folder, model_args={"img_size": 32})

    publish(save(1), "lab/timm", "v1"), publish(save(2), "lab/timm"), save(2)(tmp_path / "saved")
    for name in ("hf-hub:lab/timm", "timm/hf-hub:lab/timm", "lab/timm", f"local-dir:{tmp_path / 'saved'}"):
        assert_same(vitscope.load(name, device="cpu").predict(X), vit(2)(X), 1e-5)
    for name, revision in (("hf-hub:lab/timm@v1", None), ("lab/timm", "v1")):
        assert_same(vitscope.load(name, revision=revision, device="cpu").predict(X), vit(1)(X), 1e-5)


def test_open_clips_names_for_the_hub(publish):
    open_clip = pytest.importorskip("open_clip")
    config = zoo.OPEN_CLIP
    saved = zoo.shaken(open_clip.CLIP(**config))

    def save(folder):
        folder.mkdir(parents=True)
        settings = {"model_cfg": config, "preprocess_cfg": {"mean": [0.25] * 3}}
        (folder / "open_clip_config.json").write_text(json.dumps(settings))
        torch.save(saved.state_dict(), folder / "open_clip_pytorch_model.bin")

    publish(save, "lab/clip")
    for name, revision in (("open_clip/hf-hub:lab/clip", None), ("hf-hub:lab/clip", None), ("lab/clip", "main")):
        loaded = vitscope.load(name, revision=revision, device="cpu")
        assert_same(loaded.predict(X), saved.visual(X), 1e-5)
        assert loaded.preprocess.mean == (0.25,) * 3


@pytest.mark.parametrize("public_config", [False, True])
def test_a_gated_model_says_to_accept_its_terms(publish, monkeypatch, tiny, public_config):
    def refuse(*_, **__):
        raise GatedRepoError("401", response=Mock(status_code=401, headers={}))

    def refuse_as_transformers_does(*_, **__):
        try:
            refuse()
        except GatedRepoError as error:
            raise OSError("You are trying to access a gated repo.") from error

    if public_config:
        publish(tiny.module.config.save_pretrained, "lab/gated")
        monkeypatch.setattr(hf.ViTForImageClassification, "from_pretrained", refuse_as_transformers_does)
    else:
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"lab/gated is gated\. Accept its terms .* log in"):
        vitscope.load("lab/gated")
