"""The pages of an audit and of a repair, and their forms in the terminal and the notebook."""

import base64
import io
import re
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
from audits import planted
from PIL import Image

import vitscope
from vitscope.audits.audit_page import audit_key
from vitscope.audits.audit_result import Audit
from vitscope.audits.commands import audit_words
from vitscope.audits.comparison import compare_predictions
from vitscope.audits.given_cues import GivenCue
from vitscope.audits.originals import Originals
from vitscope.audits.pictures import Painter
from vitscope.audits.repair_result import Repair
from vitscope.audits.repair_steps import next_steps
from vitscope.audits.tasks.one_class import OneClass
from vitscope.data.listing import Origin

A4_WIDTH = 718  # pixels, inside margins of 1 cm
CUT_OFF = """() => [...document.querySelectorAll("main *")]
    .filter((each) => each.checkVisibility() && each.getBoundingClientRect().right > innerWidth + 1
        || each.matches("td, th, .scroll") && each.scrollWidth > each.clientWidth + 1)
    .map((each) => each.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def repaired(audited, home, tmp_path_factory):
    """A repair that helped, and its folder."""
    folder = tmp_path_factory.mktemp("my repair")
    return vitscope.repair(audited, folder, test=home / "test.csv", progress=False), folder


def cut_off(page):
    """The elements that do not fit a phone, a narrow window or paper."""
    found = []
    for media, width in (("screen", 390), ("screen", 720), ("screen", 840), ("print", A4_WIDTH)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        found += [(width, element) for element in page.evaluate(CUT_OFF)]
    return found


def with_findings(audited, **changes):
    return Audit.of(audited._findings._replace(**changes), audited._basis, audited._data)


def with_reason(repair, reason, **evidence):
    repaired = repair._repaired._replace(reason=reason, evidence=repair._repaired.evidence._replace(**evidence))
    return Repair.of(repaired, repair._choice, repair._basis, 0, repair.records)


def prose(file):
    """The page's text outside its commands, with single spaces."""
    page = re.sub(r"(?s)<(style|script|code)\b.*?</\1>", "", file.read_text(encoding="utf-8"))
    return " ".join(re.sub(r"<[^>]*>", " ", page).split())


def test_the_page_gives_a_command_that_repairs_the_model(audited, home, quick, browser, run, tmp_path):
    folder = shutil.copytree(home / "audit", tmp_path / "it's here")
    vitscope.load_audit(folder, progress=False).save(folder)
    script = """
        const command = () => $("#command").textContent, first = command();
        for (const box of $$("input:checked")) box.click();
        const none = [command(), $("#none").hidden];
        for (const id of ["C1", "C0"]) $(`input[value=${id}]`).click();
        return [first, none, command(), $("h1").textContent, drawn().every(Boolean), $$(".cue[id]").length];
    """
    first, none, command, title, drawn, cards = browser(folder / "audit.html", script)
    assert (first, none, title, drawn, cards) == (command, ["", False], audited.verdict, True, len(audited.cues))
    assert "It appears in 100% of “red” images and in none of" in prose(folder / "audit.html")
    code, out, _ = run(*shlex.split(command)[1:], "--test", home / "test.csv")
    assert code == 0 and "vitscope export repaired" in out and "Holm's method" in out
    script = 'return [$("h1").textContent, $$("#test .difference").length, drawn().every(Boolean)]'
    assert browser(tmp_path / "repaired/repair.html", script) == [out.splitlines()[0], 4, True]


def test_the_page_starts_with_what_matters_and_asks_if_the_subject_is_a_guess(audited, home, browser):
    script = """
        const ids = (query) => $$(query).map((each) => each.id);
        const titles = $$("h2").slice(0, 5).map((title) => title.textContent);
        const untested = $$("#untested .cue").every((card) => card.textContent.includes("Not tested"));
        return [titles, ids("#leading .cue"), ids("#untested .cue"), untested, $("h1").className, ids(".cue .warning")];
    """
    titles, leading, untested, says_so, colour, accusations = browser(home / "audit/audit.html", script)
    assert titles == [
        "Other checks",
        "The cues behind the verdict",
        "Properties",
        "The subject",
        "What was and was not covered",
    ]
    assert leading == ["C0", "C1"] and untested == [cue.id for cue in audited.cues if not cue.swaps] and says_so
    assert (colour, accusations) == ("outcome asks", [])
    assert "These outlines are a guess." in prose(home / "audit/audit.html")


def test_a_known_subject_is_no_guess_and_an_open_cue_says_why(audited, tmp_path):
    with_findings(audited, subject="a disc", subject_by="model-labelled").save(tmp_path)
    assert 'class="outcome depends"' in (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "guess" not in prose(tmp_path / "audit.html")
    undecided = {"dependence": "undecided", "suspect": False, "has_swaps_left": True, "weakened_rate": 0.123}
    cues = [replace(cue, **undecided) if cue.swaps else cue for cue in audited.cues]
    with_findings(audited, cues=cues).save(tmp_path)
    cards = prose(tmp_path / "audit.html").partition("The cues behind the verdict")[2]
    assert "a higher --effort buys more" in cards and "in 12.3% of the swaps" in cards


def test_the_subject_is_shown_in_every_class_and_can_be_corrected(audited, home, browser):
    regions = [cue.id for cue in audited.cues if cue.kind == "region"][:2]
    script = f"""
        const commands = ["a disc", "Bob's $5 disc!"].map((words) => {{
            enter($("#subject-words"), words);
            return $("#again code").textContent;
        }});
        for (const id of {regions}) $(`input[name=keep][value=${{id}}]`).click();
        const classes = $$("#subject > .captioned figcaption").map((caption) => caption.textContent.split(",")[0]);
        return [commands, $("#keep").textContent, $("#command").textContent, classes];
    """
    commands, keep, ignore, classes = browser(home / "audit/audit.html", script)
    for command, words in zip(commands, ["a disc", "Bob's $5 disc!"], strict=True):
        start = ["vitscope", "audit", str(home / "train.csv"), "--model", str(home / "cheat")]
        assert shlex.split(command)[:5] == start
        assert shlex.split(command)[-4:] == ["--subject", words, "--out", str(home / "audit-subject")]
    assert '"a disc"' in commands[0] and "'Bob'" in commands[1]
    assert f"--keep {','.join(regions)} " in keep and "--ignore C0,C1 " in ignore
    assert sorted(classes) == ["blue"] * 4 + ["red"] * 4


def test_the_command_that_audits_again_keeps_the_data_options_classes_and_cues(audited):
    survey = audited._findings.survey
    origin = Origin(("blue", "green", "red"), {"label_column": "kind"})
    survey = replace(
        survey,
        originals=Originals([replace(survey.examples[0], origin=origin)], survey.model.preprocess),
        codebook=replace(survey.codebook, given=[GivenCue("words", "a ruler")]),
    )
    words = audit_words(survey, None)
    assert words[:3] == ["DATA", "--label-column", "kind"]
    assert words[-4:] == ["--cue", "a ruler", "--classes", "blue,red"]


def test_pictures_are_captioned_and_enlarge(audited, home, tab):
    page = tab((home / "audit/audit.html").as_uri())
    picture = page.locator("#C0 img").first
    picture.press("Enter")
    assert page.locator("dialog img").bounding_box()["width"] > 3 * picture.bounding_box()["width"]
    assert re.fullmatch(r"(\w+), predicted as \1 train/\d+\.png", page.locator("dialog figcaption").text_content())
    page.keyboard.press("Escape")
    assert not page.locator("dialog").is_visible() and "stripes cover the cue" in page.inner_text("#C0")


def test_a_look_is_shown_with_its_swap_and_the_opposite_edit(audited):
    survey = audited._findings.survey
    by_scene = [replace(each, source=planted.draw(each.label, None, 0, each.label)[0]) for each in survey.examples]
    tone = next(cue for cue in audited.cues if cue.look == "tone")
    pictures = Painter(replace(survey, originals=Originals(by_scene, survey.model.preprocess))).swap(tone)
    images = [Image.open(io.BytesIO(base64.b64decode(picture.src.partition(",")[2]))) for picture in pictures]
    original, swapped, opposite = (np.mean(image) for image in images)
    assert [picture.role for picture in pictures] == ["Original", "After the swap", "The opposite edit"]
    assert (swapped - original) * (opposite - original) < -25


def test_ticks_are_shown_after_a_reload_and_belong_to_one_audit(audited, home, browser):
    file, last = home / "audit/audit.html", audited.cues[-1].id
    address = browser(file, f'$("#{last} input").click(); return location.hash')
    script = 'return [$$("input:checked").map((box) => box.checkVisibility() && box.value), $("#stale").hidden]'
    assert browser(file, script, address) == [["C0", "C1", last], True]
    survey = audited._findings.survey
    renumbered = replace(survey, patterns=dict(zip(survey.patterns, reversed(survey.patterns.values()), strict=True)))
    keys = audit_key(audited._findings), audit_key(audited._findings._replace(survey=renumbered))
    assert browser(file, script, address.replace(*keys)) == [["C0", "C1"], False]


def test_the_pages_are_whole_on_a_phone_and_on_paper(repaired, home, tab):
    for file in (home / "audit/audit.html", repaired[1] / "repair.html"):
        page = tab(file.as_uri())
        page.evaluate("window.dispatchEvent(new Event('beforeprint'))")
        assert page.locator("details").count() == page.locator("details[open]").count() > 0
        assert cut_off(page) == []
        assert str(home.parent) not in prose(file)


def test_a_notebook_shows_every_cue_and_the_subject(audited):
    cell = audited._repr_html_()
    assert all(f"<b>{cue.id}: " in cell for cue in audited.cues) and "which is a guess" in cell
    assert cell.partition("<details>")[0].count("<img") == 2 * 6 + 8 and "<script" not in cell


def test_a_repair_says_what_to_do_next_and_keeps_real_images_apart_from_edited_ones(repaired, browser):
    repair, folder = repaired
    script = """
        const text = (query) => $$(query).map((each) => each.textContent);
        return [$("h1").className, text("#next code"), text("#held-out tbody th"), text("#remaining tbody th"),
            $("#held-out").textContent + $("#edited").textContent, text("#held-out tbody td:nth-child(3)")];
    """
    colour, commands, rows, remaining, audited_part, before = browser(folder / "repair.html", script)
    assert colour == "outcome helped" and shlex.split(commands[1]) == ["vitscope", "export", str(folder)]
    assert sorted(rows) == ["blue", "red"] and all(cell.startswith("100.0%") for cell in before)
    assert "worst group" not in audited_part and f"{repair._choice.cues[0].description} (C0)" in remaining[0]


def test_only_a_repair_that_helped_is_offered_for_export(repaired, cheat, tmp_path):
    with_reason(repaired[0], "no real image shows a gain").save(tmp_path)
    page = (tmp_path / "repair.html").read_text(encoding="utf-8")
    assert "outcome unconfirmed" in page and "Do not rely on it" in page and "vitscope export" not in page
    in_memory = cheat.derive(provenance=replace(cheat.provenance, arguments={}))
    assert not any(step.command for step in next_steps("better on the test images", in_memory, tmp_path))


def test_a_failed_repair_shows_the_fall_and_the_worst_class_and_no_command(repaired, cheat, tmp_path):
    survey = repaired[0]._choice.survey
    classes = survey.classes[:20]
    after = classes.clone()
    after[(classes == 1).nonzero()[:8]] = 0
    tested = compare_predictions(2 * [OneClass(cheat)], survey.examples[:20], classes, classes, after, shown=0)
    failed = with_reason(repaired[0], "worse on the test images", tested=tested)
    failed.save(tmp_path)
    page, words = (tmp_path / "repair.html").read_text(encoding="utf-8"), prose(tmp_path / "repair.html")
    assert 'class="outcome failed">Accuracy on the test images fell from 100.0% to 60.0%' in page
    assert 'id="test"' in page and "which was not kept" in words and "<code>" not in page
    worst = "On the test images, the new head is least accurate on “red”, with 20.0%, where the original has 100.0%."
    assert worst in words and worst in failed.view()


def test_the_headline_says_what_a_mark_looks_like_and_where_it_lies(audited):
    assert "a small green mark in a corner that goes with “red”" in audited.verdict
    assert "a small yellow mark in a corner that goes with “blue”" in audited.verdict
