"""Stored things know their model, find it again, and change nothing of the user's."""

import copy
import json
import shutil
from functools import cache, partial, update_wrapper
from types import MethodType

import pytest
import torch
import zoo
from helpers import draw_photos
from torch import nn
from zoo import assert_same

import vitscope
from vitscope import InputError
from vitscope.data.example import Example
from vitscope.targets.labels import classes_of
from vitscope.tracing.twins import rewired

PIXELS = zoo.pixels(2)


@pytest.fixture(scope="module")
def project_archive(tiny_folder, tmp_path_factory):
    """One folder with a model, and a probe, features, an edit and a replacement that are based on it."""
    scratch = tmp_path_factory.mktemp("project")
    home, photos = scratch / "home/project", draw_photos(scratch)
    shutil.copytree(tiny_folder, home / "model")
    vitscope.fit_probe(home / "model", photos, home / "probe")
    vitscope.train_features(home / "probe", photos, home / "features", features=16, k=4, steps=2)
    vitscope.edit(home / "features", [f"L1#{number}" for number in range(16)], home / "edit")
    vitscope.train_transcoder(home / "probe", photos, home / "transcoder", features=16, k=4, steps=2)
    vitscope.replace_mlps(home / "transcoder", home / "replacement")
    return home.rename(scratch / "archive"), home


@pytest.fixture
def project(project_archive):
    """A fresh copy of the project at the path where it was made, which its indexes name."""
    archive, home = project_archive
    shutil.rmtree(home, ignore_errors=True)
    return shutil.copytree(archive, home)


def outputs(folder, **options):
    return vitscope.load(folder, device="cpu", **options).predict(PIXELS)


def change_weight(folder, name):
    module = vitscope.load(folder, device="cpu").module
    (weight,) = [weight for path, weight in module.named_parameters() if path.endswith(name)]
    weight.detach().view(-1)[1:-1].mul_(-1)  # all but the ends, which is all that format 1 knew of it
    module.save_pretrained(folder)


@pytest.mark.parametrize("name", ["1.mlp.fc1.weight", "position_embeddings", "vit.layernorm.weight"])
def test_a_probe_refuses_a_backbone_that_has_changed(tiny_folder, photos, tmp_path, name):
    shutil.copytree(tiny_folder, tmp_path / "model")
    vitscope.fit_probe(tmp_path / "model", photos, tmp_path / "probe")
    assert_same(outputs(tmp_path / "probe", dtype="bfloat16"), outputs(tmp_path / "probe"), 0.2)
    change_weight(tmp_path / "model", name)
    with pytest.raises(InputError, match=r"probe was made for .*has other weights"):
        vitscope.load(tmp_path / "probe")


def test_features_refuse_one_changed_neuron_and_accept_another_head(tiny, tiny_features):
    module = copy.deepcopy(tiny.module)
    module.classifier = nn.Linear(32, 7)
    other = vitscope.load(module).derive(preprocess=tiny.preprocess)
    assert tiny_features.on(other) is tiny_features
    other.blocks[1].mlp.fc1.weight.detach()[5] *= 1.1
    with pytest.raises(InputError, match="has other weights"):
        tiny_features.on(other)


@pytest.mark.real_weights
def test_a_hub_models_revision_is_stored(vit_base, tmp_path):
    stored = vit_base.snapshot().to_json(tmp_path)
    assert len(stored["revision"]) == 40 and json.dumps(stored)


def test_a_project_opens_after_it_has_moved(project, run, photos, tmp_path):
    before = {name: outputs(project / name) for name in ("probe", "edit", "replacement")}
    moved = project.rename(tmp_path / "moved")
    assert all(torch.equal(outputs(moved / name), expected) for name, expected in before.items())
    assert vitscope.circuit(moved / "features", photos / "teapot/0.png", nodes=2).nodes

    elsewhere = (moved / "model").rename(tmp_path / "elsewhere")
    for name, expected in before.items():
        with pytest.raises(InputError, match=r"which has moved\. Say where it is now, with --base-model"):
            vitscope.load(moved / name)
        assert torch.equal(outputs(moved / name, base_model=elsewhere), expected)
    command = "explain", photos / "teapot/0.png", "--features", moved / "features", "--target", "L1#1"
    assert run(*command)[0] == 2 and run(*command, "--base-model", elsewhere)[0] == 0


def test_a_folder_that_moves_alone_keeps_its_own_model(project, photos, tmp_path):
    expected = outputs(project / "edit")
    (other := tmp_path / "other").mkdir()
    vitscope.fit_probe(project / "model", [Example(str(n), PIXELS[n], "xy"[n]) for n in (0, 1)], other / "probe")
    (project / "edit").rename(other / "edit")
    assert torch.equal(outputs(other / "edit"), expected)
    (project / "probe").rename(tmp_path / "probe")
    for wrong in (None, project / "model"):  # the probe that now lies beside it, and the model without a probe
        with pytest.raises(InputError, match="a probe with other classes"):
            vitscope.load(other / "edit", base_model=wrong)
    assert torch.equal(outputs(other / "edit", base_model=tmp_path / "probe"), expected)


def test_a_project_of_format_1_opens_after_it_has_moved(project, tmp_path):
    for name in ("probe", "edit"):
        index = json.loads((file := project / name / f"{name}.json").read_text())
        del index["model"]["saved_in"]
        file.write_text(json.dumps(index))
    expected = outputs(project / "edit")
    assert torch.equal(outputs(project.rename(tmp_path / "moved") / "edit"), expected)


def test_position_tables_that_were_resampled_for_another_size_are_the_same_model():
    module = zoo.module("timm-vit")
    before = vitscope.load(module).snapshot(whole=True)
    module.set_input_size((48, 48))
    assert before.sketch.matches(vitscope.load(module).snapshot(whole=True).sketch)


def test_a_damaged_index_can_be_made_again(project, photos):
    expected = outputs(project / "probe")
    (project / "probe/probe.json").write_text('{"format_ver')
    vitscope.fit_probe(project / "model", photos, project / "probe")
    assert torch.equal(outputs(project / "probe"), expected)


def test_a_label_that_is_the_name_of_a_class_is_not_an_index(tiny):
    examples = [Example(str(label), pixels, label) for label, pixels in zip((1, 2), PIXELS, strict=True)]
    assert classes_of(vitscope.fit_probe(tiny, examples).model, examples).tolist() == [0, 1]


def test_a_probe_on_an_edit_keeps_the_edit(project, photos):
    edited = vitscope.load(project / "edit")
    fitted = vitscope.fit_probe(edited, photos, project / "refitted").model
    assert_same(outputs(project / "refitted"), fitted.predict(PIXELS).cpu())
    assert torch.equal(fitted.hidden_states(PIXELS, [2])[2], edited.hidden_states(PIXELS, [2])[2])
    with pytest.raises(InputError, match="would hide"):
        vitscope.fit_probe(edited, photos, project / "probe")


def test_a_derived_model_cannot_be_saved_as_if_it_were_the_original(project, tiny, tmp_path):
    for name in ("probe", "edit", "replacement"):
        with pytest.raises(InputError, match="export"):
            vitscope.load(project / name).module.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    tiny.derive(labels=list("abcde")).module.save_pretrained(tmp_path / "saved")


def as_trainer_leaves_it(module):
    """What accelerate's `prepare` does under mixed precision."""
    module._original_forward = module.forward
    autocast = torch.autocast("cpu", torch.bfloat16)(module.forward.__func__)
    module.forward = MethodType(autocast, module)


def as_device_map_leaves_it(module):
    """What accelerate's `add_hook_to_module` does to each layer."""

    def hooked(layer, *args, **kwargs):
        return layer._old_forward(*args, **kwargs)

    for layer in module.modules():
        layer._old_forward = layer.forward
        layer.forward = update_wrapper(partial(hooked, layer), layer._old_forward)


@pytest.fixture(scope="module")
def results_of(tiny, tiny_features, tmp_path_factory):
    """Gives a model's heatmaps, and the outputs of an edit, a replacement and a probe of it."""
    photos = draw_photos(tmp_path_factory.mktemp("bound"))
    transcoder = vitscope.train_transcoder(tiny, photos, features=16, k=4, steps=2)

    @cache
    def results(model):
        edited = vitscope.edit(tiny_features, [f"L1#{number}" for number in range(48)], model=model)
        maps = [
            vitscope.explain(model, PIXELS[0], 1, method, check=False).relevance for method in (None, "gated-reslrp")
        ]
        changed = edited, transcoder.replacement(model), vitscope.fit_probe(model, photos).model
        return [*maps, *(each.predict(PIXELS) for each in changed)]

    return results


@pytest.mark.parametrize("prepare", [as_trainer_leaves_it, as_device_map_leaves_it, nn.Module.compile])
def test_a_forward_that_is_bound_to_the_users_module_gives_the_plain_results(tiny, results_of, prepare):
    module = copy.deepcopy(tiny.module)
    prepare(module)
    before = zoo.state(module)
    for ours, plain in zip(results_of(vitscope.load(module)), results_of(tiny), strict=True):
        assert_same(ours, plain)
    assert zoo.state(module) == before


@pytest.mark.parametrize("saved", ["closure", "method"])
def test_a_network_that_a_copy_cannot_follow_is_explained_but_not_edited(tiny, tiny_features, saved):
    class Saving(nn.Module):
        def __init__(self, network):
            super().__init__()
            self.network = network
            self.run = network.forward if saved == "method" else lambda x: network(x)

        def forward(self, x):
            return self.run(x)

    model = vitscope.load(Saving(tiny.module))
    assert_same(*(vitscope.explain(each, PIXELS[0], 1).relevance for each in (model, tiny)))
    with pytest.raises(InputError, match="would still run the original"):
        vitscope.edit(tiny_features, ["L1#1"], model=model)


def test_a_rewired_twin_leaves_its_original_alone():
    layer = nn.Identity()
    as_device_map_leaves_it(layer)
    twin = rewired(layer, lambda forward, module, x: 2 * forward(module, x))
    assert (twin(3), layer(3)) == (6, 3)


def test_a_compiled_model_inside_a_wrapper_works_and_is_untouched():
    plain, wrapper = zoo.module("wrapper"), zoo.module("wrapper")
    wrapper.encoder = torch.compile(wrapper.encoder, backend="eager")
    before = zoo.state(wrapper)
    for method in (None, "gated-reslrp"):
        assert_same(
            *(vitscope.explain(module, PIXELS[0], 1, method, check=False).relevance for module in (wrapper, plain))
        )
    assert zoo.state(wrapper) == before and torch.allclose(wrapper(PIXELS), plain(PIXELS), atol=1e-5)


def test_the_fingerprint_follows_every_weight_the_config_and_hooks(tiny_folder):
    model = vitscope.load(tiny_folder)
    keys = [model.fingerprint()]
    assert vitscope.load(tiny_folder).fingerprint() == keys[0]
    for weight in model.module.parameters():
        weight.detach().view(-1)[weight.numel() // 2] += 1e-3
        keys.append(model.fingerprint())
    model.module.config.layer_norm_eps = 0.1
    keys.append(model.fingerprint())
    for factor in (2, 3):
        with model.blocks[0].mlp.register_forward_hook(lambda _, __, output, factor=factor: factor * output):
            keys.append(model.fingerprint())
    assert len(set(keys)) == len(keys)
