import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import zoo
from toys import reader

import vitscope
from vitscope.audits.comparison import compare_predictions
from vitscope.audits.comparison_result import Comparison
from vitscope.audits.tasks.one_class import OneClass
from vitscope.data.example import Example
from vitscope.metrics.statistics import holm, mcnemar_p, wilson
from vitscope.tracing import forward

MARKUP = "<img src=x onerror=document.title='ran'>"
compare = partial(vitscope.compare, progress=False)


def test_the_statistics_give_known_answers():
    # The examples of Newcombe (1998), "Two-sided confidence intervals for the single proportion".
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4) and wilson(0, 0) == (0, 1)
    assert mcnemar_p(9, 1) == mcnemar_p(1, 9) == pytest.approx(22 / 1024)
    assert mcnemar_p(9, 1, "greater") == pytest.approx(11 / 1024) and mcnemar_p(0, 0) == mcnemar_p(3, 3) == 1
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6]) and holm([]) == []
    assert holm([0.7, 0.8]) == [1, 1]


def colour_reader(rows, channels, labels, size=32, **options):
    """Each output is the mean of one channel, in the top (0) or bottom (1) half."""
    half = slice(rows * size // 2, (rows + 1) * size // 2)
    return reader(lambda x: x[:, channels, half].mean((2, 3)), size, labels=labels, **options)


@pytest.fixture(scope="module")
def top():
    return colour_reader(0, [0, 2], ["red", "blue"], mean=0.5, std=0.5)


@pytest.fixture(scope="module")
def bottom():
    """It has another input size, another normalisation, and its classes in the other order."""
    return colour_reader(1, [2, 0], ["Blue", "RED"], 16, mean=0.1, std=0.3)


def flags(*kinds):
    """Of each kind, (count, label, group, the top's colour, the bottom's)."""
    examples = []
    for count, label, group, *colours in kinds:
        image = np.zeros((40, 40, 3), np.uint8)
        for rows, colour in zip((slice(20), slice(20, None)), colours, strict=True):
            image[rows, :, ["red", "green", "blue"].index(colour)] = 255
        examples += [Example(f"{label}-{group}-{n}", image, label, group) for n in range(count)]
    return examples


FLAGS = flags(
    (20, "red", "odd", "blue", "red"),
    (3, "red", "plain", "red", "red"),
    (8, "blue", "odd", "blue", "red"),
    (2, "blue", "plain", "blue", "blue"),
    (1, "blue", "plain", "red", "red"),
)


def test_two_unlike_models_are_compared_by_the_names_of_their_classes(top, bottom, tmp_path):
    result = compare(top, bottom, FLAGS, tmp_path)
    assert (result.before.accuracy, result.after.accuracy, result.agreement) == (13 / 34, 25 / 34, 6 / 34)
    assert result.after.interval == wilson(25, 34) and result.after.classes[0].interval == wilson(2, 11)
    assert (result.paired.mended, result.paired.broken, result.paired.p_value) == (20, 8, mcnemar_p(20, 8))
    assert [(test.label, test.change) for test in result.by_class] == [("blue", -8 / 11), ("red", 20 / 23)]
    assert [test.p_value for test in result.by_group] == pytest.approx([3 * 2 / 2**8, 1, 4 * 2 / 2**20, 1])
    assert (result.before.worst.label, result.after.worst.label) == ("red", "blue")
    assert result.verdict.startswith("The second model is more accurate overall, but worse on “blue / odd”")
    assert "“blue / odd” from 100.0% to 0.0%" in result.harm()
    assert json.loads((tmp_path / "comparison.json").read_text())["differences"][-1] == {
        "image": "blue-odd-7",
        "label": "blue",
        "group": "odd",
        "before": "blue",
        "after": "red",
        "outcome": "broken",
    }
    assert len(result._explained) == 8
    for _, before, after in result._explained:  # each heatmap lies where its own model looks
        assert before.relevance[:16].sum() > 10 * np.abs(before.relevance[16:]).sum()
        assert after.relevance[8:].sum() > 10 * np.abs(after.relevance[:8]).sum()


@pytest.mark.parametrize(
    ("mended", "broken", "verdict"),
    [
        (6, 0, "The second model is more accurate."),
        (0, 6, "The second model is less accurate."),
        (5, 0, "These images do not show that either model is more accurate."),
        (
            7,
            7,
            "Neither model is clearly more accurate overall, but the second is better on “red”, and worse on “blue”.",
        ),
        (0, 0, "The two models predict the same class for every image."),
    ],
)
def test_the_verdict_claims_only_what_the_test_supports(top, bottom, mended, broken, verdict):
    data = flags(
        (mended, "red", None, "blue", "red"), (broken, "blue", None, "blue", "red"), (1, "red", None, "red", "red")
    )
    result = vitscope.compare_models(top, bottom, data, progress=False)
    assert result.verdict == verdict and bool(result.harm()) == bool(broken)


def test_a_significant_fall_is_never_called_chance(top, bottom):
    data = flags((4, "red", None, "red", "blue"), (4, "blue", None, "blue", "red"), (4, "red", None, "red", "red"))
    result = vitscope.compare_models(top, bottom, data, progress=False)
    said = " ".join(part for part in result.view() if isinstance(part, str))
    assert result.paired.significant and not any(test.significant for test in result.by_class)
    assert "could be" not in said and "The overall fall is significant" in said and "Holm's method" in said
    assert "The second model is least accurate on “blue”, with 0.0%, where the first has 100.0%." in said


def test_the_page_lists_every_image_that_changed(top, bottom, tmp_path):
    result = compare(top, bottom, [replace(each, name=f"{tmp_path}/a/{each.name}") for each in FLAGS], tmp_path)
    page = (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert page.count("<li>") == len(result.differences) == 28 and str(tmp_path) not in page
    assert "a/blue-odd-7 (blue / odd): from blue to red" in page


def test_without_labels_it_gives_the_agreement_and_the_differing_images(top, bottom, tmp_path):
    result = compare(top, bottom, [replace(example, label=None) for example in FLAGS], tmp_path)
    assert result.verdict == "The two models disagree on 28 of 34 images." and "before" not in result
    assert result.agreement_interval == wilson(6, 34) and "no labels" in result._repr_html_()
    page = (tmp_path / "comparison.html").read_text()
    assert page.count('class="difference"') == 8 and "<table" not in page


def test_one_model_may_have_more_classes(top):
    wider = colour_reader(1, [1, 2, 0], ["green", "blue", "red"], mean=0.5, std=0.5)
    data = flags((1, "red", None, "red", "green"), (2, "blue", None, "blue", "blue"))
    forward, backward = compare(top, wider, data), compare(wider, top, data)
    assert (forward.after.accuracy, forward.differences[0].after) == (2 / 3, "green")
    assert (backward.after.accuracy, backward.differences[0].outcome) == (1, "mended")
    with pytest.raises(vitscope.InputError, match=r"images of 'green', but .* has no such class"):
        compare(wider, top, flags((1, "green", None, "green", "green")))


def test_what_cannot_be_compared_gets_one_line(top, bottom):
    renamed, numbered = (vitscope.load(top, labels=labels) for labels in (["rot", "blau"], ["0", "1"]))
    for other, data, message in (
        (renamed, FLAGS, "cannot be matched: .* has 'rot'"),
        (numbered, FLAGS, "cannot be matched"),
        (vitscope.load(top, labels=["red", "Red"]), FLAGS, "cannot be matched"),
        (top.derive(labels=None), FLAGS, "no classes"),
        (bottom, [replace(FLAGS[0], label="teal")], "no label 'teal'"),
        (bottom, [FLAGS[0], replace(FLAGS[1], label=None)], "red-odd-1 has no label"),
        (bottom, [zoo.pixels()[0]], "preprocess differently"),
        (reader(lambda x: x[:, :2, 0, 0] / 0, labels=top.labels), FLAGS, "NaN or infinity on red-odd-0"),
    ):
        with pytest.raises(vitscope.InputError, match=message):
            compare(top, other, data)


def test_compare_models_gives_the_same_scores_with_no_page_and_needs_labels(top, bottom, tmp_path):
    scores = vitscope.compare_models(top, bottom, FLAGS, tmp_path, progress=False)
    assert scores == compare(top, bottom, FLAGS) and not scores.cards("mended")
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]
    with pytest.raises(vitscope.InputError, match="cannot be matched"):
        vitscope.compare_models(top, vitscope.load(top, labels=["rot", "blau"]), FLAGS, progress=False)
    with pytest.raises(vitscope.InputError, match="no label"):
        vitscope.compare_models(top, bottom, [replace(FLAGS[0], label=None)], progress=False)


def test_cue_only_images_are_ranked_against_the_real_ones(top, bottom):
    real, cue_only = flags((3, "red", None, "green", "red")), flags((2, None, None, "red", "blue"))
    result = vitscope.compare_models(top, bottom, real, cue_only=cue_only, progress=False)
    assert (result.cue_class, result.before.roc_auc, result.after.roc_auc) == ("red", 0, 1)
    with pytest.raises(vitscope.InputError, match="no image of 'blue'"):
        vitscope.compare_models(top, bottom, real, cue_only=cue_only, target="blue", progress=False)


def test_a_thousand_classes_take_few_passes_and_give_a_short_page(browser, tmp_path, monkeypatch):
    labels = [MARKUP, *(f"class {n}" for n in range(1, 1000))]
    model = reader(lambda x: x.flatten(1)[:, :1000], labels=labels)
    classes = torch.cat([torch.arange(1000).repeat(2), torch.zeros(30, dtype=torch.long)])
    examples = [Example(MARKUP, lambda: zoo.pixels()[0], group=f"swap {n // 1000}") for n in range(len(classes))]
    before, after = classes.where(classes % 7 != 1, 5), classes.where(classes % 10 != 0, 3)
    call, passes = forward._call, []
    monkeypatch.setattr(forward, "_call", lambda *args: passes.append(len(args[2])) or call(*args))
    result = Comparison.of(compare_predictions(2 * [OneClass(model)], examples, classes, before, after))
    assert 24 <= sum(passes) <= 3 * 24 and len(result.view()[1].rows) < 40
    result.save(tmp_path)
    script = """
        const rows = () => $$("[data-table=classes] tbody th").filter((cell) => cell.checkVisibility());
        const first = rows().map((cell) => cell.textContent), height = document.body.scrollHeight;
        $("[data-table=classes] summary").click();
        return [first, height, rows().length, drawn(), $("h1").textContent, $("p.warning").textContent];
    """
    first, height, opened, drawn, title, warning = browser(tmp_path / "comparison.html", script)
    assert (first[0], len(first), opened) == (MARKUP, 16, 1016) and height < 6000
    assert drawn == [True] * 36 and title == result.verdict and MARKUP in warning


def test_the_command_gives_the_same_in_two_processes(run, torchrun, tiny_folder, photos, tmp_path):
    assert run("probe", photos, "--model", tiny_folder, "--out", "probe")[0] == 0
    command = "compare", tiny_folder, "probe", photos, "--batch-size=1", "--device=cpu"
    code, out, _ = run(*command, "--out=one")
    assert code == 0 and out.startswith("The second model is more accurate.") and "comparison.html" in out
    printed = json.loads(torchrun(*command, "--out=two", "--json").stdout)
    assert {"format_version": 1, **printed} == json.loads((tmp_path / "one/comparison.json").read_text())
    assert sorted(path.name for path in (tmp_path / "two").iterdir()) == ["comparison.html", "comparison.json"]
    code, _, error = run(*command, "--labels-b=cat,dog")
    assert code == 2 and "cannot be matched" in error
