import json
import pickle
import threading

import pytest
import torch
import transformers as hf
import zoo
from PIL import Image
from zoo import assert_same

import vitscope
from vitscope import Contrast, InputError
from vitscope.cli.targets import target_of
from vitscope.data.images import SAMPLE

PIXELS = zoo.pixels()[0]


def tokenizer(texts, **_):
    ids = torch.tensor([[3 + ord(c) % 60 for c in text[-11:].ljust(11)] + [2] for text in texts])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def test_the_top_class(tiny):
    logits = tiny.module(PIXELS[None]).logits[0]
    e = vitscope.explain(tiny, PIXELS)
    assert (e.index, e.label, e.method) == (logits.argmax(), tiny.labels[logits.argmax()], "measured-reslrp")
    assert (e.score, e.probability) == pytest.approx((logits.max().item(), logits.softmax(0).max().item()), abs=1e-5)


@pytest.mark.parametrize(
    ("target", "index"), [(3, 3), ("3", 3), ("TEAPOT", 3), ("tabby cat", 0), ("retriever", 2), ("tig", 1)]
)
def test_ways_to_name_a_class(tiny, target, index):
    assert vitscope.explain(tiny, PIXELS, target, "saliency").index == index


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("cat", r"0 \(tabby\), 1 \(tiger cat\)"),
        ("teapod", "Did you mean 'teapot'"),
        (5, "0 to 4"),
        (-1, "0 to 4"),
        (1.5, "not a target"),
        ("teapot vs 3", "different classes"),
        (lambda outputs: outputs, "one differentiable number"),
    ],
)
def test_bad_targets(tiny, target, message):
    with pytest.raises(InputError, match=message):
        vitscope.explain(tiny, PIXELS, target)


def test_a_folder_gives_a_list_and_each_image_needs_a_target(tiny, photos):
    assert len(vitscope.explain(tiny, photos / "teapot", method="random", progress=False)) == 6
    with pytest.raises(InputError, match="6 images and 2 targets"):
        vitscope.explain(tiny, photos / "teapot", [0, 1])


def test_the_flags_for_other_targets():
    assert vars(target_of("road", None, "1,2,30,40", None)) == vars(vitscope.InRegion([1, 2, 30, 40], "road"))
    assert vars(target_of(None, None, "mask.png", None)) == vars(vitscope.InRegion("mask.png"))
    with pytest.raises(InputError, match="--similar-to and --target each choose"):
        target_of("cat", "other.jpg", None, None)


def test_a_contrast_and_a_function_are_the_difference_of_two_maps(tiny):
    first, second = vitscope.explain(tiny, PIXELS, [3, 4], "reslrp")
    for target in (Contrast("teapot", 4), "teapot vs goldfish", lambda outputs: outputs[:, 3] - outputs[:, 4]):
        e = vitscope.explain(tiny, PIXELS, target, "reslrp")
        assert e.score == pytest.approx(first.score - second.score, abs=1e-5) and e.probability is None
        assert_same(e.relevance, first.relevance - second.relevance)


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_prompts_and_zero_shot_labels_give_the_models_own_logits(name):
    module = zoo.module(name)
    model = vitscope.load(module, tokenizer=tokenizer)
    prompts = ["a photo of a cat.", "a photo of a dog."]
    logits = module(pixel_values=PIXELS[None], **tokenizer(prompts)).logits_per_image[0]
    assert [e.score for e in vitscope.explain(model, PIXELS, prompts)] == pytest.approx(logits.tolist(), abs=1e-4)
    e = vitscope.explain(vitscope.load(model, labels=["cat", "dog"]), PIXELS)
    probability = (logits.softmax(0) if name == "clip" else logits.sigmoid()).max().item()
    assert (e.label, e.probability) == (["cat", "dog"][logits.argmax()], pytest.approx(probability, abs=1e-4))
    with pytest.raises(InputError, match="Give a prompt"):
        vitscope.explain(model, PIXELS)
    with pytest.raises(InputError, match="tokenizer"):
        vitscope.explain(module, PIXELS, "a cat")


def test_a_regression_head():
    module = zoo.shaken(hf.ViTForImageClassification(hf.ViTConfig(**zoo.HF | {"num_labels": 1})))
    e = vitscope.explain(module, PIXELS)
    assert e.probability is None and e.score == pytest.approx(module(PIXELS[None]).logits.item(), abs=1e-5)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_grad_mode_does_not_matter(context):
    module = zoo.module("vit")
    with context():
        inside = vitscope.explain(module, zoo.pixels()[0], 0).relevance
    assert_same(inside, vitscope.explain(module, PIXELS, 0).relevance, 0.2)


def test_another_thread_may_use_the_model_meanwhile():
    model = zoo.model("vit")
    expected, plain = vitscope.explain(model, PIXELS).relevance, model.module.vit(zoo.pixels(2)).last_hidden_state
    elsewhere = []

    def meanwhile(*_):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(
                target=lambda: elsewhere.append(model.module.vit(zoo.pixels(2)).last_hidden_state)
            )
            thread.start()
            thread.join()

    with model.blocks[1].register_forward_pre_hook(meanwhile):
        assert torch.equal(vitscope.explain(model, PIXELS).relevance, expected)
    assert elsewhere and all(torch.equal(tokens, plain) for tokens in elsewhere)


def test_an_explanation_is_its_own_read_only_json(tiny):
    e = vitscope.explain(tiny, PIXELS, 3)
    as_json = json.loads(json.dumps(e))
    assert list(as_json) == ["label", "index", "score", "probability", "method", "candidate", "layer", "box", "check"]
    assert (e["label"], as_json["check"]["top_hidden"]) == ("teapot", e.check.top_hidden) and e.summary() == dict(e)
    with pytest.raises(TypeError, match="read-only"):
        e["label"] = "kettle"
    copy = pickle.loads(pickle.dumps(e))
    assert dict(copy) == dict(e) and torch.equal(copy.relevance, e.relevance)
    assert not hasattr(e, "_repr_html_")  # a notebook would show that instead of the picture


def test_an_explanation_draws_itself(tiny, tmp_path):
    e = vitscope.explain(vitscope.load(tiny, labels=[r"$\frac{ 猫", *"bcde"]), SAMPLE, 0)
    assert Image.open(e.save(tmp_path / "new/cat.png")).width > 1000
    assert e._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(InputError, match=r"\.png"):
        e.save(tmp_path / "cat.txt")


@pytest.mark.parametrize("name", ["clip", "siglip", "open-clip"])
def test_a_prompt_is_read_whole_or_refused(name):
    def by_letter(texts, max_length, **_):
        ids = torch.tensor([[3 + ord(c) % 60 for c in text[: max_length - 1]] + [2] for text in texts])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    module = zoo.module(name)
    if name == "open-clip":
        model, longest = vitscope.load(module), "cat " * 9 + "cat"
    else:
        length = module.config.text_config.max_position_embeddings
        model, longest = vitscope.load(module, tokenizer=by_letter), "c" * (length - 1)
    vitscope.explain(model, PIXELS, longest, check=False)
    with pytest.raises(InputError, match="Shorten it"):
        vitscope.explain(model, PIXELS, f"{longest} dog", check=False)


def test_another_template_is_not_resumed_from_the_first(tmp_path):
    model = vitscope.load(zoo.module("clip"), tokenizer=tokenizer)

    def srg(template, out):
        labelled = vitscope.load(model, labels="a,b", template=template)
        return vitscope.evaluate(labelled, [PIXELS], "random", target=0, out=out).scores("srg", "random")

    assert srg("one {}", tmp_path) != srg("{} two", tmp_path) == srg("{} two", None)


def test_a_target_with_weights_of_its_own_can_be_evaluated(tiny):
    layer = torch.nn.Linear(5, 1)
    assert vitscope.evaluate(tiny, [PIXELS], "reslrp", ["srg", "saco"], target=layer).scores("srg", "reslrp")["0"] != 0
