"""`measured-reslrp`, the default, against its definition, written out with hooks and plain gradients."""

import copy
import json

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf
import zoo
from scipy.ndimage import gaussian_filter
from torch import nn
from zoo import assert_same

import vitscope
from vitscope.attribution.base import Request
from vitscope.attribution.choosing import Choice, best_candidates
from vitscope.attribution.contrastive import ContrastiveResLRP
from vitscope.attribution.hider import Hider, mean_colour
from vitscope.attribution.measured import MeasuredResLRP
from vitscope.attribution.registry import Method
from vitscope.data.images import SAMPLE
from vitscope.targets.resolving import Target, Targets

IMAGES = zoo.pixels(6)
CASES = [(image, target) for image in range(6) for target in range(3)]


@pytest.fixture(scope="module")
def model():
    """Its logits are about as large as a trained model's, so that a candidate can win by more than 1."""
    module = zoo.shaken(zoo.timm_vit(depth=4))
    module.head.weight.data *= 8
    return vitscope.load(module)


def candidates(model, pixels, target):
    heatmaps = MeasuredResLRP().candidates(Request(model, pixels[None], Targets([Target(target)]))).heatmaps
    return heatmaps["contrastive"][0], heatmaps["combined"][0]


def is_negative(model, pixels, target):
    return bool(vitscope.explain(model, pixels, target, "contrastive-reslrp", check=False).relevance.sum() < 0)


def block_inputs(model, pixels):
    """The inputs of the blocks, with their gradients kept, and the outputs."""
    inputs = []
    hooks = [block.register_forward_pre_hook(lambda _, args: inputs.append(args[0])) for block in model.blocks]
    outputs = model.module(pixels[None].clone().requires_grad_())
    for hook in hooks:
        hook.remove()
    return inputs, outputs[0]


def lrp_gradients(model, pixels, target, method):
    """The method's heatmap, and the gradient that it sends into each block's input."""
    gradients = {}

    def watch(block, args):
        args[0].register_hook(lambda gradient: gradients.__setitem__(block, gradient))

    hooks = [block.register_forward_pre_hook(watch) for block in model.blocks]
    heatmap = vitscope.explain(model, pixels, target, Method("variant", method), check=False).relevance
    for hook in hooks:
        hook.remove()
    return heatmap, [gradients[block] for block in model.blocks]


def written_out(model, pixels, target, contrast):
    def unit(cells):
        return cells / cells.abs().mean()

    def by_pixel(cells):
        return cells.repeat_interleave(8, 0).repeat_interleave(8, 1)

    def by_patch(heatmap):
        return heatmap.view(4, 8, 4, 8).sum((1, 3))

    heatmap, ruled = lrp_gradients(model, pixels, target, ContrastiveResLRP(contrast=contrast))
    inputs, outputs = block_inputs(model, pixels)
    blank, _ = block_inputs(model, mean_colour(model).expand(3, 32, 32))

    def weights(empty):
        squared = (empty - empty.median(1).values).square().sum(-1)
        half_norm = empty.norm(dim=-1).median() / 2
        return half_norm**2 / (half_norm**2 + squared)

    def patch_scores(gradients):
        blocks = zip(inputs, blank, gradients, strict=True)
        by_block = [(weights(empty) * ((x - empty) * g).sum(-1))[0, 1:] for x, empty, g in blocks]
        return unit(sum(map(unit, by_block))).view(4, 4).detach()

    by_gradient = patch_scores(torch.autograd.grad(outputs[target], inputs))
    by_gradient = torch.from_numpy(gaussian_filter(by_gradient.numpy(), 0.6, mode="nearest", radius=3))
    detail = heatmap.abs().sqrt()
    shares = by_pixel(patch_scores(ruled) / by_patch(detail) + unit(by_gradient).relu() / by_patch(detail).mean())
    total = heatmap + by_patch(heatmap).abs().mean() * shares * detail
    return total * total.abs() / (total.abs() + 2 * total.abs().mean())


def test_both_candidates_are_their_definition_and_only_the_combined_one_can_lose_its_contrast(model):
    signs = set()
    for image, target in CASES[:8]:
        case = model, IMAGES[image], target
        contrastive, combined = candidates(*case)
        assert_same(contrastive, vitscope.explain(*case, "contrastive-reslrp", check=False).relevance)
        assert_same(combined, written_out(*case, contrast=0 if is_negative(*case) else 0.7))
        signs.add(is_negative(*case))
    assert signs == {True, False}


def test_a_sink_of_the_blank_image_puts_no_spot_in_the_heatmap(model):
    """The hooks give the first patch a huge token from the second block on, but only if the image is blank."""
    is_blank = []

    def add_sink(_block, _args, tokens):
        return tokens + is_blank[-1] * 200 * F.one_hot(torch.tensor(1), 17)[:, None] * (torch.arange(32) == 0)

    usual = [candidates(model, IMAGES[image], target)[1] for image, target in CASES[:4]]
    with (
        model.module.register_forward_pre_hook(lambda _, args: is_blank.append(bool(args[0].std((2, 3)).max() == 0))),
        model.blocks[0].register_forward_hook(add_sink),
    ):
        with_sink = [candidates(model, IMAGES[image], target)[1] for image, target in CASES[:4]]
    assert any(is_blank)
    for before, after in zip(usual, with_sink, strict=True):
        assert F.cosine_similarity(before.flatten(), after.flatten(), 0) > 0.95


def test_the_contrastive_candidate_is_kept_if_the_score_needs_its_top_patches_more_by_a_logit(model):
    kept, narrow_wins = set(), 0
    for image, target in CASES:
        pixels, scores = IMAGES[image], []
        alone = is_negative(model, pixels, target)
        for heatmap in (heatmaps := candidates(model, pixels, target)):
            patches = F.avg_pool2d(heatmap[None], 8)
            top = F.interpolate((patches >= patches.flatten().topk(5).values[-1])[None].float(), 32).bool()
            if alone:
                scores.append(-model.module(torch.where(top, pixels, mean_colour(model)))[0, target].item())
            else:
                scores.append(model.module(torch.where(top, mean_colour(model), pixels))[0, target].item())
        best = int(scores[0] + 1 >= scores[1])
        narrow_wins += 0 < scores[1] - scores[0] < 1
        explanation = vitscope.explain(model, pixels, target, check=False)
        assert_same(explanation.relevance, heatmaps[best])
        name = ("contrastive", "combined")[best]
        assert json.loads(json.dumps(explanation))["candidate"] == name
        assert explanation._panel().method == f"measured-reslrp ({name})"
        kept.add((name, alone))
    assert len(kept) == 4 and narrow_wins


@pytest.mark.parametrize(("images", "targets"), [([0, 1] * 3, [0, 1, 2, 3, 1, 0]), ([0, 1, 2, 3], [1] * 4)])
def test_an_image_and_a_target_get_the_same_heatmap_in_any_batch(model, images, targets):
    together = vitscope.explain(model, IMAGES[images], targets)
    for image, target, explanation in zip(images, targets, together, strict=True):
        alone = vitscope.explain(model, IMAGES[image], target, check=False)
        assert explanation.candidate == alone.candidate
        assert_same(explanation.relevance, alone.relevance)


@pytest.mark.parametrize("batch_size", [4, 18])
def test_images_that_share_the_choosing_passes_are_each_tested_on_their_own_pixels(model, batch_size):
    images, targets = list(range(6)) * 3, [0] * 6 + [1] * 6 + [2] * 6
    together = vitscope.explain(model, IMAGES[images], targets, check=False, batch_size=batch_size)
    alone = [vitscope.explain(model, IMAGES[i], t, check=False).candidate for i, t in zip(images, targets, strict=True)]
    assert [explanation.candidate for explanation in together] == alone and len(set(alone)) == 2


@pytest.mark.parametrize("target", [1, vitscope.Contrast(2, 1)])
def test_a_model_that_returns_probabilities_is_chosen_for_by_their_logits(model, target):
    models = model, vitscope.load(nn.Sequential(model.module, nn.Sigmoid()))
    by_logit, by_probability = (vitscope.explain(each, IMAGES, target, check=False) for each in models)
    kept = [explanation.candidate for explanation in by_logit]
    assert [explanation.candidate for explanation in by_probability] == kept and len(set(kept)) == 2


def test_a_class_that_a_softmax_all_but_rules_out_is_still_chosen_for(model):
    softmax = vitscope.load(nn.Sequential(model.module, nn.Softmax(1)))
    choice = Choice(Hider(softmax, IMAGES[0]), Target(0), torch.zeros(2, 4, 4))
    assert choice.scores(torch.tensor([[-30.0, 0], [-35, 0]]).softmax(1)).tolist() == pytest.approx([-30, -35])


def test_the_gradients_score_is_not_blurred_from_one_frame_into_the_next(monkeypatch):
    """Only the first frame's last row of patches has a score from the gradient, or else no patch has one."""
    config = hf.VideoMAEConfig(**zoo.HF, num_frames=4, tubelet_size=2)
    video = vitscope.load(zoo.shaken(hf.VideoMAEForVideoClassification(config)))
    request = Request(video, video.network.noise(), Targets([Target(1)]))
    scores, heatmaps = torch.zeros(1, 16, 4), []
    monkeypatch.setattr("vitscope.attribution.measured._by_plain_gradient", lambda *_: scores)
    for score in (0, 1):
        scores[0, 3] = score
        heatmaps.append(MeasuredResLRP(knee=0).candidates(request).heatmaps["combined"][0])
    changed = (heatmaps[0] != heatmaps[1]).view(4, -1).any(1)
    assert changed.tolist() == [True, False, False, False]


def test_a_contrast_and_a_function_are_chosen_for_by_their_own_score(model):
    """A head whose first output is the difference of two classes must give the same."""
    module, kept = copy.deepcopy(model.module), set()
    for weight in module.head.parameters():
        weight.data[0] = weight.data[2] - weight.data[1]
    difference = vitscope.load(module)
    for pixels in IMAGES:
        expected = vitscope.explain(difference, pixels, 0, check=False)
        for target in (vitscope.Contrast(2, 1), lambda y: y[:, 2] - y[:, 1]):
            explanation = vitscope.explain(model, pixels, target, check=False)
            assert explanation.candidate == expected.candidate
            assert_same(explanation.relevance, expected.relevance)
        kept.add(expected.candidate)
    assert kept == {"contrastive", "combined"}


def test_the_check_repeats_none_of_the_passes_that_chose(model):
    """Candidates with the same top patches need no test."""
    seen, choosing = [], set()
    for image, target in CASES:
        seen.clear()
        with model.module.register_forward_pre_hook(lambda _, args: seen.extend(args[0].detach())):
            vitscope.explain(model, IMAGES[image], target)
        hidden = [int((pixels != IMAGES[image]).all(0).sum()) // 64 for pixels in seen]
        assert hidden[:3] == [16, 0, 0] and hidden[-5:] == [8] * 5
        choosing.add(tuple(hidden[3:-5]))
    assert choosing == {(), (5, 5), (11, 11)}


def test_a_score_that_is_not_a_number_does_not_win(model):
    patches = torch.stack([IMAGES[0, 0, :4, :4], -IMAGES[0, 0, :4, :4]])
    scores = iter([0.0, torch.nan])
    target = Target(function=lambda _: torch.tensor(next(scores)))
    assert best_candidates([Choice(Hider(model, IMAGES[0]), target, patches)], share=0.3, lead=0) == [0]


def test_a_layer_is_mapped_by_the_contrastive_method(model):
    default, first = (vitscope.explain(model, IMAGES[0], 1, method, layer=1) for method in (None, "contrastive-reslrp"))
    assert default.candidate is None
    assert_same(default.tokens, first.tokens)


def test_a_model_without_a_grid_is_not_said_to_be_measured():
    model = vitscope.load(zoo.shaken(timm.create_model("xcit_nano_12_p8_224", depth=2, img_size=32)), image_size=32)
    assert model.structure.why_not("grid") and vitscope.explain(model, IMAGES[0], 1, check=False).candidate is None
    result = vitscope.evaluate(model, list(IMAGES[:2]), "measured-reslrp", "srg", steps=2, progress=False)
    assert (result["fill"], result["measuring"]) == ("mean", [])


class Confident(nn.Module):
    def __init__(self, network, ending):
        super().__init__()
        self.network, self.ending = network, ending

    def forward(self, pixels):
        return self.ending(3 * self.network(pixels))


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid()])
def test_every_candidate_shows_a_decisive_mark_whose_token_is_as_large_as_a_sinks(ending):
    model, photos = zoo.following_a_mark()
    model = vitscope.load(Confident(model.module, ending), image_size=32)
    for heatmap in (heatmap for photo in photos[1:8:2] for heatmap in candidates(model, photo, 1)):
        assert heatmap[24:, 24:].relu().sum() > 0.4 * heatmap.relu().sum()


@pytest.mark.real_weights
def test_on_a_real_model_both_candidates_lie_on_the_cup_and_have_pixel_detail(vit_base):
    pixels = vitscope.explain(vit_base, SAMPLE.with_name("coffee.png"), method="random", check=False).image
    for heatmap in candidates(vit_base, vit_base.preprocess(pixels), 967):
        assert heatmap[32:128, 64:160].relu().sum() > 0.5 * heatmap.relu().sum()
        within = heatmap - F.interpolate(F.avg_pool2d(heatmap[None, None], 16), 224)[0, 0]
        assert within.square().sum() > 0.1 * heatmap.square().sum()
