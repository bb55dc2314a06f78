"""What must hold for every family."""

import re
from functools import cache, partial

import pytest
import torch
import zoo
from torch.overrides import _get_current_function_mode_stack
from zoo import ZOO, assert_same

import vitscope
from vitscope.attribution.lrp import libra_terms
from vitscope.attribution.registry import METHODS
from vitscope.rules.audit import operations_without_rule
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import ATTNLRP, RESLRP, RESLRP_GAMMA
from vitscope.tracing.calling import call_module
from vitscope.tracing.families import families
from vitscope.tracing.trace import Trace

every_family = pytest.mark.parametrize("name", ZOO)
SLOW = ("rise", "integrated-gradients", "reslrp+")  # they only repeat passes that other methods make


explain = partial(vitscope.explain, check=False, progress=False)
shared_model = cache(zoo.model)  # for the tests that leave the module as it is


def applicable(model):
    return [info.name for info in vitscope.methods(model) if not info.why_not and info.name not in SLOW]


def test_the_zoo_has_every_family():
    compact = {"zach-vit"}  # its head reads two blocks, so it has the tests of `vitscope compact`
    assert {entry.family for entry in ZOO.values()} | compact == {family.name for family in families()}


@every_family
def test_the_parts_are_found(name):
    structure, entry = shared_model(name).structure, ZOO[name]
    found = structure.family.name, structure.pooling, structure.num_prefix_tokens
    assert found == (entry.family, entry.pooling, entry.prefix)


@every_family
def test_the_output_is_unchanged_and_every_residual_is_seen(name):
    model, pixels = shared_model(name), zoo.pixels(2).requires_grad_()
    plain = call_module(model.module, pixels).values
    for recipe in (RESLRP, RESLRP_GAMMA):
        rules = Rules(model, recipe)
        ruled = model(pixels, rules, all_tokens=True)
        assert_same(ruled, plain, 2e-6)  # bit for bit, but for kernels that torch picks by requires_grad
        assert rules.residual_count == ZOO[name].residuals
        assert operations_without_rule(ruled) == []
    assert_same(model.predict(pixels), plain, 1e-5)


@every_family
def test_the_read_out_is_the_models_own_head(name):
    model, pixels = shared_model(name), zoo.pixels(2)
    trace = Trace(model.network)
    outputs = model(pixels, trace, all_tokens=True)
    assert_same(model.read_out(trace.outputs[-1], pixels.shape), outputs, 1e-5)


def heatmaps(model, method, images):
    """Grad-CAM keeps only positive evidence, and may find none. So its map for the negated score is subtracted."""

    def for_targets(targets):
        found = explain(model, zoo.pixels(2)[images], targets[images], method)
        return torch.stack([e.relevance for e in found])

    negated = [lambda y: -y[:, 3], lambda y: -y[:, 0]]
    return for_targets([3, 0]) - (for_targets(negated) if method == "grad-cam" else 0)


@every_family
def test_every_method_gives_the_same_map_in_a_batch_alone_and_without_fused_attention(name):
    """A batch of two is compared with its first image alone, and with its second alone under written-out attention."""
    model = zoo.model(name)
    assert zoo.set_fused(model.module, True) or "swinv2" in name  # which has no fused form
    batches = {method: heatmaps(model, method, slice(2)) for method in applicable(model)}
    for image, fused in enumerate((True, False)):
        zoo.set_fused(model.module, fused)
        for method, batch in batches.items():
            (alone,) = heatmaps(model, method, slice(image, image + 1))
            assert alone.shape == (32, 32) and alone.any(), method
            assert torch.allclose(batch[image], alone, atol=2e-3 * alone.abs().max()), (method, fused)


@every_family
def test_nothing_is_left_on_the_model(name):
    module = zoo.module(name)
    call_module(module, zoo.pixels())  # libraries cache things on their first pass
    module.train()
    next(module.parameters()).requires_grad_(False)
    before = zoo.state(module)
    model = vitscope.load(module)
    checked, again = vitscope.explain(model, zoo.pixels()[0], 0), explain(model, zoo.pixels()[0], 0)
    assert checked.check is not None and torch.equal(checked.relevance, again.relevance)  # dropout was off

    def fail(*_):
        raise KeyboardInterrupt

    with model.blocks[1].register_forward_pre_hook(fail), pytest.raises(KeyboardInterrupt):
        vitscope.explain(model, zoo.pixels()[0], 0)
    assert zoo.state(module) == before
    assert not _get_current_function_mode_stack()


@pytest.mark.parametrize("name", [name for name in ZOO if "swin" not in name])
def test_libra_relevance_adds_up_to_the_logit(name):
    model = shared_model(name)
    request = zoo.request(model, zoo.pixels(2), 1, 4)
    with torch.enable_grad():
        blocks, on_tokens, pooled, outputs = libra_terms(request)
    total = blocks[0].sum(1) + on_tokens.sum(1) + pooled
    assert torch.allclose(total, request.targets(outputs), atol=1e-4)


@every_family
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_gives_no_nan(name, dtype):
    model = zoo.model(name, dtype=dtype)
    pixels = zoo.pixels()[0]
    pixels[:, :8] = 0
    for method in (None, "reslrp"):
        relevance = explain(model, pixels, 0, method, check=name == "vit").relevance
        assert relevance.dtype == torch.float32 and relevance.isfinite().all() and relevance.any()


@every_family
def test_a_signal_comes_back_where_it_was_planted(name):
    """The model sees one square of a noisy image and adds no constants, so its whole output comes from there."""
    module, pixels, square = zoo.module(name), zoo.pixels()[0], torch.zeros(32, 32)
    square[8:16, 24:32] = 1
    for path, parameter in module.named_parameters():
        if re.search(r"(bias|tokens?|class_embedding)$|pos(ition|itional)?_embed", path):
            parameter.detach().zero_()
    model = vitscope.load(module)
    cells = square[:: model.structure.patch[0], :: model.structure.patch[1]]
    output = call_module(module, (pixels * square)[None]).values[0, 0].item()
    conserving = vitscope.LRP(residual_gamma=0, patch_gamma=0, mlp_gamma=0, attention_gamma=0, head_gamma=0)
    with model.network.embedding.register_forward_hook(
        lambda _, __, y: y * (cells if y.ndim == 4 else cells.reshape(-1, 1))
    ):
        found = [explain(model, pixels, 0, recipe) for recipe in (conserving, ATTNLRP)]
    for e in found:
        assert torch.equal(e.relevance != 0, square.bool()) and torch.equal(e.patches != 0, cells.bool())
        assert e.patches.sum() == pytest.approx(e.relevance.sum().item(), abs=1e-4)
    assert abs(output) > 1e-3 and found[0].relevance.sum() == pytest.approx(output, abs=1e-4)


@pytest.mark.parametrize("name", ["vit", "deit", "beit", "dinov2", "dinov3", "clip", "siglip", "siglip2", "swin"])
def test_non_square_input(name):
    model = shared_model(name)
    for method in (None, "attnlrp", "grad-cam"):
        e = explain(model, zoo.pixels(size=(32, 64))[0], 0, method, check=method is None)
        assert e.relevance.shape == (32, 64) and e.patches.shape == model.grid((32, 64))


@pytest.mark.parametrize("name", ["timm-vit", "torchvision"])
def test_a_size_the_model_refuses(name):
    with pytest.raises(vitscope.InputError, match="does not run on a 32×64 input"):
        vitscope.explain(shared_model(name), zoo.pixels(size=(32, 64))[0])


def test_swin_says_why_a_method_is_undefined():
    model = shared_model("swin")
    assert METHODS["gated-reslrp"].why_not(model) is None
    with pytest.raises(vitscope.InputError, match=r"rollout is undefined .* Swin windows"):
        vitscope.explain(model, zoo.pixels()[0], method="rollout")


@pytest.mark.parametrize("device", ["cuda", "mps"])
@pytest.mark.parametrize("name", ["vit", "siglip", "torchvision", "swin"])
def test_accelerators_agree_with_the_cpu(name, device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"no {device}")
    here, there = zoo.model(name), zoo.model(name, device=device)
    for method in applicable(here):
        maps = (vitscope.explain(model, zoo.pixels()[0], 0, method).relevance for model in (here, there))
        assert torch.allclose(expected := next(maps), next(maps), atol=0.05 * expected.abs().max()), method
