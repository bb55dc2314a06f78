"""PEFT adapters, saved and live, give the results of the model that peft runs."""

import copy
import json
import shutil
import sys

import peft
import pytest
import talkers
import timm
import torch
import transformers as hf
import zoo
from safetensors.torch import load_file, save_file
from zoo import assert_same

import vitscope
from vitscope import InputError

X = zoo.pixels()


def adapted(module, config=None, **options):
    """With an adapter that is far from the identity."""
    config = config or peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options)
    model = peft.get_peft_model(module, config).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def assert_explained_as_merged(source, model, **options):
    ours, merged = vitscope.load(source, **options), copy.deepcopy(model).merge_and_unload()
    merged = vitscope.load(merged, mean=ours.preprocess.mean, std=ours.preprocess.std)  # for the same blank image
    explanations = [vitscope.explain(each, X[0], 1, check=False) for each in (ours, merged)]
    assert explanations[0].score == pytest.approx(explanations[1].score, abs=1e-4)
    assert_same(*(e.relevance for e in explanations))
    return ours


@pytest.mark.parametrize(
    "make",
    [
        lambda: adapted(zoo.module("vit"), modules_to_save=["classifier"]),
        lambda: adapted(zoo.module("vit"), use_dora=True),
        lambda: adapted(zoo.module("vit"), peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
        lambda: adapted(zoo.shaken(hf.ViTModel(hf.ViTConfig(**zoo.HF)))),
        lambda: adapted(zoo.module("clip")),
        lambda: adapted(zoo.module("timm-vit"), target_modules=["qkv"], modules_to_save=["head"]),
        lambda: adapted(zoo.module("torchvision"), target_modules=["self_attention"]),
    ],
)
def test_a_live_adapter_is_merged_in_a_twin(make):
    model = make()
    weights, state = copy.deepcopy(model.state_dict()), zoo.state(model)
    loaded = vitscope.load(model)
    assert zoo.state(model) == state
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert type(loaded.module) is type(model.get_base_model())
    assert_explained_as_merged(loaded, model)


def test_an_adapter_inside_a_wrapper_merged_already_or_turned_off():
    model = adapted(zoo.module("timm-vit"), target_modules=["qkv"], modules_to_save=["head"])
    expected = model(X)
    assert_same(vitscope.load(torch.nn.Sequential(model)).predict(X), expected)
    with model.disable_adapter():
        assert_same(vitscope.load(model).predict(X), zoo.module("timm-vit")(X))
    model.merge_adapter()
    assert_same(vitscope.load(model).predict(X), expected)


def test_an_adapter_that_transformers_added(tmp_path):
    module = zoo.module("vit")
    module.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    vitscope.load(module).module.save_pretrained(tmp_path)
    assert_same(vitscope.load(tmp_path, device="cpu").predict(X), module.eval()(X).logits)
    assert module.peft_config and not (tmp_path / "adapter_config.json").exists()


def test_an_adapter_on_a_vision_language_model(tmp_path):
    module, processor = talkers.llava()
    for part in (zoo.shaken(module), processor):
        part.save_pretrained(tmp_path / "base")
    model = adapted(type(module).from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "lora")
    maps = [
        vitscope.explain(vitscope.load(source, device="cpu"), talkers.photo(), prompt="What?", answer="a cat").relevance
        for source in (model, tmp_path / "lora", copy.deepcopy(model).merge_and_unload())
    ]
    assert_same(maps[0], maps[2])
    assert_same(maps[1], maps[2])


@pytest.fixture
def tuned(tmp_path):
    """An adapter with a new head, in lora/, for the headless model in base/."""
    zoo.shaken(hf.ViTModel(hf.ViTConfig(**zoo.HF))).save_pretrained(tmp_path / "base")
    hf.ViTImageProcessor(size=32, image_mean=0.25).save_pretrained(tmp_path / "base")
    module = hf.ViTForImageClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = adapted(module, modules_to_save=["classifier"], alpha_pattern={"v_proj": 3})
    model.save_pretrained(tmp_path / "lora")
    return model


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_adapter_folder_brings_its_head(tuned, tmp_path):
    loaded = assert_explained_as_merged(tmp_path / "lora", tuned, device="cpu")
    assert loaded.num_outputs == 3 and loaded.preprocess.mean == (0.25,) * 3
    edit_config(tmp_path / "lora", auto_mapping=None)
    hf.ViTImageProcessor(size=32, image_mean=0.75).save_pretrained(tmp_path / "lora")
    assert assert_explained_as_merged(tmp_path / "lora", tuned, device="cpu").preprocess.mean == (0.75,) * 3


def test_an_adapter_with_the_layer_names_of_transformers_4(tuned, tmp_path):
    def older(key):
        key = key.replace("layers.", "encoder.layer.")
        return key.replace("q_proj", "attention.query").replace("v_proj", "attention.value")

    file = tmp_path / "lora/adapter_model.safetensors"
    save_file({older(key): value for key, value in load_file(file).items()}, file)
    edit_config(tmp_path / "lora", target_modules=["query", "value"], alpha_pattern={"value": 3})
    assert_explained_as_merged(tmp_path / "lora", tuned, device="cpu")


def test_an_adapter_whose_model_has_moved(tuned, tmp_path, photos):
    shutil.move(tmp_path / "base", tmp_path / "elsewhere")
    with pytest.raises(InputError, match=r"has moved.* --base-model"):
        vitscope.load(tmp_path / "lora")
    loaded = vitscope.load(tmp_path / "lora", base_model=tmp_path / "elsewhere", device="cpu")
    vitscope.fit_probe(loaded, photos, tmp_path / "probe", progress=False)
    assert_same(vitscope.load(tmp_path / "probe", device="cpu").probed.predict(X), tuned(X).logits)
    shutil.move(tmp_path / "elsewhere", tmp_path / "again")
    reopened = vitscope.load(tmp_path / "probe", base_model=tmp_path / "again", device="cpu")
    assert_same(reopened.probed.predict(X), tuned(X).logits)


def test_an_adapter_for_a_timm_model(tmp_path):
    module = zoo.shaken(timm.create_model("test_vit", num_classes=5, img_size=32))
    timm.models.save_for_hf(module, tmp_path / "base", model_args={"img_size": 32})
    module.reset_classifier(3)
    model = adapted(module, target_modules=["qkv"], modules_to_save=["head"])
    model.save_pretrained(tmp_path / "lora")
    with pytest.raises(InputError, match="does not name its model"):
        vitscope.load(tmp_path / "lora")
    assert_explained_as_merged(tmp_path / "lora", model, base_model=tmp_path / "base", device="cpu")


def test_adapters_that_are_refused(tuned, tmp_path, monkeypatch):
    lora = tmp_path / "lora"
    for layers in (2, 4):
        hf.ViTModel(hf.ViTConfig(**zoo.HF | {"num_hidden_layers": layers})).save_pretrained(tmp_path / "other")
        with pytest.raises(InputError, match="does not fit its model"):
            vitscope.load(lora, base_model=tmp_path / "other")
    edit_config(lora, base_model_name_or_path="net.py:build")
    with pytest.raises(InputError, match="names the code"):
        vitscope.load(lora)
    (lora / "adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match="has no adapter_model"):
        vitscope.load(lora)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="needs vitscope's 'peft' extra"):
        vitscope.load(lora)
