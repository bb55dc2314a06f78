"""The ways in which people really wrap, change and save a ViT."""

import numpy as np
import pytest
import timm
import torch
import transformers as hf
import zoo
from torch import nn
from zoo import assert_same

import vitscope
from vitscope import InputError

PIXELS = zoo.pixels()


class Around(nn.Module):
    def __init__(self, forward, inner=None):
        super().__init__()
        self.top = nn.Linear(32, 5)  # declared before the backbone, which has an unused pooler
        self.inner = inner or hf.ViTModel(hf.ViTConfig(**zoo.HF))
        self.run = forward

    def forward(self, x):
        return self.run(self, x)


def hidden(self, x):
    return self.inner(x, output_hidden_states=True).hidden_states


def class_token(self, x):
    return self.inner(x).last_hidden_state[:, 0]


def inside_the_last_block(self, x):
    kept = []
    with self.inner.layers[-1].mlp.register_forward_hook(lambda _, args, __: kept.append(args[0])):
        return self.top(class_token(self, x) + sum(tokens.mean(1) for tokens in kept))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.top(hidden(self, x)[-1][:, 0]),
        lambda self, x: self.top(sum(tokens[:, 0] for tokens in hidden(self, x)[-2:])),
        lambda self, x: self.top(class_token(self, x) + hidden(self, x)[-1][:, 1:].mean(1)),
        lambda self, x: self.top(class_token(self, x)).squeeze(),
        lambda self, x: {"logits": self.top(class_token(self, x))},
        inside_the_last_block,
    ],
)
def test_a_wrapper_keeps_its_own_logits(forward):
    module = zoo.shaken(Around(forward))
    logits = module(PIXELS)
    expected = (logits["logits"] if isinstance(logits, dict) else logits).flatten()[3]
    e = vitscope.explain(module, PIXELS[0], 3, "reslrp")
    assert e.score == pytest.approx(expected.item(), abs=1e-5) and e.relevance.any()


def test_the_default_reads_through_hidden_states():
    direct, indirect = (
        vitscope.explain(zoo.shaken(Around(forward)), PIXELS[0], 3).relevance
        for forward in (
            lambda self, x: self.top(class_token(self, x)),
            lambda self, x: self.top(self.inner.layernorm(hidden(self, x)[-1])[:, 0]),
        )
    )
    assert_same(indirect, direct)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x: (features := class_token(self, x), self.top(features)), "several tensors"),
        (lambda self, x: self.top(self.inner(x).last_hidden_state), "Give a function"),
        (lambda self, x, age: None, "pixels alone"),
        (lambda self, x: self.top(class_token(self, x).detach()), "No gradient"),
    ],
)
def test_wrappers_that_cannot_be_read(forward, message):
    with pytest.raises(InputError, match=message):
        vitscope.explain(Around(forward), PIXELS[0])


def test_a_final_softmax_is_not_applied_twice():
    module = zoo.shaken(Around(lambda self, x: self.top(class_token(self, x)).softmax(1)))
    e = vitscope.explain(module, PIXELS[0], method="saliency")
    assert e.probability == e.score == pytest.approx(module(PIXELS).max().item())


def test_a_probe_removes_the_layer_that_runs_last(photos):
    module = zoo.shaken(Around(lambda self, x: self.top(class_token(self, x))))
    assert vitscope.fit_probe(module, photos).model.head.in_features == 32


def test_a_swapped_head_counts_and_the_config_does_not():
    added, removed, also_removed = zoo.timm_vit(num_classes=0), zoo.timm_vit(), zoo.module("vit")
    added.head, removed.head, also_removed.classifier = nn.Linear(32, 3), nn.Identity(), nn.Identity()
    assert len(vitscope.load(added).labels) == 3
    assert vitscope.load(removed).labels is vitscope.load(also_removed).labels is None


def test_a_saved_subclass_with_extra_layers_is_refused(tmp_path):
    class MyViTForImageClassification(hf.ViTForImageClassification):
        def __init__(self, config):
            super().__init__(config)
            self.neck = nn.Linear(2, 2)

    MyViTForImageClassification(hf.ViTConfig(**zoo.HF)).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"neck\.bias.*live module"):
        vitscope.load(tmp_path)


def test_timm_inside_transformers(tmp_path):
    config = hf.TimmWrapperConfig(architecture="test_vit", num_labels=3)
    module = zoo.shaken(hf.TimmWrapperForImageClassification(config))
    module.save_pretrained(tmp_path)
    pixels = zoo.pixels(size=(160, 160))
    for model in (module, tmp_path):
        assert vitscope.explain(model, pixels[0], 1).score == pytest.approx(
            module(pixels).logits[0, 1].item(), abs=1e-3
        )


def test_open_clips_preprocessing_beats_its_timm_towers():
    open_clip = pytest.importorskip("open_clip")
    module = zoo.open_clip_model(timm_model_name="test_vit", image_size=160, timm_pool="token")
    config = {"size": 160, "mean": (0.4,) * 3, "std": (0.2,) * 3, "interpolation": "bicubic", "resize_mode": "squash"}
    open_clip.set_model_preprocess_cfg(module, config)
    preprocess = vitscope.load(module).preprocess
    assert (preprocess.fit, preprocess.mean) == ("squash", config["mean"])


def test_a_checkpoint_with_numpy_scores(tmp_path):
    torch.save(
        {"model": timm.create_model("test_vit", num_classes=2).state_dict(), "best": np.mean([1.0])}, tmp_path / "a.pt"
    )
    assert vitscope.load("timm/test_vit", weights=tmp_path / "a.pt").num_outputs == 2


def test_assumed_preprocessing_is_said_once(capsys):
    model = zoo.model("vit")
    vitscope.explain(model, [np.zeros((9, 9, 3), np.uint8)] * 2, batch_size=1)
    assert capsys.readouterr().err.count("assumed") == 1 and "assumed" in repr(model)
