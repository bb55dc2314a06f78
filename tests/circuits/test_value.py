"""A circuit explains a logit, whatever follows it, and subtracts the mean logit only where classes compete."""

import pytest
import torch
import zoo
from torch import nn
from zoo import assert_same

import vitscope
from vitscope.circuits.objective import Objective, class_objective
from vitscope.targets.resolving import Target

PIXELS = zoo.pixels(2)
LABELS = list("abcdefghijklmnop"[: zoo.CLASSES])


def load(last, **options):
    return vitscope.load(nn.Sequential(zoo.module("timm-vit"), last), labels=LABELS, **options)


@pytest.mark.parametrize(
    ("last", "options", "compete"),
    [
        (nn.Identity(), {}, True),
        (nn.Softmax(1), {}, True),
        (nn.LogSoftmax(1), {}, True),
        (nn.Identity(), {"sigmoid": True}, False),
        (nn.Sigmoid(), {}, False),
    ],
)
def test_the_value_of_a_class(last, options, compete):
    model = load(last, **options)
    with torch.no_grad():
        logits = zoo.module("timm-vit")(PIXELS)
    assert_same(class_objective(model, 1)(model.predict(PIXELS)), logits[:, 1] - compete * logits.mean(1))


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.Sigmoid()])
def test_a_contrast_is_a_difference_of_logits(last):
    model, logits = load(last), load(nn.Identity()).predict(PIXELS)
    assert_same(Objective(model, Target(1, against=0), False)(model.predict(PIXELS)), logits[:, 1] - logits[:, 0])


@pytest.mark.parametrize(
    ("last", "dtype", "logit", "is_lost"),
    [
        (nn.Sigmoid(), "float32", 12, False),
        (nn.Sigmoid(), "float32", 20, True),
        (nn.Sigmoid(), "bfloat16", 9, True),
        (nn.Softmax(1), "float32", 40, False),
        (nn.Softmax(1), "float16", 20, True),
    ],
)
def test_a_logit_that_rounding_has_lost_is_refused(last, dtype, logit, is_lost):
    model = vitscope.load(nn.Sequential(zoo.shaken(zoo.timm_vit()), last).to(getattr(torch, dtype)), labels=LABELS)
    logits = logit * torch.eye(zoo.CLASSES)[1:2]
    outputs, objective = last(logits).to(model.dtype).float(), class_objective(model, 1)
    if is_lost:
        with pytest.raises(vitscope.InputError, match="its logit is lost"):
            objective(outputs)
    else:
        assert objective(outputs).item() == pytest.approx(logit - objective.centred * logits.mean().item(), abs=0.03)


@pytest.mark.parametrize(("last", "options"), [(nn.Softmax(1), {}), (nn.Sigmoid(), {"sigmoid": True})])
def test_a_final_activation_does_not_change_a_circuit(photos, last, options):
    found = []
    for model in load(nn.Identity(), **options), load(last):
        features = vitscope.train_features(model, photos, features=32, k=4, steps=10, nested=False, progress=False)
        found.append(vitscope.circuit(features, PIXELS[0], "b", nodes=3, progress=False))
    plain, ended = found
    assert [node.id for node in ended.nodes] == [node.id for node in plain.nodes]
    assert (ended.value, ended.faithfulness) == pytest.approx((plain.value, plain.faithfulness), abs=1e-3)


def test_a_label_that_does_not_depend_on_the_image_has_no_circuit(photos):
    module = zoo.shaken(zoo.timm_vit())
    module.head.weight.data[1], module.head.bias.data[1] = 0, 2
    model = vitscope.load(module, labels=LABELS, sigmoid=True)
    features = vitscope.train_features(model, photos, features=32, k=4, steps=10, nested=False, progress=False)
    with pytest.raises(vitscope.InputError, match="b does not respond"):
        vitscope.circuit(features, PIXELS[0], "b", nodes=3, progress=False)
