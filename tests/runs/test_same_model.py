"""What counts as the same model, and as a file of ours."""

import json
import shutil
from unittest.mock import Mock

import pytest
import timm
import torch
import transformers
import zoo
from PIL import Image

import vitscope
from vitscope import InputError
from vitscope.audits.stored_repair import REPAIR, save_repair
from vitscope.data.dataset import read_data
from vitscope.models import identity
from vitscope.models.heads import linear_head, with_head
from vitscope.models.recipes import images_key, model_key
from vitscope.runs.ownership import is_ours


def test_every_image_counts_even_if_its_size_stays(tiny, tmp_path):
    for number in range(80):
        Image.new("RGB", (4, 4), "red").save(tmp_path / f"{number:02}.bmp")
    before = images_key(read_data(tmp_path), tiny.preprocess)
    Image.new("RGB", (4, 4), "blue").save(tmp_path / "01.bmp")
    assert images_key(read_data(tmp_path), tiny.preprocess) != before


def test_the_same_weights_with_another_activation_are_another_model(tiny, tiny_folder, tmp_path):
    config = shutil.copytree(tiny_folder, tmp_path / "relu") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    assert model_key(vitscope.load(config.parent)) != model_key(tiny) == model_key(vitscope.load(tiny_folder))


def test_weights_that_a_checkpoint_lacks_do_not_make_another_model(tiny_folder):
    first, second = (vitscope.load(transformers.ViTModel.from_pretrained(tiny_folder)) for _ in range(2))
    assert not torch.equal(first.module.pooler.dense.weight, second.module.pooler.dense.weight)
    assert model_key(first) == model_key(second)


def test_a_repeated_snapshot_projects_only_the_weight_that_changed(tiny_folder, monkeypatch):
    model = vitscope.load(tiny_folder)
    before = model.snapshot()
    monkeypatch.setattr(identity, "_project", project := Mock(wraps=identity._project))
    before.check(model.snapshot(), "It was")
    weight = next(weight for weight in model.blocks[-1].parameters() if weight.ndim == 2)
    weight.data[1:-1] *= -1  # neither its version counter nor its first and last values show this
    with pytest.raises(InputError, match="other weights"):
        before.check(model.snapshot(), "It was")
    assert project.call_count == 1


def test_a_head_that_differs_by_rounding_is_the_same(tiny):
    def snapshot(weight):
        head = torch.nn.Linear(5, 2)
        head.load_state_dict({"weight": weight, "bias": torch.zeros(2)})
        return with_head(tiny, head, ["a", "b"]).snapshot(whole=True)

    weight = torch.randn(2, 5, generator=torch.Generator().manual_seed(0))
    snapshot(weight).check(snapshot(weight * 1.001), "It was")
    for other in (-weight, weight.flip(0), 2 * weight):
        with pytest.raises(InputError, match="another head"):
            snapshot(weight).check(snapshot(other), "It was")


@pytest.mark.parametrize("kept", [{"helped": True}, {"helped": False, "outcome": "unconfirmed"}])
def test_only_a_repair_with_a_new_head_is_protected(tiny, tmp_path, kept):
    head, failed = linear_head(tiny), {"helped": False, "outcome": "failed"}
    save_repair(tmp_path, tiny, head.named(head.weight, head.bias), failed)
    save_repair(tmp_path, tiny, head.named(2 * head.weight, head.bias), kept)
    with pytest.raises(InputError, match="--overwrite"):
        save_repair(tmp_path, tiny, head.named(head.weight, head.bias), failed)
    assert REPAIR.read(tmp_path).index.has_new_head


def test_a_version_inside_a_users_json_does_not_make_it_ours(tmp_path):
    (tmp_path / "summary.json").write_text('{"experiment": "mine", "dataset": {"format_version": 2}}')
    assert not is_ours(tmp_path / "summary.json")


@pytest.mark.parametrize("model_args", ["global_pool=avg,fc_norm=false", "num_heads=6"])
def test_the_same_weights_with_other_model_args_are_another_model(photos, tmp_path, model_args):
    weights = tmp_path / "weights.pt"
    torch.save(timm.create_model("vit_tiny_patch16_224", depth=2, img_size=32).state_dict(), weights)

    def loaded(*more):
        words = ",".join(["depth=2", *more])
        return vitscope.load("timm/vit_tiny_patch16_224", weights=weights, image_size=32, model_args=words)

    plain, other = loaded(), loaded(model_args)
    keys = plain.fingerprint(), model_key(plain)
    assert keys[0] != other.fingerprint() and keys[1] != model_key(other)
    first, second = (vitscope.fit_probe(model, photos, progress=False).model for model in (plain, other))
    assert model_key(first) != model_key(second.derive(head=first.head))
    vitscope.explain(plain, torch.zeros(3, 32, 32))
    assert keys == (plain.fingerprint(), model_key(plain)) == (loaded().fingerprint(), model_key(loaded()))


def test_features_are_not_replaced_after_the_models_own_code_has_changed(photos, tmp_path):
    module = zoo.shaken(zoo.Wrapper())

    def fit():
        backbone = vitscope.load(module, image_size=32, mean=0.5, std=0.5)
        vitscope.train_features(backbone, photos, tmp_path / "out", features=16, k=4, steps=20, progress=False)

    fit()
    fit()
    module.encoder.embeddings.register_forward_hook(lambda _, __, tokens: tokens.flip(-1))
    with pytest.raises(InputError, match="--overwrite"):
        fit()
