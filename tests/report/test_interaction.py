"""The pages under a real mouse and keyboard, with Reload and Back."""

import shlex
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import zoo
from playwright.sync_api import expect

import vitscope
from vitscope.data.dataset import read_data, read_pixels
from vitscope.evaluation.verdict import Contest, judge


@pytest.fixture
def features(tiny_features, tmp_path):
    return vitscope.load_features(shutil.copytree(tiny_features.folder, tmp_path / "features"))


@pytest.fixture
def atlas(features, photos, tmp_path):
    vitscope.build_atlas(features, photos, tmp_path / "atlas", progress=False)
    return (tmp_path / "atlas/index.html").as_uri()


def test_a_name_is_kept_as_it_is_typed_and_rename_takes_the_saved_file(tab, run, atlas, features, tmp_path):
    page = tab(atlas)
    feature = page.locator(".card b").first.text_content()
    page.goto(f"{atlas}#{feature.replace('#', '%23')}")
    page.locator("#rename").press_sequentially("red fur")
    page.reload()
    expect(page.locator("#rename")).to_have_value("red fur")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "names.json")
    assert run("features", "rename", features.folder, "names.json")[0] == 0
    assert list(vitscope.load_features(features.folder).names.user_given.values()) == ["red fur"]


def test_search_ranks_by_the_labels_of_the_top_images(tab, atlas, tiny, features, photos):
    peaks = features[1].encode(tiny.hidden_states(read_pixels(read_data(photos), tiny.preprocess), [1])[1]).amax(1)
    page = tab(atlas + "#layer=1&q=teapot")
    expect(page.locator(".card").first).to_contain_text("top images")
    listed = [int(name.split("#")[1]) for name in page.locator(".card b").all_text_contents()]
    only_teapots = (peaks[6:].all(0) & ~peaks[:6].any(0)).nonzero()[:, 0].tolist()
    assert only_teapots and set(only_teapots) <= set(listed) and peaks[6:, listed[0]].all()


def test_neurons_images_and_class_tokens_open_at_the_top(tab, atlas, tiny, features, photos):
    page = tab(atlas)
    page.locator(".card").last.click()
    expect(page.locator("#view h2")).to_be_in_viewport()
    assert page.evaluate("scrollY") == 0
    page.go_back()
    page.fill("[name=q]", "L1:5")
    expect(page.locator(".card b")).to_have_text(["L1:5"])
    page.get_by_role("link", name="12 images").click()
    expect(page.locator("#cards figure")).to_have_count(12)
    page.goto(atlas + "#image=0&layer=1&patch=-1")
    expect(page.locator("#place")).to_have_text("Class token, block 1")
    token = tiny.hidden_states(read_pixels(read_data(photos)[:1], tiny.preprocess), [1])[1][0, 0]
    expect(page.locator("#view .card b").first).to_have_text(f"L1#{features[1].encode(token).argmax()}")


def test_a_double_click_rates_once_and_can_be_undone(tab, atlas):
    page = tab(atlas.replace("index.html", "rate.html"))
    expect(page.locator("#item")).to_have_attribute("aria-busy", "false")
    seen = page.locator("#item i").evaluate_all(
        "(all) => all.map((i) => i.parentNode.firstChild.src + i.style.cssText)"
    )
    page.dblclick("[data-answer=yes]")
    expect(page.locator("#item")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#count")).to_have_text("1 rated")
    page.keyboard.press("u")
    expect(page.locator("#count")).to_have_text("0 rated")
    expect(page.locator("#item")).to_have_attribute("aria-busy", "false")
    assert (
        page.locator("#item i").evaluate_all("(all) => all.map((i) => i.parentNode.firstChild.src + i.style.cssText)")
        == seen
    )


def test_the_shortcuts_command_follows_the_ticks_and_edit_takes_it(tab, run, features, photos, tmp_path):
    examples = [replace(example, label=number % 4) for number, example in enumerate(read_data(photos))]
    found = vitscope.find_shortcuts(features, examples, tmp_path / "s", progress=False)
    listed = Counter(feature["id"] for listing in found["classes"] for feature in listing["features"])
    (shared, times), *_, (other, _) = listed.most_common()
    assert times > 1 == listed[other]
    page = tab((tmp_path / "s/shortcuts.html").as_uri())
    page.locator(f"[value='{shared}']").first.check()
    page.check(f"[value='{other}']")
    page.goto("about:blank")
    page.go_back()
    page.reload()
    expect(page.locator(":checked")).to_have_count(times + 1)
    page.locator(f"[value='{shared}']").last.uncheck()
    expect(page.get_by_role("button", name="Copy")).to_be_visible()
    assert run(*shlex.split(page.locator("#command").text_content())[1:], "--out", "edited")[0] == 0
    zoo.assert_same(
        *(model.predict(zoo.pixels()) for model in (vitscope.load("edited"), vitscope.edit(features, other)))
    )


def test_an_evaluation_of_four_images_names_no_winner(tab, tiny, photos, tmp_path):
    vitscope.evaluate(tiny, photos, ["reslrp", "random"], "srg", limit=4, steps=3, out=tmp_path, progress=False)
    page = tab((tmp_path / "report.html").as_uri())
    expect(page.get_by_text("Cannot tell yet")).to_be_in_viewport()
    expect(page.locator("td b, td strong, td.best")).to_have_count(0)


def test_a_method_wins_only_if_it_beats_every_other():
    def scores(gain):
        return {str(image): image + gain * (1 + image / 100) for image in range(12)}

    assert judge([Contest("srg", {"a": scores(1), "b": scores(0)}, scores(-1))], 12).winners == {"srg": "a"}
    tied = {"a": scores(1), "b": scores(0), "c": scores(1) | {"0": 0.5}}
    assert not judge([Contest("srg", tied, None)], 12).winners
    assert not judge([Contest("srg", {"a": scores(1), "b": scores(0)}, scores(2))], 12).winners


def test_a_circuit_of_twelve_blocks_fits_the_window_and_a_group_opens_whole(tab, tmp_path):
    model = vitscope.load(zoo.shaken(zoo.timm_vit(depth=12)))
    features = vitscope.train_features(model, list(zoo.pixels(6)), features=32, k=4, steps=2, progress=False)
    circuit = vitscope.circuit(features, zoo.pixels()[0], nodes=3)
    page = tab(circuit.save(tmp_path / "c", progress=False).as_uri())
    for part in (page.locator(".node").first, page.locator(".node").last, page.locator("#graph figure")):
        expect(part).to_be_in_viewport(ratio=1)
    for node in circuit.nodes[:2]:
        page.click(f"[data-id='{node.id}']")
        page.fill("#name", f"name of {node.id}")
        page.fill("#group", "pair")
    for field in ("#pin", "#name", "#group"):
        expect(page.locator(field)).to_be_in_viewport(ratio=1)
    page.locator(".node").first.click()
    expect(page.locator("aside li")).to_contain_text([f"name of {node.id}" for node in circuit.nodes[:2]])
