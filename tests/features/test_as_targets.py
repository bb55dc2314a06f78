"""A feature as the target of a heatmap."""

import pytest
import torch
import zoo
from zoo import assert_same

import vitscope

SMALL = {"features": 48, "k": 4, "steps": 2, "progress": False}


@pytest.mark.parametrize("name", ["swin", "timm-swinv2", "siglip2", "dinov2-registers", "torchvision", "open-clip"])
def test_other_families_train_and_their_features_can_be_explained(name):
    model, pixels = zoo.model(name), 0.4 * zoo.pixels(6)
    features = vitscope.train_features(model, list(pixels), **SMALL)
    for layer in (0, len(model.blocks) - 1):
        totals = features[layer].encode(model.hidden_states(pixels[:1], [layer])[layer]).sum(1)[0]
        for method in (None, "reslrp", "activation-map"):
            e = vitscope.explain(
                model, pixels[0], f"L{layer}#{totals.argmax()}", method, features=features, check=False
            )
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


def test_a_change_to_attention_alone_makes_another_model_and_other_preprocessing_is_refused(tiny_folder, tiny_features):
    tuned = vitscope.load(tiny_folder, device="cpu")
    tuned.blocks[1].attention.q_proj.weight.data += 0.01
    with pytest.raises(vitscope.InputError, match="has other weights"):
        tiny_features.on(tuned)
    with pytest.raises(vitscope.InputError, match=r"another normalisation.*--mean=0\.48"):
        tiny_features.on(vitscope.load(tiny_folder, device="cpu", mean=0.1))
