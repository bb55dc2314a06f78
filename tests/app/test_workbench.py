"""Each job of the workbench, in Chromium."""

import base64
import io
import threading
from dataclasses import replace

import talkers
import torch
import transformers as hf
import zoo
from PIL import Image
from playwright.sync_api import expect

import vitscope
from vitscope.app.heatmaps import _overlay
from vitscope.data.images import SAMPLE
from vitscope.drawing.heatmaps import outlined

MARKUP = "<img src=x onerror=document.title='ran'>"
HAND_OVER = """([kind, name, content]) => {
    const files = new DataTransfer();
    files.items.add(new File([Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0))], name));
    const event = kind === "drop" ? new DragEvent(kind, { dataTransfer: files }) : new ClipboardEvent(kind, { clipboardData: files });
    document.dispatchEvent(event);
}"""  # noqa: E501


def percent(share):
    return f"{100 * share:.1f}%"


def test_classes_contrasts_and_two_maps_side_by_side(serve, tab, tiny, photos):
    other = vitscope.load(zoo.shaken(zoo.module("vit"), seed=1), labels=[MARKUP, *"bcde"])
    page, photo = tab(serve(tiny, photos, versus=other).url), photos / "goldfish/0.png"
    page.locator("#classes .class", has_text="teapot").click()
    explanation = vitscope.explain(tiny, photo, 3)
    expect(page.locator("#map h2")).to_have_text(f"teapot · {percent(explanation.probability)}")
    expect(page.locator("#check b")).to_have_text(explanation.check.verdict)
    page.get_by_label("Why not goldfish?").press("Enter")
    expect(page.locator("#map h2")).to_contain_text("teapot vs goldfish")
    expect(page.locator("#commands")).to_contain_text("--target 'teapot vs goldfish'")
    page.select_option("#heatmap [name=method]", "reslrp")
    page.reload()
    expect(page.locator("#map")).to_contain_text("reslrp on")
    expect(page.locator("#map h2")).to_contain_text("teapot vs goldfish")

    page.fill("[name=target]", "1")
    page.press("[name=target]", "Enter")
    page.click("#compare")
    expect(page.locator("#map2 h2")).to_contain_text("b ·")
    expect(page.locator("#classes2")).to_contain_text(MARKUP)
    with page.expect_download() as download:
        page.click("#snapshot")
    picture = Image.open(download.value.path())
    assert picture.format == "PNG" and picture.width > 2000 and len(picture.getcolors(2**24)) > 1000
    assert page.title() != "ran"


def test_a_region_is_outlined_as_in_a_saved_figure(tiny, photos):
    plain = vitscope.explain(tiny, photos / "teapot/0.png", method="random", check=False)
    region = torch.zeros_like(plain.relevance, dtype=torch.bool)
    region[8:24, 8:24] = True
    drawn = _overlay(replace(plain, outline=region))
    assert drawn == outlined(_overlay(plain), region.numpy())
    assert drawn.getpixel((drawn.width // 4, drawn.height // 2)) == (0, 255, 0)


def test_browsing_with_filters(serve, tab, tiny, photos):
    (photos / "teapot/0.png").rename(photos / f"teapot/{MARKUP}.png")
    explained = vitscope.explain(tiny, sorted(photos.glob("*/*")), method="random", check=False, progress=False)
    wrong = sum(e.label != label for e, label in zip(explained, ["goldfish"] * 6 + ["teapot"] * 6, strict=True))
    middle = sorted(100 * e.probability for e in explained)[7:9]
    page = tab(serve(tiny, photos).url + "#view=images")
    expect(page.locator(".gallery a")).to_have_count(12)
    page.select_option("[name=only]", "wrong")
    expect(page.locator("#count")).to_have_text(f"{wrong} images; page 1 of 1")
    page.select_option("[name=only]", "")
    page.fill("[name=least]", str(sum(middle) / 2))
    page.press("[name=least]", "Tab")
    expect(page.locator("#count")).to_have_text("4 images; page 1 of 1")
    page.go_back()
    page.select_option("[name=label]", "teapot")
    expect(page.locator("#count")).to_have_text("6 images; page 1 of 1")
    page.get_by_title(MARKUP).press("Enter")
    expect(page.locator("#photo")).to_contain_text(MARKUP)
    assert page.title() != "ran"


def test_a_broken_upload_a_closed_tab_and_two_tabs_leave_it_working(serve, tab, key, tiny, photos):
    server, photo = serve(tiny), photos / "teapot/0.png"
    first, closed = tab(server.url), tab(server.url + "#method=rise")
    second = tab(f"{server.url}#image={key(SAMPLE.with_name('coffee.png'))}")
    closed.close()
    first.set_input_files("#file", {"name": "broken.png", "mimeType": "image/png", "buffer": b"no picture"})
    expect(first.locator("#notice")).to_contain_text("broken.png")
    for kind in ("drop", "paste"):
        first.evaluate(HAND_OVER, [kind, f"{kind}.png", base64.b64encode(photo.read_bytes()).decode()])
        expect(first.locator("#photo")).to_contain_text(f"{kind}.png")
    first.set_input_files("#file", photo)
    expect(first.locator("#photo")).to_contain_text("0.png")
    expect(first.locator("#map h2")).to_contain_text(percent(vitscope.explain(tiny, photo, check=False).probability))
    expect(second.locator("#photo")).to_contain_text("coffee.png")
    expect(second.locator("#map img")).to_be_visible()


def test_the_brush_the_donor_and_the_slider(serve, tab, tiny, photos):
    page, photo = tab(serve(tiny, photos).url + "#view=hide&target=teapot"), photos / "goldfish/0.png"

    def shows(**change):
        after = vitscope.occlude(tiny, photo, "teapot", **change).target.probabilities[1]
        expect(page.locator("#scores tr", has_text="teapot").first).to_contain_text(percent(after))

    cells = page.locator("#brush .patches button")
    cells.nth(4).drag_to(cells.nth(6))
    expect(page.locator("#commands")).to_contain_text("--patches 4-6")
    cells.nth(9).press("Space")
    page.keyboard.press("Shift+ArrowDown")
    expect(page.locator("#commands")).to_contain_text("--patches 4-6,9,13")
    shows(patches="4-6,9,13")
    page.click("#borrow")
    page.locator(".gallery a").nth(6).click()
    shows(patches="4-6,9,13", donor=photos / "teapot/0.png")
    page.click("#donor")
    page.fill("#top", "5")
    shows(top=5)
    expect(page.locator("#curves .now")).to_be_visible()


def test_prompts_for_clip_and_for_a_vision_language_model(serve, tab):
    text = zoo.TEXT | {"vocab_size": len(talkers.VOCABULARY), "max_position_embeddings": 40}
    clip = zoo.shaken(hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=zoo.HF, projection_dim=16)))
    page = tab(serve(vitscope.load(clip, tokenizer=talkers.tokenizer())).url)
    expect(page.locator("#map")).to_contain_text("Type what to look for")
    page.fill("[name=target]", "a cat")
    page.press("[name=target]", "Enter")
    expect(page.locator("#map h2")).to_contain_text("a cat")

    page = tab(serve(talkers.model("llava")).url)
    page.fill("[name=prompt]", "What?")
    page.fill("[name=answer]", "a cat sits")
    page.press("[name=answer]", "Enter")
    page.locator(".answer button", has_text="cat").click()
    expect(page.locator("#map h2")).to_contain_text("cat ·")


def test_features_are_listed_steered_traced_and_saved(serve, tab, tiny, features, photos, tmp_path):
    page = tab(serve(tiny, photos, features=features).url + "#view=features&layer=1&target=teapot")
    pixels = tiny.preprocess(Image.open(photos / "goldfish/0.png"))[None]
    strongest = f"L1#{features[1].encode(tiny.hidden_states(pixels, [1])[1])[0, 1 + 3].argmax()}"
    page.locator("#picker .patches button").nth(3).click()
    expect(page.locator("#firing h2")).to_have_text("Row 0, column 3, block 1")
    expect(page.locator(".feature a").first).to_have_text(strongest)
    page.get_by_text("Find examples").click()
    expect(page.locator(".feature img").first).to_be_visible()

    page.get_by_label(f"Remove {strongest}", exact=True).click()
    expect(page.locator("#commands")).to_contain_text(f"{strongest}=0.0")
    page.get_by_label(f"Factor of {strongest}", exact=True).fill("8")
    page.keyboard.press("Enter")
    steered = vitscope.edit(features, scale={strongest: 8}, model=tiny).predict(pixels)
    expect(page.locator("#edit tr", has_text="teapot").first).to_contain_text(percent(steered.softmax(1)[0, 3]))
    page.get_by_text("Save the edit").click()
    folder = page.locator("#edit code").text_content()
    assert folder.startswith("…/served/edit-")
    saved = vitscope.load(tmp_path / folder.removeprefix("…/"))
    zoo.assert_same(saved.predict(pixels), steered)

    page.click("#draw")
    expect(page.locator("#circuit img")).to_be_visible()
    with page.expect_popup() as report:
        page.get_by_text("Open it as a page").click()
    expect(report.value.locator(".node").first).to_be_visible()


def test_the_contrastive_heatmap_is_shown_while_the_default_measures(serve, tab, tiny, photos, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("vitscope.attribution.measured.best_candidates", lambda *_: released.wait(60) and [0])
    page = tab(serve(tiny, photos).url)
    expect(page.locator("#map")).to_contain_text("Still measuring. This is contrastive-reslrp")
    expect(page.locator("#map .body")).to_have_css("opacity", "1")
    first = page.locator("#map img").get_attribute("src")
    assert not page.locator("#check b").count()
    released.set()
    expect(page.locator("#map")).to_contain_text("measured-reslrp (combined) on")
    assert page.locator("#map img").get_attribute("src") != first


def test_a_brushed_region_stays_on_another_models_patches(serve, tab, tiny, photos):
    finer = hf.ViTForImageClassification(hf.ViTConfig(**zoo.HF | {"patch_size": 4}))
    other = vitscope.load(finer, labels=tiny.labels, resize="squash", mean=0.5, std=0.5)
    page = tab(serve(tiny, photos, versus=other).url + "#view=hide&patches=1,2,5,6")
    expect(page.locator("#commands")).to_contain_text("--patches 1-2,5-6")
    page.select_option("#hide [name=model]", index=1)
    # The first model sees columns 9 to 41 and rows 4 to 36 of 50×40. So the region is 0.34-0.66 by 0.1-0.5 of it.
    expect(page.locator("#commands")).to_contain_text("--patches 11-12,19-20,27-28")
    assert page.locator("#brush [aria-pressed=true]").count() == 6
    page.select_option("#hide [name=model]", index=0)
    expect(page.locator("#commands")).to_contain_text("--patches 1-2,5-6")


def test_a_crop_is_shown_and_the_true_class_can_be_contrasted(serve, tab, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("vitscope.metrics.hiding.TOP_CLASSES", 2)
    photo = Image.new("RGB", (900, 300), (200, 200, 200))
    rarest = tiny.labels[int(tiny.predict(tiny.preprocess(photo)[None]).argmin())]
    page = tab(serve(tiny, [(photo, rarest)]).url)
    expect(page.locator("#photo .warning")).to_contain_text("sees only the 21% of this photo")
    shown = Image.open(io.BytesIO(base64.b64decode(page.locator("#photo img").get_attribute("src").split(",")[1])))
    assert [round(shown.getpixel((x, 85))[0], -1) for x in (20, 256, 490)] == [70, 200, 70]
    page.locator("#classes .against").nth(2).click()
    expect(page.locator("#map h2")).to_contain_text(f"vs {rarest.partition(',')[0]}")


def test_a_features_heatmap_leaves_the_prediction_in_place(serve, tab, tiny, features, photos, fits_a_phone_and_paper):
    page = tab(serve(tiny, photos, features=features).url + "#view=features&target=teapot")
    page.locator(".feature .factor").first.fill("1e39")
    page.keyboard.press("Enter")
    expect(page.locator("#edit .warning")).to_be_visible()
    page.locator("#undoing button").click()
    expect(page.locator("#edit")).to_contain_text("Remove or steer")
    fits_a_phone_and_paper(page)

    def open_a_features_heatmap():
        page.locator(".feature a").first.click()
        page.select_option("#heatmap [name=method]", "activation-map")
        expect(page.locator("#map")).to_contain_text("activation-map on")

    open_a_features_heatmap()
    fits_a_phone_and_paper(page)
    page.get_by_role("link", name="Features").click()
    expect(page.locator("#classes .class[aria-pressed=true]")).to_contain_text("teapot")
    open_a_features_heatmap()
    page.get_by_role("link", name="Images").click()
    page.locator(".gallery a").nth(1).click()
    expect(page.locator("#map")).to_contain_text("measured-reslrp")
    expect(page.locator("#heatmap [name=method] option:checked")).to_have_text("default")
    expect(page.locator("[name=target]")).to_have_value("")
    page.get_by_role("link", name="Hide").click()
    expect(page.locator("#scores table")).to_be_visible()
    fits_a_phone_and_paper(page)
