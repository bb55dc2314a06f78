"""Methods against peers, and against their definitions written out with whole attention matrices."""

from functools import reduce

import pytest
import torch
import zoo
from captum.attr import InputXGradient, IntegratedGradients, LayerGradCam, Saliency
from zoo import assert_same

import vitscope
from vitscope.attribution.base import min_max
from vitscope.attribution.gate import class_gate
from vitscope.metrics.robustness import cosine
from vitscope.tracing.hooks import Hooks

TARGET = 2
PIXELS = zoo.pixels()


def patches(model, method, target=TARGET):
    return vitscope.explain(model, PIXELS[0], target, method).patches.flatten()


@pytest.mark.parametrize(
    ("method", "peer"),
    [
        ("input-x-grad", lambda module, x: InputXGradient(module).attribute(x, TARGET).sum(1)),
        (
            "integrated-gradients",
            lambda module, x: IntegratedGradients(module).attribute(x, target=TARGET, n_steps=32).sum(1),
        ),
        ("saliency", lambda module, x: Saliency(module).attribute(x, TARGET).amax(1)),
    ],
)
def test_against_captum(method, peer):
    module = zoo.module("timm-vit")
    expected = peer(module, PIXELS.clone().requires_grad_())[0].float()
    assert_same(vitscope.explain(module, PIXELS[0], TARGET, method).relevance, expected)


def test_grad_cam_against_captum():
    module = zoo.module("timm-swin")
    model = vitscope.load(module)
    channels_first = torch.nn.Identity()
    module.layers[-1].register_forward_hook(lambda _, __, x: channels_first(x.movedim(-1, 1)).movedim(1, -1))
    expected = LayerGradCam(module, channels_first).attribute(PIXELS, TARGET, relu_attributions=True)[0, 0]
    found = vitscope.explain(model, PIXELS[0], TARGET, "grad-cam").patches
    assert_same(found.view(4, 2, 4, 2).sum((1, 3)), expected)


@pytest.fixture(scope="module")
def written_out():
    """A model with registers; each block's attention matrix and output; and its head."""
    module = zoo.module("timm-registers")
    model = vitscope.load(module)
    zoo.set_fused(module, False)
    weights, outputs = [], []
    with Hooks() as hooks:
        for block in module.blocks:
            hooks.after(block.attn.attn_drop, weights.append)
            hooks.after(block, outputs.append)
        logit = module(PIXELS)[0, TARGET]
    zoo.set_fused(module, True)
    gradients = torch.autograd.grad(logit, weights, retain_graph=True)
    return model, weights, gradients, outputs, lambda token: module.head(module.norm(token))[0, TARGET]


def roll(maps, normalise):
    steps = [m + torch.eye(len(m)) for m in maps]
    return reduce(lambda joint, step: step @ joint, [s / s.sum(1, keepdim=True) if normalise else s for s in steps])[
        0, 5:
    ]


def test_the_rollouts(written_out):
    model, weights, gradients, *_ = written_out
    products = [(a * g)[0] for a, g in zip(weights, gradients, strict=True)]
    assert_same(patches(model, "rollout"), roll([a[0].mean(0) for a in weights], True))
    assert_same(patches(model, "chefer-rollout"), roll([p.relu().mean(0) for p in products], False))
    means = [p.mean(0).relu() for p in products]
    kept = [m * (m > m.flatten().sort().values[int(0.9 * m.numel()) - 1]) for m in means]
    assert_same(patches(model, "grad-rollout"), roll(kept, True))


def test_legrad_and_the_class_gate(written_out):
    model, weights, _, outputs, head = written_out

    def positive_gradients(pool):
        pairs = zip(outputs, weights, strict=True)
        return sum(torch.autograd.grad(head(pool(x)), a, retain_graph=True)[0][0].relu().mean(0) for x, a in pairs)

    assert_same(patches(model, "legrad"), min_max(positive_gradients(lambda x: x.mean(1)).mean(0)[None, 5:])[0])
    gate = class_gate(zoo.request(model, PIXELS, TARGET)).flatten()
    assert_same(gate, min_max(positive_gradients(lambda x: x[:, 0])[None, 0, 5:])[0])


def test_the_gate_of_attention_pooling():
    module = zoo.module("timm-map")
    pool, total = module.attn_pool, 0
    for x in module.forward_intermediates(PIXELS, norm=True, output_fmt="NLC", intermediates_only=True):
        key, value = pool.kv(x).view(1, 16, 2, 4, 8).permute(2, 0, 3, 1, 4)
        weights = (pool.q(pool.latent).view(1, 4, 1, 8) @ key.mT * pool.scale).softmax(-1)
        pooled = pool.proj((weights @ value).flatten(1))
        logit = module.head(pooled + pool.mlp(pool.norm(pooled)))[0, TARGET]
        total = total + torch.autograd.grad(logit, weights, retain_graph=True)[0].relu().mean(1)[:, 0]
    assert_same(class_gate(zoo.request(vitscope.load(module), PIXELS, TARGET)).flatten(), min_max(total)[0])


def test_the_gate_of_mean_pooling_is_each_tokens_share_of_the_logit():
    module = zoo.module("timm-swin")
    model, outputs = vitscope.load(module), []
    with Hooks() as hooks:
        for block in module.layers[-1].blocks:
            hooks.after(block, outputs.append)
        module(PIXELS)
    shares = sum(((module.norm(x) - module.norm.bias) @ module.head.fc.weight[TARGET]).relu() for x in outputs)
    assert_same(class_gate(zoo.request(model, PIXELS, TARGET)), min_max(shares))


def test_chefer_lrp_on_one_block_by_hand():
    module = zoo.shaken(zoo.timm_vit(depth=1))
    block, seen = module.blocks[0], {}
    zoo.set_fused(module, False)
    for name, layer in {"head": module.head, "mlp": block.mlp, **dict(block.named_modules())}.items():
        layer.register_forward_hook(lambda _, args, output, name=name: seen.update({name: (args[0], output)}))
    logits = module(PIXELS)
    weights = seen["attn.attn_drop"][1]
    (gradient,) = torch.autograd.grad(logits[0, TARGET], weights)

    def linear(name, layer, relevance):
        positive = (seen[name][0][..., None, :] * layer.weight).relu()
        return (positive / positive.sum(-1, keepdim=True) * relevance[..., None]).sum(-2)

    def residual(a, b, relevance):
        parts = [relevance * term / (a + b) for term in (a, b)]
        scale = relevance.sum() / sum(part.sum().abs() for part in parts)
        return [part * part.sum().sign() * scale for part in parts]

    relevance = torch.zeros_like(seen[""][1])
    relevance[:, 0] = linear("head", module.head, torch.eye(5)[[TARGET]])
    stream, branch = residual(seen["norm2"][0], seen["mlp"][1], relevance)
    branch = linear("mlp.fc1", block.mlp.fc1, linear("mlp.fc2", block.mlp.fc2, branch))
    mixed = linear("attn.proj", block.attn.proj, residual(seen[""][0], seen["attn"][1], stream + branch)[1])
    values = seen["attn.qkv"][1].view(1, 17, 3, 4, 8)[:, :, 2].transpose(1, 2)
    of_weights = weights * ((mixed / seen["attn.proj"][0]).view(1, 17, 4, 8).transpose(1, 2) @ values.mT) / 2
    assert_same(patches(vitscope.load(module), "chefer-lrp"), (gradient * of_weights).relu().mean(1)[0, 0, 1:])


def test_reslrp_plus_shifts_its_maps_back():
    pixels = torch.zeros(3, 32, 32)
    pixels[:, 10:14, 20:23] = 1
    relevance = vitscope.explain(zoo.model("vit"), pixels, 0, "reslrp+").relevance
    assert torch.equal(relevance != 0, pixels[0] != 0)


def test_layer_gives_each_tokens_relevance():
    module = zoo.module("timm-registers")
    kept = []
    with Hooks() as hooks:
        hooks.after(module.blocks[1], kept.append)
        (gradient,) = torch.autograd.grad(module(PIXELS)[0, TARGET], kept)
    e = vitscope.explain(module, PIXELS[0], TARGET, "input-x-grad", layer=-2)
    assert e.layer == 1
    assert_same(e.tokens, (kept[0] * gradient).sum(-1)[0])
    assert_same(e.patches.flatten(), e.tokens[5:])


def test_the_last_block_of_a_class_token_model_has_an_empty_map():
    with pytest.warns(UserWarning, match="earlier layer"):
        e = vitscope.explain(zoo.model("vit"), PIXELS[0], layer=-1)
    assert e.tokens[0] != 0 and not e.relevance.any()


@pytest.mark.parametrize("name", ["beit", "swin", "timm-swinv2", "siglip"])
def test_the_default_has_relevance_at_every_block(name):
    model = zoo.model(name)
    for layer in range(len(model.blocks)):
        e = vitscope.explain(model, PIXELS[0], 0, layer=layer)
        assert e.tokens.any() and e.relevance.shape == (32, 32)


def test_random_is_repeatable_but_differs_by_seed_and_target():
    model = zoo.model("vit")
    first = patches(model, "random")
    assert torch.equal(first, patches(model, "random"))
    assert cosine(first, patches(model, "random", target=0)) < 0.95
    assert not torch.equal(first, vitscope.explain(model, PIXELS[0], TARGET, "random", seed=1).patches.flatten())


@pytest.mark.parametrize("name", ["vit", "clip"])
def test_chefer_lrp_under_autocast(name):
    model, image = zoo.model(name), zoo.pixels()[0]
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = vitscope.explain(model, image, 1, "chefer-lrp").relevance
    zoo.assert_same(under_autocast, vitscope.explain(model, image, 1, "chefer-lrp").relevance, 0.03)
