"""The steps that `gated-reslrp` adds to LRP."""

import pytest
import torch
import zoo
from scipy.ndimage import gaussian_filter
from zoo import assert_same

import vitscope
from vitscope.attribution.gated import RECIPE, GatedResLRP
from vitscope.attribution.registry import Method
from vitscope.attribution.smoothing import blurred
from vitscope.tracing.hooks import Hooks

PIXELS = zoo.pixels()[0]


def relevance(model, **settings):
    return vitscope.explain(model, PIXELS, 0, Method("variant", GatedResLRP(**settings))).relevance


@pytest.mark.parametrize(("shape", "sigma"), [((14, 20), 1.5), ((2, 3), 1.0)])
def test_the_blur_is_scipys(shape, sigma):
    maps = zoo.pixels(size=shape)[0]
    assert_same(blurred(maps, sigma), torch.from_numpy(gaussian_filter(maps, (0, sigma, sigma), mode="nearest")))


@pytest.mark.parametrize("name", ["vit", "beit", "siglip", "swin"])
def test_the_gate_only_dims_the_recipes_map(name):
    model = zoo.model(name)
    plain = vitscope.explain(model, PIXELS, 0, RECIPE).relevance
    assert_same(relevance(model, gate_power=0, blur=0), plain)
    gate = relevance(model, blur=0) / plain
    assert 0 <= gate.min() < 0.8 < gate.max() <= 1 + 1e-5


def test_the_gate_is_its_definition_on_a_model_whose_last_quarter_has_several_blocks():
    module, weights, outputs = zoo.shaken(zoo.timm_vit(depth=12)), [], []
    model = vitscope.load(module)
    gate = relevance(model, blur=0, sink_norm=float("inf")) / vitscope.explain(model, PIXELS, 0, RECIPE).relevance
    zoo.set_fused(module, False)
    with Hooks() as hooks:
        for block in module.blocks[9:]:
            hooks.after(block.attn.attn_drop, weights.append)
            hooks.after(block, outputs.append)
        module(PIXELS[None])
    votes = 0
    for tokens, attention in zip(outputs, weights, strict=True):
        (gradient,) = torch.autograd.grad(module.head(module.norm(tokens[:, 0]))[0, 0], attention, retain_graph=True)
        by_head = gradient[0, :, 0, 1:]
        votes = votes + by_head.relu().mean(0) + by_head.mean(0).relu()
    smooth = torch.from_numpy(gaussian_filter(votes.view(4, 4), 0.4, mode="nearest", radius=2))
    expected = torch.nn.functional.interpolate((smooth / smooth.max())[None, None] ** 2, (32, 32), mode="bilinear")
    assert_same(gate, expected[0, 0])


def test_a_sink_takes_its_neighbours_relevance():
    model = zoo.model("timm-vit")
    with torch.no_grad():
        model.module.pos_embed[0, 1 + 6] += 100 * torch.linspace(-1, 1, 32)  # patch (1, 2)
    kept, mended = (relevance(model, gate_power=0, blur=0, sink_norm=norm) for norm in (float("inf"), 3))
    sink = torch.zeros(32, 32, dtype=torch.bool)
    sink[8:16, 16:24] = True
    assert torch.equal(kept != mended, sink)
    others = torch.nn.functional.avg_pool2d(kept[None] * ~sink, 8)[0]
    assert mended[sink].unique().numel() == 1 and others.min() < mended[8, 16] < others.max()
