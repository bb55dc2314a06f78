"""What must hold for every family of vision-language models."""

from functools import cache

import numpy as np
import pytest
import talkers
import torch
import zoo
from PIL import Image
from talkers import TALKERS
from zoo import assert_same

import vitscope
from vitscope.data.example import prepare
from vitscope.rules.audit import operations_without_rule
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import ATTNLRP, RESLRP, RESLRP_GAMMA
from vitscope.tracing.hooks import Hooks
from vitscope.tracing.trace import Trace
from vitscope.vlm.families import LANGUAGE_FAMILIES

every_family = pytest.mark.parametrize("name", TALKERS)
ASK = {"prompt": "Who?", "answer": "a cat", "progress": False, "check": False}
shared_model = cache(talkers.model)  # for the tests that leave the module as it is


def ask(model, photo=None, tiles=True):
    return model.ask(prepare(photo or talkers.photo(), model.preprocess), "Who?", "a cat dog", tiles)


def test_every_family_has_a_tiny_model():
    assert LANGUAGE_FAMILIES.keys() <= TALKERS.keys()


@every_family
@pytest.mark.parametrize("tiles", [True, False])
def test_the_logits_are_those_of_the_model_and_its_processor(name, tiles):
    model = shared_model(name)
    dialogue, processor = ask(model, tiles=tiles), model.processor
    text = processor.chat_template.replace("{{ messages[0]['content'][1]['text'] }}", "Who?") + " a cat dog"
    options = model.record.options(processor.image_processor, tiles)
    inputs = processor(images=[talkers.photo()], text=[text], return_tensors="pt", **options)
    assert torch.equal(dialogue.canvas.pack(dialogue.pixels), inputs["pixel_values"])
    logits = model.module(**inputs).logits[0, -5:-1]
    expected = logits.gather(1, inputs["input_ids"][0, -4:, None])[:, 0]
    assert dialogue.labels == [" a", " cat", " do", "g"]
    for recipe in (RESLRP, RESLRP_GAMMA):
        rules = Rules(dialogue, recipe)
        ruled = dialogue(dialogue.pixels[None].requires_grad_(), rules)[0]
        assert_same(ruled, expected, 1e-5)
        assert rules.residual_count == 12 and operations_without_rule(ruled) == []
    cells = np.prod(dialogue.grid(dialogue.pixels.shape))
    assert dialogue.is_image.sum() == cells + 16 * (tiles and name in ("idefics3", "smolvlm", "gemma3"))


@every_family
def test_the_language_model_gets_attnlrp_whatever_the_tower_gets(name):
    model = shared_model(name)
    plain, ruled = (vitscope.explain(model, talkers.photo(), method=m, **ASK) for m in (ATTNLRP, RESLRP_GAMMA))
    assert [value for _, value in ruled.context] == pytest.approx([value for _, value in plain.context], abs=1e-5)
    assert not torch.allclose(plain.relevance, ruled.relevance, atol=0.05 * plain.relevance.abs().max())


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_under_cp_the_tokens_add_up_to_the_logit(name):
    """The language model has no biases. For Qwen3-VL this fails unless DeepStack's additions are counted."""
    e = vitscope.explain(shared_model(name), talkers.photo(), "cat", "cp-lrp", **ASK)
    assert sum(value for _, value in e.context) == pytest.approx(e.score, abs=1e-4)
    assert 0 < e.image_share < 1


@every_family
@pytest.mark.parametrize("tiles", [True, False])
@pytest.mark.parametrize("size", [(240, 144), (144, 240)])
def test_a_signal_comes_back_where_it_was_planted(name, tiles, size):
    colours = np.full((size[1], size[0], 3), 128, np.uint8)
    x, y = size[0] * 5 // 8, size[1] // 3
    colours[y - 8 : y + 8, x - 8 : x + 8] = 255, 0, 60
    e = vitscope.explain(shared_model(name), colours, method="attnlrp", tiles=tiles, **ASK)
    left, top, right, bottom = e.box
    weights = e.relevance.abs() / e.relevance.abs().sum()
    rows, columns = ((torch.arange(count) + 0.5) / count for count in weights.shape)
    near_x, near_y = (left + columns * (right - left) - x).abs() < 20, (top + rows * (bottom - top) - y).abs() < 20
    assert weights[near_y][:, near_x].sum() > 0.9  # resizing rings, and padding is one grey level off


@every_family
def test_the_towers_tokens_are_put_back_in_place(name):
    dialogue = ask(shared_model(name), tiles=False)
    changed = dialogue.pixels.clone()
    changed[:, 20:24, 8:12] += 1
    traces = Trace(dialogue.network), Trace(dialogue.network)
    for trace, pixels in zip(traces, (dialogue.pixels, changed), strict=True):
        dialogue(pixels[None], trace)
    moved = (traces[0].inputs[0] - traces[1].inputs[0]).abs().sum(-1).view(1, -1)
    assert (dialogue.on_grid(moved, changed.shape)[0] > 1e-4).nonzero().tolist() == [[5, 2]]


@every_family
@pytest.mark.parametrize("method", [None, "reslrp", "input-x-grad"])
def test_checkpointed_and_plain_maps_agree(name, method):
    model, calls = shared_model(name), []
    plain = vitscope.explain(model, talkers.photo(), method=method, checkpoint=False, **ASK)
    with Hooks() as hooks:
        hooks.after(model.blocks[0], lambda _: calls.append(1))
        saving = vitscope.explain(model, talkers.photo(), method=method, checkpoint=True, **ASK)
    tests = len(calls) - 2  # the pass and its recomputation serve all tokens; the default tests each token twice
    assert 0 <= tests <= (2 * len(saving.parts) if method is None else 0)
    for first, second in zip(plain.parts, saving.parts, strict=True):
        assert_same(first.relevance, second.relevance, 1e-4)
        assert first.image_share == pytest.approx(second.image_share, abs=1e-4)


@every_family
def test_eager_equals_sdpa(name):
    model, maps = talkers.model(name), []
    for kind in ("sdpa", "eager"):
        model.module.set_attn_implementation(kind)
        maps.append(
            [vitscope.explain(model, talkers.photo(), method=m, **ASK).relevance for m in (None, "reslrp", "cp-lrp")]
        )
    for fused, written_out in zip(*maps, strict=True):
        assert_same(fused, written_out, 5e-3)


@every_family
def test_nothing_is_left_on_the_model(name):
    model = talkers.model(name)
    first = vitscope.explain(model, talkers.photo(), **ASK)
    module = model.module.train()
    (getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable)()  # renamed
    before = zoo.state(model.module)
    assert_same(vitscope.explain(model, talkers.photo(), checkpoint=True, **ASK).relevance, first.relevance, 1e-4)
    assert zoo.state(model.module) == before


@every_family
def test_the_generated_answer_is_the_likeliest_one(name):
    model = shared_model(name)
    dialogue = model.ask(prepare(talkers.photo(), model.preprocess), "Who?", max_tokens=4)
    logits = dialogue.logits(dialogue.pixels)
    logits[:, [4, 5] if "qwen" in name else [3]] = -torch.inf  # image and video tokens are never written
    assert torch.equal(logits.argmax(1), dialogue.answer_ids)


@every_family
def test_bfloat16(name):
    e = vitscope.explain(talkers.model(name, dtype="bfloat16"), talkers.photo(), **ASK)
    assert e.relevance.dtype == torch.float32 and e.relevance.isfinite().all() and e.relevance.any()


def test_idefics3_keeps_a_tile_of_zeros():
    dialogue = ask(shared_model("idefics3"), Image.new("RGB", (90, 60)))
    assert dialogue.predict(torch.zeros_like(dialogue.pixels)[None]).isfinite().all()


def test_an_answer_is_greedy_whatever_the_checkpoints_penalties():
    model = talkers.model("llava")
    model.module.generation_config.update(repetition_penalty=50.0, no_repeat_ngram_size=1)
    dialogue = model.ask(prepare(talkers.photo(), model.preprocess), "What?", max_tokens=24)
    assert len(set(dialogue.answer_ids.tolist())) < len(dialogue.answer_ids)
    assert torch.equal(dialogue.logits(dialogue.pixels).argmax(1), dialogue.answer_ids)
    assert model.module.generation_config.repetition_penalty == 50.0
