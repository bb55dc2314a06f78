"""The ways to a quicker heatmap, each against the plain one."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import zoo
from zoo import assert_same

import vitscope
from vitscope.attribution.registry import METHODS
from vitscope.models import precision
from vitscope.rules.linear import GammaRule, LinearGamma, Matrices
from vitscope.rules.magnitudes import RankOne


@pytest.fixture(scope="module")
def wide():
    """Wide enough for its products to be lowered."""
    return zoo.shaken(zoo.timm_vit(embed_dim=precision.LEAST_SIDE, depth=2))


@pytest.fixture(params=[False, True], ids=["without bfloat16", "with bfloat16"])
def native(request, monkeypatch):
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: request.param)
    return request.param


def cosine(first, second):
    return torch.cosine_similarity(first.flatten(), second.flatten(), dim=0).item()


@pytest.mark.parametrize("method", [name for name, method in METHODS.items() if method.shares_pass])
@pytest.mark.parametrize("name", ["vit", "swin"])
def test_targets_share_one_forward_pass_and_get_their_own_maps(name, method):
    model, image, targets = zoo.model(name), zoo.pixels()[0], [3, 0, vitscope.Contrast(1, 2)]
    alone = [vitscope.explain(model, image, target, method, check=False) for target in targets]
    batches = []
    model.network.embedding.register_forward_pre_hook(lambda _, args: batches.append(args[0]))
    together = vitscope.explain(model, image, targets, method, check=False, progress=False)
    assert {len(batch) for batch in batches if batch.requires_grad} == {1}
    for shared, single in zip(together, alone, strict=True):
        assert (shared.label, shared.score) == (single.label, single.score)
        assert_same(shared.relevance, single.relevance)


def test_the_default_is_close_to_float32_and_keeps_the_models_own_score(wide, native):
    mixed, exact = (
        vitscope.explain(vitscope.load(wide, dtype=dtype), zoo.pixels()[0], check=False) for dtype in (None, "float32")
    )
    assert (mixed.label, mixed.score, mixed.probability) == (exact.label, exact.score, exact.probability)
    assert not torch.equal(mixed.relevance, exact.relevance)
    assert cosine(mixed.relevance, exact.relevance) > 0.999


def test_float32_is_exact_on_any_processor(wide, native):
    single, double = vitscope.load(wide, dtype="float32"), vitscope.load(copy.deepcopy(wide).double())
    maps = (vitscope.explain(model, zoo.pixels()[0], 1, check=False).relevance for model in (single, double))
    assert_same(*maps, 1e-4)
    assert single.fingerprint() != vitscope.load(wide).fingerprint()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("method", ["reslrp", "libra-fullgrad+"])
def test_onednn_changes_only_the_rounding(wide, method, monkeypatch):
    model, maps, converted, to_mkldnn = vitscope.load(wide), [], [], torch.Tensor.to_mkldnn
    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: False)
    monkeypatch.setattr(torch.Tensor, "to_mkldnn", lambda x: converted.append(len(maps)) or to_mkldnn(x))
    for is_preferred in (False, True):
        monkeypatch.setattr("vitscope.rules.mode.prefers_onednn", lambda device, answer=is_preferred: answer)
        maps.append(vitscope.explain(model, zoo.pixels()[0], 1, method, check=False).relevance)
    assert set(converted) == {1}
    assert_same(*maps, 1e-4)


def test_lowered_passes_are_close_and_hand_back_float32(wide):
    model, pixels = vitscope.load(wide), zoo.pixels(2)
    with precision.lowered(torch.bfloat16):
        low = model.predict(pixels)
    assert low.dtype == torch.float32 and not torch.equal(low, model.predict(pixels))
    assert_same(low, model.predict(pixels), 0.03)


def test_occlusion_scores_bear_the_rounding(wide, native, photos):
    mixed, exact = (
        vitscope.evaluate(vitscope.load(wide, dtype=dtype), photos, "rollout", "srg", target=1, limit=2)
        for dtype in (None, "float32")
    )
    assert (mixed.scores("srg", "rollout") != exact.scores("srg", "rollout")) == native
    assert mixed.scores("srg", "rollout") == pytest.approx(exact.scores("srg", "rollout"), abs=0.02)


def relevance(x, weight, g, rank_one):
    rule = GammaRule(weight, None, 0.05, Matrices(), rank_one=rank_one)
    x = x.clone().requires_grad_()
    z = LinearGamma.apply(x, rule, lambda: F.linear(x, weight))
    return x.detach() * torch.autograd.grad(z, x, g)[0]


def test_an_outer_product_is_exact_where_the_magnitudes_are_one_and_conserves_anywhere():
    generator = torch.Generator().manual_seed(0)
    x, weight, g = (torch.randn(shape, generator=generator).double() for shape in ((4, 30), (20, 30), (4, 20)))
    outer = weight.sign() * torch.outer(weight[:, 0], weight[0])
    assert torch.allclose(relevance(x, outer, g, True), relevance(x, outer, g, False))
    assert not torch.allclose(relevance(x, weight, g, True), relevance(x, weight, g, False))
    assert torch.allclose(relevance(x, weight, g, True).sum(1), (F.linear(x, weight) * g).sum(1))


def test_an_outer_product_is_fitted_once_and_again_after_any_change_of_the_weight(monkeypatch):
    generator, fit = torch.Generator().manual_seed(1), mock.Mock(wraps=RankOne.of)
    x, weight, g = (torch.randn(shape, generator=generator).double() for shape in ((4, 30), (20, 30), (4, 20)))
    monkeypatch.setattr(RankOne, "of", fit)
    assert torch.equal(relevance(x, weight, g, True), relevance(x, weight.clone(), g, True)) and fit.call_count == 1
    weight.data.copy_(weight.sign() * torch.outer(weight[:, 0], weight[0]))
    assert torch.allclose(relevance(x, weight, g, True), relevance(x, weight, g, False))


def test_pruned_and_patterned_weights_get_no_outer_product():
    magnitudes = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).abs()
    assert RankOne.of(magnitudes)
    pruned, blocks = magnitudes * (magnitudes > 1), torch.block_diag(magnitudes, magnitudes)
    assert not any(map(RankOne.of, (pruned, blocks, torch.eye(64), torch.zeros(8, 8))))
