"""From a folder to an exported repair, in Chromium."""

import json
import shlex
import shutil
import threading
import time

import pytest
import torch
import transformers as hf
import zoo
from audits import planted
from PIL import Image
from playwright.sync_api import expect

import vitscope
from vitscope.runs.progress import progress_bar

TITLES = "(links) => links.map((link) => link.title)"


@pytest.fixture
def cheat(tmp_path, monkeypatch):
    """A probe that relies on marks, its training images, and test images of which one is a training image."""
    monkeypatch.setattr("vitscope.audits.auditing.SWAP_PASSES", 200)
    monkeypatch.setattr("vitscope.audits.training_set.LEAST_PASSES", 120)
    train = planted.write(tmp_path / "train.csv", planted.examples(40, "own"))
    test = planted.write(tmp_path / "test.csv", planted.examples(40, "mixed", first=100))
    shutil.copy(tmp_path / "train/0.png", tmp_path / "test/100.png")
    planted.probe(planted.save_backbone(tmp_path / "backbone"), train, tmp_path / "cheat")
    return vitscope.load(tmp_path / "cheat"), train, test


def hold(monkeypatch, function):
    """Make a public function show progress and wait until the returned event is set. It counts its `calls`."""
    released, original = threading.Event(), getattr(vitscope, function)
    released.calls = 0

    def held(*args, **options):
        released.calls += 1
        with progress_bar("Waiting", 2, show=False) as advance:
            while not released.wait(0.02):
                advance(0)
        return original(*args, **options)

    monkeypatch.setattr(vitscope, function, held)
    return released


def choose_image(page, place):
    """Return the masks of its disc and of its mark."""
    card = page.locator("#outlines .gallery button").nth(place)
    card.click()
    expect(card).to_have_attribute("aria-pressed", "true")
    expect(page.locator("#sketch .board")).to_be_visible()
    number = int(card.get_attribute("title").rpartition("/")[2].removesuffix(".png"))
    return planted.draw(label := planted.LABELS[number % 2], label, number)[1:]


def click(page, point, **options):
    before, board = page.locator(".strokes .edge").count(), page.locator("#sketch .patches")
    size = board.bounding_box()
    board.click(position={"x": point[0] * size["width"], "y": point[1] * size["height"]}, force=True, **options)
    expect(page.locator(".strokes .edge")).to_have_count(before + 1)


def repeated(page, run, command):
    """Run a printed command into another folder, and return its JSON."""
    words = shlex.split(page.locator("#commands code", has_text=f"vitscope {command} ").text_content())
    code, out, err = run(*words[1:-1], f"{command}-again", "--json")
    assert code == 0, err
    return json.loads(out)


def test_from_clicks_to_an_exported_repair(serve, tab, run, cheat, tmp_path, monkeypatch, fits_a_phone_and_paper):
    model, train, test = cheat
    first = serve(model, train, test=test)
    page = tab(first.url + "#view=audit")
    expect(page.locator("#plan")).to_contain_text("so it will guess")
    click(page, planted.middle(choose_image(page, 0)[0]))
    expect(page.locator("#outlines")).to_contain_text("Mark something that is not the subject")
    plain = page.locator("#outlines img").nth(5).get_attribute("src")
    click(page, (0.5, 0.08), button="right")
    expect(page.locator("#outlines img").nth(5)).not_to_have_attribute("src", plain)
    click(page, (0.5, 0.92))
    page.click("#undo")
    expect(page.locator(".strokes .edge")).to_have_count(2)
    choose_image(page, 1)
    page.locator("#sketch button").nth(8 * 16 + 8).press("Space")
    expect(page.locator("#outlines figcaption b")).to_have_count(2)

    page.get_by_label("The name of a new cue").fill("sticker")
    page.keyboard.press("Enter")
    expect(page.locator("#wipe")).to_be_disabled()  # or it would clear the subject
    for place in range(4):
        click(page, planted.middle(choose_image(page, place)[1]))
    expect(page.locator("#outlines figcaption b")).to_have_count(4)
    expect(page.locator("#plan")).to_contain_text("your drawing of the subject and the cue “sticker”")
    fits_a_phone_and_paper(page)
    page.click("#run-audit")
    page.get_by_text("Read the findings, and repair").click()
    expect(page.locator("#cues h2")).to_contain_text("other than the subject: the drawn cue 'sticker'")
    expect(page.locator("#cues")).to_contain_text("estimated from your drawing")

    released = hold(monkeypatch, "repair")
    page.click("#run")
    expect(page.locator("#work progress")).to_be_visible()
    page.reload()
    expect(page.locator("#work progress")).to_be_visible()
    expect(page.locator("#run")).to_be_disabled()
    released.set()
    expect(page.locator("#repaired h2")).to_contain_text("The repair helped")
    assert released.calls == 1
    with page.expect_popup() as report:
        page.get_by_text("Open the report for a reviewer").click()
    expect(report.value.locator("body")).to_contain_text("sticker")
    page.get_by_text("Export the model").click()
    expect(page.locator("#exported")).to_contain_text("Wrote")
    fits_a_phone_and_paper(page)
    exported = hf.AutoModelForImageClassification.from_pretrained(next(tmp_path.glob("served/export-*")))
    repaired, pixels = vitscope.load(next(tmp_path.glob("served/*/repair.json")).parent), torch.rand(2, 3, 64, 64)
    zoo.assert_same(exported(pixels).logits.detach(), repaired.predict(pixels))

    outcome, address = page.locator("#repaired h2").text_content(), page.url.partition("#")[2]
    first.stop()
    shutil.rmtree(next(tmp_path.glob("served/drawings/current-*")))  # the audit has its own copy
    page = tab(f"{serve(model, train).url}#{address}")
    expect(page.locator("#run")).to_contain_text("Repair again")  # since there are no test images now
    expect(page.locator("#repaired h2")).to_have_text(outcome)
    expect(page.locator("#exported")).to_contain_text("Wrote")
    stored = json.loads(next(tmp_path.glob("served/audit-*/audit.json")).read_text())
    assert repeated(page, run, "audit")["cues"] == stored["cues"]
    assert repeated(page, run, "repair")["verdict"] == outcome
    page.get_by_text("Compare the heatmaps").click()
    explained = vitscope.explain(repaired, tmp_path / "train/0.png", method="random", check=False)
    expect(page.locator("#map2 h2")).to_have_text(f"{explained.label} · {explained.probability:.1%}")
    expect(page.locator("#map2")).to_contain_text("on Repair of C0")


def test_a_given_audits_findings_open_their_images_and_its_repair_can_be_stopped(serve, tab, cheat, monkeypatch):
    model, train, test = cheat
    audit = vitscope.audit(model, train, test=test, progress=False)
    url = serve(model, audit=audit).url
    page = tab(url + "#view=repair")
    page.locator(".cue img").first.click()
    page.locator("dialog", has_text="predicted as").click()

    def images_of(link):
        link.click()
        expect(page.locator("#list h2")).to_be_visible()
        expect(page.locator("#list")).to_have_attribute("aria-busy", "false")
        count, names = page.locator("#count").text_content(), page.locator("#list a").evaluate_all(TITLES)
        page.go_back()
        return int(count.split()[0]), [name.rpartition("/")[2] for name in names]

    count, names = images_of(page.get_by_text("Show the images of C0"))
    assert count == audit.cues[0].images == 20 and len({int(name[:-4]) % 2 for name in names}) == 1
    assert images_of(page.locator(".check", has_text="Leaks").get_by_role("link")) == (2, ["0.png", "100.png"])
    count, names = images_of(page.locator(".check", has_text="Weak slices").get_by_role("link").first)
    assert count == len(audit.slices[0].images) and audit.slices[0].images[0].endswith(f"/{names[0]}")

    page = tab(url + "#view=repair&cues=none")
    expect(page.locator("#repaired")).to_have_text("Nothing is ticked.")
    page.locator("input[value=C0]").press("Space")
    expect(page.locator("#commands")).to_contain_text("--ignore C0 ")
    hold(monkeypatch, "repair")
    page.click("#run")
    page.locator("#work").get_by_text("Stop").click()
    expect(page.locator("#run")).to_be_enabled()
    monkeypatch.setattr(vitscope, "repair", lambda *_, **__: 1 / 0)
    page.click("#run")
    expect(page.locator("#work .warning")).to_contain_text("That failed")


def finished(send, server):
    while "progress" in (work := json.loads(send(server, "/api/work")[1])["work"][-1]):
        time.sleep(0.05)
    return work


def test_a_folder_that_now_holds_another_audit_is_not_repaired(serve, ask, send, cheat, tmp_path):
    model, train, _ = cheat
    vitscope.audit(model, train, tmp_path / "audit", progress=False)
    server = serve(model, audit=tmp_path / "audit")
    question = {"audit": json.loads(send(server, "/api/workbench")[1])["audits"][0]["name"], "start": True}
    ask(server, "repair", cues=["C0"], **question)
    assert "result" in finished(send, server)
    vitscope.audit(model, train, tmp_path / "audit", limit=30, progress=False)
    ask(server, "repair", cues=["C1"], **question)
    assert "now holds another audit" in finished(send, server)["error"]


def test_an_audit_is_not_taken_for_that_of_other_data_or_another_command(serve, ask, send, cheat, tmp_path):
    def plan(**question):
        ask(server, "list-again")
        return ask(server, "audit", **question)["result"]

    model, train, _ = cheat
    Image.fromarray(planted.draw("blue", "blue", 0)[1]).save(tmp_path / "mask.png")
    table = train.read_text().replace("group", "mask").replace("train/0.png,blue,", "train/0.png,blue,mask.png")
    train.write_text(table)
    server = serve(model, train)
    name = plan(start=True)["name"]
    assert "result" in finished(send, server)
    assert "verdict" in plan()
    train.write_text(table.replace("train/2.png,blue", "train/2.png,red"))
    assert "verdict" not in plan()
    ask(server, "repair", audit=name, cues=["C0"], start=True)
    assert "had the label 'blue'" in finished(send, server)["error"]
    train.write_text(table)
    assert "verdict" in plan()

    vitscope.audit(model, train, tmp_path / "served" / name, limit=30, progress=False)
    assert plan()["name"] == f"{name}-2" and "verdict" not in plan()
    assert "no such audit" in ask(server, "findings", audit=name)["error"]
    Image.fromarray(planted.draw("blue", "blue", 0)[2]).save(tmp_path / "mask.png")
    assert not plan()["name"].startswith(name)
