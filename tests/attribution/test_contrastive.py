"""`contrastive-reslrp` against its definition, written out with other tools."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import zoo
from scipy.ndimage import gaussian_filter
from torch import nn
from zoo import assert_same

import vitscope
from vitscope.attribution.contrastive import RECIPE, ContrastiveResLRP
from vitscope.attribution.registry import Method
from vitscope.data.images import SAMPLE, read_image
from vitscope.models.headless import without_head
from vitscope.models.heads import with_head

PIXELS, TARGET = zoo.pixels()[0], 2
RULES = vitscope.LRP(
    attention="cp", residual_gamma=0.75, mlp_gamma=0.05, attention_gamma=0.05, patch_gamma=0, head_gamma=0
)
METHOD = "contrastive-reslrp"
CONTRAST, BLUR, KNEE = 0.7, 0.15, 2


def variant(**settings):
    return Method("variant", ContrastiveResLRP(**settings))


def contrasted(weight):
    """w·f / ‖f‖^α, scaled back to the size of w·f."""

    def target(features):
        length = (features * features.detach()).sum() / features.detach().square().sum()  # ‖f‖, linearised, over itself
        return features @ weight - CONTRAST * (features.detach() @ weight) * length

    return target


@pytest.fixture(scope="module")
def written_out():
    """A model with a sink at patch (1, 2), and the map that the docs describe."""
    module = zoo.shaken(zoo.timm_vit(depth=8))
    with torch.no_grad():
        module.pos_embed[0, 1 + 6] += 100 * torch.linspace(-1, 1, 32)
    model = vitscope.load(module)
    target = contrasted(module.head.weight[TARGET].detach())
    relevance = vitscope.explain(without_head(model), PIXELS, target, RULES).relevance.numpy()
    means, known = relevance.reshape(4, 8, 4, 8).mean((1, 3)), np.ones((4, 4))
    known[1, 2] = 0
    around, weights = (gaussian_filter(cells, 1, mode="nearest") for cells in (means * known, known))
    relevance[8:16, 16:24] = around[1, 2] / weights[1, 2]
    smooth = gaussian_filter(relevance, BLUR * 8, mode="nearest")
    return model, torch.from_numpy(smooth * abs(smooth) / (abs(smooth) + KNEE * abs(smooth).mean()))


def test_the_heatmap_is_its_definition(written_out):
    model, expected = written_out
    e = vitscope.explain(model, PIXELS, TARGET, METHOD)
    assert e.candidate is None and expected.min() < 0 < expected.max()
    assert_same(e.relevance, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"contrast": 0},
        {"contrast": -CONTRAST},
        {"sink_norm": float("inf")},
        {"blur": 0},
        {"knee": 0},
        {"recipe": replace(RECIPE, attention="attnlrp")},
        {"recipe": replace(RECIPE, residual_gamma=0)},
        {"recipe": replace(RECIPE, mlp_gamma=0)},
        {"recipe": replace(RECIPE, attention_gamma=0)},
    ],
)
def test_that_definition_notices_each_part(written_out, change):
    model, expected = written_out
    changed = vitscope.explain(model, PIXELS, TARGET, variant(**change)).relevance
    assert (changed - expected).abs().max() > 0.01 * expected.abs().max()


@pytest.mark.parametrize("name", [name for name, entry in zoo.ZOO.items() if entry.pooling != "attention"])
def test_the_contrast_takes_its_share_from_every_familys_head(name):
    """LRP is linear in the target, and the last block's tokens hold all relevance but the biases'."""
    module = zoo.module(name)
    for path, parameter in module.named_parameters():
        if path.endswith("bias"):
            parameter.detach().zero_()
    model = vitscope.load(module)
    if model.labels is None:
        model = with_head(model, zoo.shaken(nn.Linear(model.num_outputs, 3, bias=False)), "abc")
    with pytest.warns() if model.pooling == "class" else np.errstate():
        e = vitscope.explain(model, PIXELS, TARGET, layer=-1)
    assert e.tokens.sum().item() == pytest.approx((1 - CONTRAST) * e.score, rel=1e-3)


class MeanHead(nn.Module):
    def __init__(self, mean_first):
        super().__init__()
        self.mean_first, self.vit, self.head = mean_first, zoo.timm_vit(num_classes=0), nn.Linear(32, 3)

    def forward(self, x):
        tokens = self.vit.forward_features(x)
        return self.head(tokens.mean(1)) if self.mean_first else self.head(tokens).mean(1)


def test_a_head_gets_the_same_contrast_before_the_mean_as_after_it():
    models = (zoo.shaken(MeanHead(first)) for first in (True, False))
    assert_same(*(vitscope.explain(model, PIXELS, TARGET, METHOD).relevance for model in models))


def test_an_image_gets_the_same_map_in_any_batch(written_out):
    model, expected = written_out
    batch = torch.stack([10 * zoo.pixels(seed=2)[0], PIXELS])
    assert_same(vitscope.explain(model, batch, [0, TARGET], METHOD)[1].relevance, expected)


def test_a_feature_has_no_pooled_vector_and_no_contrast(tiny, tiny_features):
    number = int(tiny_features[1].encode(tiny.hidden_states(PIXELS[None], [1])[1][0]).sum(0).argmax())
    maps = (
        vitscope.explain(tiny, PIXELS, f"L1#{number}", method, features=tiny_features).relevance
        for method in (METHOD, variant(contrast=0))
    )
    assert_same(*maps)


@pytest.mark.real_weights
def test_on_a_real_model_the_contrast_moves_the_map_to_the_target(vit_base):
    cat, cup = (read_image(SAMPLE.with_name(name)).resize((336, 224)) for name in ("chelsea.png", "coffee.png"))
    both = np.concatenate([np.asarray(photo)[:, 56:280] for photo in (cat, cup)], axis=1)

    def shares_on_the_cat(method):
        found = vitscope.explain(vit_base, both, ["Egyptian cat", "espresso"], method)
        return [e.patches[:, :7].relu().sum() / e.patches.relu().sum() for e in found]

    (for_cat, for_cup), (plain_cat, plain_cup) = map(shares_on_the_cat, (METHOD, variant(contrast=0)))
    assert for_cat > 0.8 and for_cup < 0.2 and for_cat - for_cup > plain_cat - plain_cup + 0.1
