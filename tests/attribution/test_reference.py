"""The real ViT-B/16 against an independent prototype, whose LXT recipe matched LXT 2.1."""

import json
from pathlib import Path

import pytest
import renaming
import torch
import zoo

import vitscope
from vitscope.attribution.gate import class_gate
from vitscope.data.images import SAMPLE, read_image
from vitscope.metrics.robustness import cosine

pytestmark = pytest.mark.real_weights

REFERENCE = json.loads((Path(__file__).parents[1] / "fixtures/vit-base-chelsea.json").read_text())
PRESETS = {"attnlrp": "attnlrp", "cp-lrp": "cp-lrp", "reslrp": "reslrp", "all-gamma": "reslrp-gamma"}
OTHER_CLASSES = {"timm/vit_base_patch16_224": renaming.TIMM, "torchvision/vit_b_16": renaming.TORCHVISION}


@pytest.fixture(scope="module", params=["transformers", *OTHER_CLASSES])
def model(request, vit_base, tmp_path_factory):
    if request.param == "transformers":
        return vit_base
    file = tmp_path_factory.mktemp("weights") / "vit.pt"
    torch.save(renaming.renamed(vit_base.module, OTHER_CLASSES[request.param]), file)
    loaded = vitscope.load(
        request.param, weights=file, mean=0.5, std=0.5, resize="squash", resample="bilinear", device="cpu"
    )
    file.unlink()
    return loaded


@pytest.mark.parametrize("name", REFERENCE["maps"])
def test_each_recipe(model, name):
    expected = REFERENCE["maps"][name]
    preset = PRESETS.get(name) if model.structure.family.name == "vit" else None
    e = vitscope.explain(model, SAMPLE, method=preset or vitscope.LRP(**expected["recipe"]))
    assert (e.index, e.label) == (REFERENCE["target"], "Egyptian cat")
    assert e.score == pytest.approx(REFERENCE["logit"], abs=0.01)
    assert cosine(e.patches, torch.tensor(expected["patches"])) >= 0.999
    assert e.patches.norm() == pytest.approx(torch.tensor(expected["patches"]).norm().item(), rel=0.02)


def test_the_class_gate(model):
    pixels = model.preprocess(read_image(SAMPLE))[None]
    gate = class_gate(zoo.request(model, pixels, REFERENCE["target"]))
    assert torch.allclose(gate.flatten(), torch.tensor(REFERENCE["class_gate"]), atol=0.005)
