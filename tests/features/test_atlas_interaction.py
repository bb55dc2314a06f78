"""The atlas and the rating page under a real mouse and keyboard, with Reload and Back."""

import re
import shutil

import pytest
from helpers import draw_photos
from playwright.sync_api import expect

import vitscope
from vitscope.data.dataset import read_data, read_pixels


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture(scope="module")
def features(tiny_features, tmp_path_factory):
    return vitscope.load_features(shutil.copytree(tiny_features.folder, tmp_path_factory.mktemp("copy") / "features"))


@pytest.fixture(scope="module")
def atlas(features, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("atlas")
    vitscope.build_atlas(features, photos, folder, progress=False)
    return (folder / "index.html").as_uri()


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
    renamed = shutil.copytree(features.folder, tmp_path / "renamed")
    assert run("features", "rename", renamed, "names.json")[0] == 0
    assert list(vitscope.load_features(renamed).names.user_given.values()) == ["red fur"]


@pytest.mark.filterwarnings("error")
def test_a_saved_file_has_only_what_changed_and_replaces_no_newer_name(tab, atlas, features, tmp_path):
    page, renamed = tab(atlas), shutil.copytree(features.folder, tmp_path / "renamed")
    first, second = page.locator(".card b").all_text_contents()[:2]

    def type_and_import(feature, name):
        page.goto(f"{atlas}#{feature.replace('#', '%23')}")
        expect(page.locator("#view h2")).to_contain_text(feature)
        page.fill("#rename", name)
        with page.expect_download() as download:
            page.click("#save")
        return vitscope.rename_features(renamed, download.value.path())

    type_and_import(first, "typed")
    assert type_and_import(first, "typed again") == {first: "typed again"}
    vitscope.rename_features(renamed, {first: "by command"})
    assert type_and_import(second, "other") == {first: "by command", second: "other"}
    with pytest.warns(UserWarning, match=f"{first} keeps the name 'by command'"):
        assert type_and_import(first, "late")[first] == "by command"


def test_clear_matches_stay_first_in_any_order_and_plurals_match(tab, atlas):
    page = tab(atlas + "#q=teapots&sort=id")
    expect(page.locator(".card").first).to_contain_text("top images")
    first = page.locator(".card b").first.text_content()
    page.evaluate("(id) => { units.get(id).labels = [index.labels.indexOf('teapot'), null, null]; show(); }", first)
    expect(page.locator(".card b").first).not_to_have_text(first)
    expect(page.locator("[name=kind] option, [name=sort] [value=coherence]")).to_have_count(2)


def test_an_example_opens_a_patch_that_lists_its_unit_and_alt_left_does_not_move_it(tab, atlas):
    page = tab(atlas + "#L1:5")
    expect(page.locator("#view figcaption").first).to_contain_text(re.compile("· (teapot|goldfish)$"))
    page.locator("#view .strip a").first.click()
    expect(page.locator("#view .card b").first).to_have_text("L1:5")
    page.goto(atlas + "#image=0&layer=1&patch=5")
    expect(page.locator("#place")).to_have_text("Row 1, column 1, block 1")
    event = "new KeyboardEvent('keydown', { key: 'ArrowLeft', altKey: true, bubbles: true, cancelable: true })"
    assert page.locator(".patches").evaluate(f"(grid) => grid.dispatchEvent({event})")


def test_search_ranks_by_the_labels_of_the_top_images(tab, atlas, tiny, features, photos):
    peaks = features[1].encode(tiny.hidden_states(read_pixels(read_data(photos), tiny.preprocess), [1])[1]).amax(1)
    page = tab(atlas + "#layer=1&q=teapot")
    expect(page.locator(".card").first).to_contain_text("top images")
    listed = [int(name.split("#")[1]) for name in page.locator(".card b").all_text_contents()]
    only_teapots = (peaks[6:].all(0) & ~peaks[:6].any(0)).nonzero()[:, 0].tolist()
    assert only_teapots and set(only_teapots) <= set(listed) and peaks[6:, listed[0]].all()
    by_label = page.locator(".card b").all_text_contents()
    page.evaluate("index.labels[index.labels.indexOf('teapot')] = 'kettle'; show();")  # only the folder says "teapot"
    expect(page.locator(".card").first).to_contain_text("top images")
    assert page.locator(".card b").all_text_contents() == by_label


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
