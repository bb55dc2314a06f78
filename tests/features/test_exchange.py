"""The peers are in an environment of their own, since SAELens holds transformers back: see `make peers`."""

import argparse
import json
import os

import pytest
import torch
import zoo
from safetensors.torch import save_file
from zoo import assert_same

import vitscope
from vitscope import export_features, import_features
from vitscope.features.autoencoder import Autoencoder
from vitscope.features.file_formats import read_foreign, write_saelens

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
X = 3 * zoo.pixels(size=(5, 32))[0] + 1


def peer(name):
    return __import__(name) if os.environ.get("PEERS") else pytest.skip("run by: make peers")


def weights():
    shapes = {"W_enc": (32, 40), "b_enc": (40,), "W_dec": (40, 32), "b_dec": (32,)}
    return {
        name: torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))) for name, shape in shapes.items()
    }


def by_hand(tensors, k, bias=True):
    n = (X - X.mean(-1, keepdim=True)) / (X.std(-1, keepdim=True) + 1e-5)
    z = ((n - tensors["b_dec"]) @ tensors["W_enc"] + bias * tensors["b_enc"]).relu()
    return z * (z >= z.topk(k).values[..., -1:])


@pytest.mark.parametrize(
    "options",
    [
        {"k": 4, "normalize_activations": "layer_norm"},
        {"k": 4, "apply_b_dec_to_input": False},
        {"k": 4, "rescale_acts_by_decoder_norm": True},
        {},
    ],
)
def test_saelens_both_ways(options, tmp_path):
    lens = peer("sae_lens")
    kind, config = (lens.TopKSAE, lens.TopKSAEConfig) if "k" in options else (lens.StandardSAE, lens.StandardSAEConfig)
    theirs = kind(config(d_in=32, d_sae=40, **options))
    theirs.load_state_dict(weights())
    theirs.save_model(tmp_path / "theirs")
    ours = read_foreign(tmp_path / "theirs/sae_weights.safetensors").coder
    write_saelens(ours, tmp_path / "ours", 1, "tiny")
    for other in (theirs, lens.SAE.load_from_disk(tmp_path / "ours")):
        assert_same(ours.encode(X), other.encode(X), 1e-5)
        assert_same(ours.reconstruct(X), other(X), 1e-5)


@pytest.mark.parametrize("kind", ["JumpReLUTrainingSAE", "BatchTopKTrainingSAE"])
def test_saelens_with_thresholds_both_ways(kind, tmp_path):
    lens = peer("sae_lens")
    training = getattr(lens, kind)(getattr(lens, f"{kind}Config")(d_in=32, d_sae=40))
    threshold = {name: 3 + value for name, value in training.state_dict().items() if "threshold" in name}
    training.load_state_dict(weights() | threshold)
    training.save_model(tmp_path / "training")
    training.save_inference_model(tmp_path / "inference")
    for stage in ("training", "inference"):
        ours = read_foreign(tmp_path / stage / "sae_weights.safetensors").coder
        write_saelens(ours, tmp_path / "ours", 1, "tiny")
        for other in (lens.SAE.load_from_disk(tmp_path / name) for name in ("inference", "ours")):
            assert_same(ours.encode(X), other.encode(X), 1e-5)
            assert_same(ours.reconstruct(X), other(X), 1e-5)


def test_sparsify(tmp_path):
    library = peer("sparsify")
    theirs = zoo.shaken(library.SparseCoder(32, library.SparseCoderConfig(num_latents=40, k=4)))
    theirs.save_to_disk(tmp_path / "encoder.layer.2")
    ours, layer, _ = read_foreign(tmp_path / "encoder.layer.2/sae.safetensors")
    assert layer == 2 and isinstance(ours, Autoencoder)
    result = theirs(X[0])
    assert_same(ours.reconstruct(X[0]), result.sae_out, 1e-5)
    assert_same(ours.encode(X[0]).gather(1, result.latent_indices), result.latent_acts, 1e-5)


def test_kim_et_al(tmp_path):
    model = vitscope.load(zoo.shaken(zoo.timm_vit(img_size=224, patch_size=56)))
    (folder := tmp_path / "K4_R1.25/L1").mkdir(parents=True)
    torch.save({"model_state_dict": {name: 0 * tensor for name, tensor in weights().items()}}, folder / "epoch9.pth")
    torch.save({"model_state_dict": weights()}, folder / "epoch50.pth")
    features = import_features(tmp_path, model)
    assert_same(features[1].encode(X), by_hand(weights(), 4, bias=False), 1e-5)
    assert (features.owner.preprocess.fit, features.owner.preprocess.std) == ("squash", (0.5,) * 3)


def test_prisma_and_what_is_refused(tiny, tmp_path):
    config = {"hook_point_layer": 2, "layer_subtype": "hook_resid_pre", "activation_fn_str": "topk"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"activation_fn_kwargs": {"k": 3}}))
    torch.save(weights(), tmp_path / "weights.pt")
    features = import_features(tmp_path, tiny)
    assert_same(features[1].encode(X), by_hand(weights(), 3), 1e-5)
    assert [folder.name for folder in export_features(features, tmp_path / "out")] == ["blocks.1.hook_resid_post"]

    for change, message in (
        ({"layer_subtype": "hook_mlp_out"}, "not a block's output"),
        ({"architecture": "gated"}, "TopK or a ReLU"),
        ({"cls_token_only": True}, "class token alone"),
        ({"use_patches_only": True}, "without the class token"),
        ({"is_transcoder": True}, "is a transcoder"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | {"activation_fn_str": "relu"} | change))
        with pytest.raises(vitscope.InputError, match=message):
            import_features(tmp_path / "weights.pt", tiny)
    torch.save({"cfg": argparse.Namespace(), "state_dict": weights()}, tmp_path / "weights.pt")
    with pytest.raises(vitscope.InputError, match="pickled"):
        import_features(tmp_path / "weights.pt", tiny)


THRESHOLD = torch.linspace(1, 9, 40)


def save_saelens(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file(weights() | tensors, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(config))
    return folder


def jump_relu(x, threshold, centres=True):
    w = weights()
    scores = (x - centres * w["b_dec"]) @ w["W_enc"] + w["b_enc"]
    return scores * (scores > threshold)


@pytest.mark.parametrize(
    ("architecture", "stored", "threshold"),
    [
        ("jumprelu", {"threshold": THRESHOLD}, THRESHOLD),
        ("jumprelu", {"log_threshold": THRESHOLD.log()}, THRESHOLD),
        ("batchtopk", {"topk_threshold": torch.tensor(5.0)}, 5.0),
    ],
)
def test_a_threshold_is_imported_stored_and_exported(tiny, tmp_path, architecture, stored, threshold):
    theirs = save_saelens(tmp_path / "theirs", stored, architecture=architecture, hook_point="blocks.1.hook_resid_post")
    import_features(theirs, tiny, progress=False).save(tmp_path / "ours")
    features, expected = vitscope.load_features(tmp_path / "ours"), jump_relu(X, threshold)
    (exported,) = export_features(features, tmp_path / "exported")
    for coder in (features[1], read_foreign(exported / "sae_weights.safetensors").coder):
        assert_same(coder.encode(X), expected, 1e-5)
        assert_same(coder.reconstruct(X), expected @ weights()["W_dec"] + weights()["b_dec"], 1e-5)


def test_a_score_that_equals_its_threshold_does_not_fire(tmp_path):
    w = weights()
    save_saelens(tmp_path, {"threshold": w["b_enc"].abs()}, architecture="jumprelu")
    assert not read_foreign(tmp_path / "sae_weights.safetensors").coder.encode(w["b_dec"][None]).any()


def test_an_older_hook_is_read_and_a_missing_threshold_is_refused(tiny, tmp_path):
    with pytest.raises(vitscope.InputError, match="not a block's output"):
        import_features(save_saelens(tmp_path, {}, hook_point="blocks.1.hook_mlp_out"), tiny, layer=1)
    with pytest.raises(vitscope.InputError, match="depend on the batch"):
        import_features(save_saelens(tmp_path, {}, architecture="batchtopk", k=4), tiny, layer=1)


def test_an_edit_keeps_the_threshold(tiny, photos, tmp_path):
    theirs = save_saelens(tmp_path / "theirs", {"threshold": THRESHOLD}, architecture="jumprelu")
    features = import_features(theirs, tiny, layer=1, data=photos, progress=False)
    pixels = zoo.pixels()
    x = tiny.hidden_states(pixels, [1])[1]
    codes = jump_relu(x, THRESHOLD)
    number = int((jump_relu(x, 0) - codes).sum((0, 1)).mul(codes.any(1)[0]).argmax())  # its threshold matters most
    vitscope.edit(features, [f"L1#{number}"], out=tmp_path / "edit", model=tiny)
    change = (features[1].baseline.codes[:, number] - codes[..., number])[..., None] * weights()["W_dec"][number]
    assert_same(vitscope.load(tmp_path / "edit", device="cpu").hidden_states(pixels, [1])[1] - x, change)


@pytest.mark.parametrize("kind", ["BatchTopKSAE", "JumpReluAutoEncoder"])
def test_dictionary_learning(tiny, tmp_path, kind):
    w, batch = weights(), kind == "BatchTopKSAE"
    layers = {"encoder.weight": w["W_enc"].T, "encoder.bias": w["b_enc"], "decoder.weight": w["W_dec"].T}
    threshold = torch.tensor(5.0) if batch else THRESHOLD
    torch.save((layers | {"b_dec": w["b_dec"]} if batch else w) | {"threshold": threshold}, tmp_path / "ae.pt")
    (tmp_path / "config.json").write_text(json.dumps({"trainer": {"dict_class": kind, "layer": 2, "k": 4}}))
    assert_same(import_features(tmp_path, tiny, progress=False)[2].encode(X), jump_relu(X, threshold, batch), 1e-5)
