"""What a user's own module does to its input, to its statistics and to its layers, around `load`."""

import copy

import pytest
import torch
import zoo
from torch import nn
from zoo import assert_same

import vitscope
from vitscope import InputError

AS_GIVEN = {"image_size": 32, "mean": 0.5, "std": 0.5}


class Normalising(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.vit, self.in_place = zoo.shaken(zoo.timm_vit()), in_place

    def forward(self, pixels):
        return self.vit(pixels.sub_(0.3).div_(0.7) if self.in_place else (pixels - 0.3) / 0.7)


def test_a_forward_may_normalise_its_input_in_place():
    in_place, plain = Normalising(True), Normalising(False)
    in_place.load_state_dict(plain.state_dict())
    pixels = zoo.pixels(2)
    first, second = (vitscope.load(module, **AS_GIVEN) for module in (in_place, plain))
    assert_same(first.predict(pixels), second.predict(pixels))
    assert torch.equal(pixels, zoo.pixels(2))
    assert_same(*(vitscope.explain(model, pixels[0], 1).relevance for model in (first, second)))


class TokenNorm(nn.BatchNorm1d):
    def forward(self, tokens):
        return super().forward(tokens.mT).mT


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.post = nn.Linear(32, 96), nn.Linear(32, 32), TokenNorm(32)

    def forward(self, tokens):
        heads = self.qkv(tokens).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return self.post(self.out(mixed.transpose(1, 2).flatten(2)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))

    def forward(self, tokens):
        tokens = tokens + self.attention(tokens)
        return tokens + self.mlp(tokens)


class WithBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks, self.head = nn.Conv2d(3, 32, 8, 8), nn.Sequential(Block(), Block()), nn.Linear(32, 5)

    def forward(self, pixels):
        return self.head(self.blocks(self.embed(pixels).flatten(2).mT).mean(1))


def test_a_module_in_training_keeps_its_statistics_and_gets_no_false_limit():
    module = WithBatchNorm().train()
    before = copy.deepcopy(module.state_dict())
    model = vitscope.load(module, **AS_GIVEN)
    for method in "measured-reslrp", "legrad", "libra-fullgrad+":
        vitscope.explain(model, zoo.pixels()[0], 1, method)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and model.limits == vitscope.load(copy.deepcopy(module).eval(), **AS_GIVEN).limits


def test_a_block_that_is_replaced_after_loading_is_explained():
    module, image = zoo.shaken(zoo.timm_vit()), zoo.pixels()[0]
    model = vitscope.load(module, **AS_GIVEN)
    vitscope.explain(model, image, 1)
    module.blocks[1] = zoo.shaken(zoo.timm_vit(), seed=1).blocks[1]
    assert_same(*(vitscope.explain(each, image, 1).relevance for each in (model, vitscope.load(module, **AS_GIVEN))))
    module.blocks[1] = nn.Identity()
    with pytest.raises(InputError, match=r"has lost its layer blocks\.1\.attn since it was loaded\. Load it again"):
        vitscope.explain(model, image, 1)
