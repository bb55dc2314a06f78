import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import talkers
import torch
import torch.nn.functional as F
import zoo
from PIL import Image
from zoo import assert_same

import vitscope
from vitscope.attribution.answers import MEASURED
from vitscope.attribution.contrastive import ContrastiveResLRP
from vitscope.attribution.hider import Hider, mean_colour
from vitscope.attribution.registry import Method
from vitscope.data.example import prepare
from vitscope.data.images import SAMPLE, read_image
from vitscope.explanations import answer_explanation
from vitscope.vlm.words import find_span, pieces, words

ASK = {"prompt": "Who?", "answer": "a cat, a dog", "tiles": False, "progress": False}
MARKUP = "<img src=x onerror=document.title='ran'>"


@pytest.fixture(scope="module")
def talker():
    return talkers.model("idefics3")


@pytest.fixture
def scenes(tmp_path):
    left = np.tile(np.arange(120) < 60, (72, 1))
    Image.fromarray(left).save(tmp_path / "left.png")
    Image.fromarray(~left).save(tmp_path / "right.png")
    rows = ["image,mask,label"]
    for number in range(2):
        talkers.photo(seed=number).save(tmp_path / f"{number}.png")
        rows += [f"{number}.png,left.png,cat", f"{number}.png,right.png,dog"]
    (tmp_path / "scenes.csv").write_text("\n".join(rows))
    return tmp_path / "scenes.csv"


def test_words_and_spans():
    tokens = [" The", " cat", "fish", " ate", " a", " Cat", ".", "", "猫", "犬"]
    assert ["".join(tokens[slice(*s)]) for s in words(tokens)] == [
        " The",
        " catfish",
        " ate",
        " a",
        " Cat",
        ".",
        "猫",
        "犬",
    ]
    wanted = {"cat": (5, 6), "catfish ate": (1, 4), "a": (4, 5), "猫": (7, 9), 1: (1, 2), -1: (9, 10), "#2:4": (2, 4)}
    assert {target: find_span(tokens, target) for target in wanted} == wanted
    assert words([" don", "'", "t", " ", "3", ".", "5", "."]) == [(0, 3), (3, 7), (7, 8)]
    tokenizer = talkers.tokenizer()
    assert pieces(tokenizer("é cat")["input_ids"], tokenizer) == ["", "é", " cat"]


def test_a_part_is_the_same_alone_or_within_the_whole_answer(talker):
    whole = vitscope.explain(talker, talkers.photo(), **ASK)
    cat, dog = vitscope.explain(talker, talkers.photo(), ["cat", "dog"], **ASK)
    assert [word.label for word in whole.words] == ["a", "cat", ",", "a", "dog"] and whole.label == "a cat, a dog"
    assert_same(sum(part.relevance for part in whole.parts), whole.relevance, 1e-5)
    for alone in (cat, dog):
        assert_same(whole.part(alone.label).relevance, alone.relevance, 1e-5)
    assert dog.score == pytest.approx(sum(part.score for part in whole.parts[-2:]), abs=1e-5)
    assert [text for text, _ in cat.context][-3:] == ["A", ":", " a"] and cat.patches.shape == (4, 4)
    with pytest.raises(vitscope.InputError, match="outside the part"):
        cat.part("a cat")


def test_each_token_keeps_the_heatmap_whose_top_patches_it_needs_more(talker):
    def explain(method):
        return vitscope.explain(talker, talkers.photo(), method=method, check=False, **ASK)

    whole = explain(Method("coarser", replace(MEASURED, tested_share=0.3, lead=0)))  # there are only 16 patches
    raw, with_gate = explain(vitscope.LRP(patch_gamma=0)), explain("gated-reslrp")
    dialogue = talker.ask(prepare(talkers.photo(), talker.preprocess), ASK["prompt"], ASK["answer"], False, 32)
    for token, part in enumerate(whole.parts):
        without_gate = ContrastiveResLRP().denoise(raw.parts[token].relevance[None], talker.structure.patch)[0]
        heatmaps, scores = {"gated": with_gate.parts[token].relevance, "ungated": without_gate}, {}
        for name, heatmap in heatmaps.items():
            patches = F.adaptive_avg_pool2d(heatmap[None, None], 4)
            top = F.interpolate((patches >= patches.flatten().topk(5).values[-1]).float(), heatmap.shape).bool()
            scores[name] = dialogue.predict(torch.where(top, mean_colour(dialogue), dialogue.pixels))[0, token].item()
        assert part.candidate == min(scores, key=scores.get)
        assert_same(part.relevance, heatmaps[part.candidate])
    assert whole["candidate"] == "gated and ungated" and with_gate["candidate"] is None
    assert [word["candidate"] for word in whole["words"]] == [word.candidate for word in whole.words]


@pytest.mark.parametrize(("worth", "kept"), [(9, "ungated"), (0.9, "gated"), (0, "gated")])
def test_a_speck_that_the_gate_dims_is_shown_only_if_the_word_clearly_needs_it(worth, kept):
    """The speck is one patch, and a large blob of less relevance lies elsewhere."""
    relevance, grid = torch.full((128, 128), 0.01), SimpleNamespace(patch=(8, 8))
    relevance[:16] = 0.02  # without the gate, this edge ranks above the blob's surroundings
    relevance[64:112, 64:112], relevance[16:24, 16:24] = 1, 15
    needs = torch.zeros(16, 16)
    needs[2, 2], needs[7:15, 7:15] = worth, 0.1

    def predict(images, _):
        return (F.avg_pool2d(images, 8) * needs).sum((2, 3))

    model = SimpleNamespace(structure=grid, origin=SimpleNamespace(structure=grid), predict=predict, link="none")
    hider = Hider(model, torch.ones(1, 128, 128), fill=torch.zeros(()))
    heatmap, candidate = MEASURED.finish(hider, range(1), relevance)
    assert candidate == kept and (heatmap[16:24, 16:24].sum() > 0.2 * heatmap.sum()) == (kept == "ungated")


def test_the_json_lists_each_word_and_scores_each_span_once(talker, monkeypatch):
    scored, span_scores = [], answer_explanation.SpanScores

    def counted(**fields):
        scored.append(fields["text"])
        return span_scores(**fields)

    monkeypatch.setattr(answer_explanation, "SpanScores", counted)
    whole = vitscope.explain(talker, talkers.photo(), **ASK)
    assert json.loads(json.dumps(whole))["words"] == [
        {"text": word.label} | {name: word[name] for name in ("score", "probability", "image_share", "candidate")}
        for word in whole.words
    ]
    assert whole.summary() == dict(whole) and whole.part("dog")["words"] == whole["words"][-1:]
    assert len(scored) == len({e.span for e in (whole, *whole.parts, *whole.words)})


def test_input_x_grad_is_plain_autograd(talker):
    e = vitscope.explain(talker, talkers.photo(), "cat", "input-x-grad", **ASK)
    inputs = talker.processor(
        images=[talkers.photo()], text=["<s>Q: <image>Who? A: a"], return_tensors="pt", do_image_splitting=False
    )
    pixels = inputs["pixel_values"].requires_grad_()
    (gradient,) = torch.autograd.grad(talker.module(**inputs).logits[0, -1, talkers.VOCABULARY["Ġcat"]], pixels)
    assert_same(e.relevance, (pixels * gradient)[0, 0].sum(0))


def test_control_tokens_are_read_as_text(talker):
    e = vitscope.explain(talker, talkers.photo(), prompt="<image> or </s>?", answer="<image>", tiles=False)
    assert e.answer == "<image>" and "<image> or </s>?" in "".join(text for text, _ in e.context)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": None}, "needs a prompt"),
        ({"prompt": " "}, "prompt is empty"),
        ({"prompt": "a" * 20_001}, "Shorten it"),
        ({"target": "cats"}, "'cats' is not in the answer 'a cat, a dog'. Did you mean 'cat'"),
        ({"target": 40}, "tokens from 0 to 5"),
        ({"method": "rollout"}, "a vision-language model takes measured-reslrp, gated-reslrp"),
        ({"method": "random"}, "random cannot explain an answer"),
        ({"layer": 1}, "no layer is mapped"),
    ],
)
def test_clear_errors(talker, options, message):
    with pytest.raises(vitscope.InputError, match=message):
        vitscope.explain(talker, talkers.photo(), **ASK | options)


def test_a_classifier_takes_no_prompt_and_a_quantised_model_is_refused(tiny, tmp_path):
    with pytest.raises(vitscope.InputError, match="takes no prompt"):
        vitscope.explain(tiny, talkers.photo(), prompt="Who?")
    module, processor = talkers.llava()
    module.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    module.is_quantized = True
    for model in (tmp_path, module):
        with pytest.raises(vitscope.InputError, match="unquantised"):
            vitscope.load(model, processor=processor)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl"])
def test_evaluate_hides_whole_image_tokens_and_finds_each_labels_words(name, scenes, tmp_path):
    model, calls = talkers.model(name), []

    def mine(dialogue, pixels, target):
        calls.append((dialogue.answer, target(torch.arange(10.0)[None]).item()))
        return torch.arange(np.prod(dialogue.grid(pixels.shape))).view(dialogue.grid(pixels.shape))

    options = {"prompt": "Who?", "answer": "a {}", "steps": 2, "out": tmp_path / "out"}
    result = vitscope.evaluate(model, scenes, ["gated-reslrp", "random", mine], "all", **options)
    assert {answer for answer, _ in calls} == {"a cat and dog"} and {score for _, score in calls} == {1, 5 + 6}
    assert all(len(result.scores(column.name, "gated-reslrp")) == 2 for column in result.columns)
    assert np.shape(result.scored[0].values["patches"]) == ((8, 12) if name == "idefics3" else (4, 7))
    assert (tmp_path / "out/report.html").is_file()


@pytest.mark.parametrize("name", ["qwen3_vl", "llava"])
def test_diagnose_sets_the_tower_beside_the_language_model(name, scenes, tmp_path):
    out = tmp_path if name == "qwen3_vl" else None  # the figures take longer than the rest
    diagnosis = vitscope.diagnose(
        talkers.model(name), scenes, prompt="Who?", answer="a", channels=True, steps=2, out=out
    )
    tower, language = diagnosis.models
    assert tower["model"].endswith("vision tower") and language["model"].endswith("language model")
    assert [row["block"] for row in language["additions"]] == [0, 0, 1, 1, 2, 2]
    assert tower["A_gamma"] < tower["A"] and language["A_gamma"] == pytest.approx(language["A"])
    assert len(tower["experiments"]["channels"]["methods"]) == 5


def test_the_command(run, tmp_path):
    module, processor = talkers.qwen3_vl()
    for part in (zoo.shaken(module), processor):
        part.save_pretrained(tmp_path / "talker")
    common = "explain", SAMPLE, "--model", tmp_path / "talker"
    code, out, _ = run(*common, "--prompt", "Who?", "--answer", "a cat", "--no-tiles", "--json", "--save-raw")
    (entry,) = json.loads(out)["written"]
    assert code == 0 and [word["text"] for word in entry["explanations"][0]["words"]] == ["a", "cat"]
    assert all((tmp_path / entry[kind]).is_file() for kind in ("picture", "page", "arrays"))
    code, _, error = run(*common)
    assert code == 2 and "needs a prompt" in error
    talkers.photo((900, 2)).save(tmp_path / "thin.png")
    code, out, error = run(*common, tmp_path / "thin.png", "--prompt", "Who?", "--answer", "a", "--json")
    assert code == 2 and "thin.png" in error and [len(json.loads(out)[k]) for k in ("written", "skipped")] == [1, 1]


def test_clicking_a_word_shows_its_heatmap(browser, tmp_path):
    answer = f"a cat </script>{MARKUP} {{{{ 1 }}}} $x^$"
    e = vitscope.explain(talkers.model("llava"), talkers.photo(), prompt=MARKUP, answer=answer)
    e.part("$x^$").save(tmp_path / "grid.png")  # matplotlib must not read that as a formula
    script = """
        const state = () => [$("section:not([hidden]) h2").textContent, $("section:not([hidden]) b").textContent];
        const before = state();
        $$(".answer button")[1].click();
        return [before, state(), location.hash, $("h1").textContent, $(".answer").textContent, drawn()];
    """
    before, after, address, title, line, drawn = browser(e.save(tmp_path / "page.html"), script)
    assert (before[0], title, line.strip()) == (answer, MARKUP, answer)
    assert after == ["cat", f"{e.part('cat').image_share:.0%}"] and all(drawn)
    assert browser(tmp_path / "page.html", 'return $("section:not([hidden]) h2").textContent', address) == "cat"


@pytest.mark.real_weights
def test_on_smolvlm_each_word_finds_its_own_object(require):
    try:
        model = vitscope.load("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu")
    except vitscope.InputError as error:
        require(str(error))
    halves = [read_image(SAMPLE.with_stem(name)).resize((400, 300)) for name in ("chelsea", "coffee")]
    options = {"prompt": "What is in this picture?", "answer": "A cat and a cup of coffee.", "tiles": False}
    cat, cup = vitscope.explain(model, np.concatenate(halves, axis=1), ["cat", "cup"], **options)
    on_left = [(e.relevance[:, :256].relu().sum() / e.relevance.relu().sum()).item() for e in (cat, cup)]
    assert on_left[0] > 0.7 and on_left[1] < 0.3
