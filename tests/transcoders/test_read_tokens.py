"""Shares and rollouts start from the tokens that the head reads, and not from registers that it leaves out."""

import pytest
import torch
import zoo
from zoo import assert_same

import vitscope
from vitscope.models.inner import InnerModel
from vitscope.tracing.hooks import Hooks

PIXELS = zoo.pixels()


@pytest.fixture(scope="module")
def module():
    """Its head reads the mean of the patches, which come after a class token and four large registers."""
    module = zoo.shaken(zoo.timm_vit(reg_tokens=4, global_pool="avg"))
    module.reg_token.data *= 30
    return module


@pytest.mark.parametrize(("name", "expected"), [("vit", [0]), ("deit", [0, 1]), ("timm-registers", [0])])
def test_a_class_token_head_reads_no_registers(name, expected):
    assert zoo.model(name).structure.read_among(21) == expected


def test_a_target_inside_the_model_reads_every_token(module):
    inner = InnerModel.of(vitscope.load(module), 1, lambda tokens: tokens.sum(1), ["a"] * 32, "sum")
    assert inner.structure.read_among(21) == list(range(21))


def test_the_share_of_the_mlps(module, photos):
    model, outputs, streams = vitscope.load(module), [], []
    transcoder = vitscope.train_transcoder(model, photos, features=32, k=4, steps=5, progress=False)
    with Hooks() as hooks, torch.no_grad():
        for block in module.blocks:
            hooks.after(block.mlp, outputs.append)
            hooks.after(block, streams.append)
        module(PIXELS)
    h, mlps = streams[-1][0, 5:].mean(0), sum(outputs)[0, 5:].mean(0)
    rest = vitscope.inspect_transcoder(transcoder, PIXELS[0], progress=False).rest
    assert rest["attention and embedding"] == pytest.approx(1 - (mlps @ h / (h @ h)).item(), abs=1e-4)


def test_the_rollout(module):
    model, weights = vitscope.load(module), []
    zoo.set_fused(module, False)
    with Hooks() as hooks, torch.no_grad():
        for block in module.blocks:
            hooks.after(block.attn.attn_drop, weights.append)
        module(PIXELS)
    zoo.set_fused(module, True)
    joint = torch.eye(21)
    for each in weights:
        joint = (each[0].mean(0) + torch.eye(21)) / 2 @ joint
    assert_same(vitscope.explain(model, PIXELS[0], 1, "rollout", check=False).patches.flatten(), joint[5:, 5:].mean(0))
