"""What the workbench still knows after a restart, and what a link means then."""

import json
import shutil

import pytest
import zoo
from PIL import Image
from playwright.sync_api import expect

import vitscope
from vitscope.data.dataset import read_data


def test_an_edit_an_upload_and_a_circuit_outlive_a_restart(serve, tab, tiny, features, photos, fits_a_phone_and_paper):
    first = serve(tiny, photos, features=features)
    page, dropped = tab(first.url + "#view=features"), photos.parent / "my cat.png"
    Image.open(photos / "teapot/0.png").rotate(180).save(dropped)
    expect(page.locator("#photo img")).to_be_visible()
    page.set_input_files("#file", dropped)
    expect(page.locator("#photo")).to_contain_text("my cat.png")
    page.click("#draw")
    page.click("#draw", force=True)  # a second press does not drop it
    expect(page.locator("#circuit")).to_contain_text("each node's examples")
    circuit = page.url
    with page.expect_popup() as report:
        page.get_by_text("Open it as a page").click()
    expect(report.value.locator(".node").first).to_be_visible()
    assert list(features.folder.glob("examples-*/L*.json"))

    feature = page.locator(".feature a").first.text_content()
    page.get_by_label(f"Remove {feature}", exact=True).click()
    page.get_by_text("Save the edit").click()
    page.get_by_text("Compare the heatmaps").click()
    expect(page.locator("#map2")).to_contain_text(f"on {feature} removed.")
    edit, score = page.url, page.locator("#map2 h2").text_content()
    page.get_by_role("link", name="Saved").click()
    page.locator("#results input").first.fill("Without the handle")
    page.keyboard.press("Enter")
    expect(page.locator("[name=model2] option").last).to_have_text("Without the handle")
    fits_a_phone_and_paper(page)

    first.stop()
    second = serve(tiny, photos, features=features, port=first.port)
    page.goto(edit)
    page.reload()
    expect(page.locator("body")).to_contain_text("open the URL that it printed in another tab, and then reload")
    tab(second.url)
    page.reload()
    expect(page.locator("#map2")).to_contain_text("on Without the handle.")
    expect(page.locator("#map2 h2")).to_have_text(score)
    expect(page.locator("#photo")).to_contain_text("my cat.png")
    page.goto(circuit)
    expect(page.locator("#circuit img")).to_be_visible()
    assert report.value.reload().ok

    page.get_by_role("link", name="Images").click()
    expect(page.locator("#uploads a")).to_contain_text("my cat.png")
    fits_a_phone_and_paper(page)
    page.locator("#uploads").get_by_text("Remove").click()
    expect(page.locator("#uploads a")).to_have_count(0)
    assert dropped.exists()


def test_a_link_shows_its_own_photo_or_says_that_it_cannot(serve, ask, key, tiny, photos):
    shutil.copy(photos / "goldfish/2.png", photos / "teapot/copy.png")
    moved, rewritten, copy = (key(photos / name) for name in ("goldfish/0.png", "goldfish/1.png", "teapot/copy.png"))
    running = serve(tiny, photos)
    before = ask(running, "classes", image=moved)["result"]
    assert "result" in ask(running, "classes", image=rewritten)
    (photos / "goldfish/0.png").rename(photos / "teapot/moved.png")
    shutil.copy(photos / "teapot/1.png", photos / "goldfish/1.png")

    restarted = serve(tiny, photos)
    after = ask(restarted, "classes", image=moved)["result"]
    assert (after["picture"], after["name"], after["label"]) == (before["picture"], "teapot/moved.png", "teapot")
    assert ask(restarted, "classes", image=copy)["result"]["name"] == "teapot/copy.png"
    for server in running, restarted:
        assert "it was changed or removed" in ask(server, "classes", image=rewritten)["error"]


def test_a_link_to_an_image_in_memory_never_shows_another(serve, ask, tiny, photos):
    images = [Image.open(path) for path in sorted(photos.glob("teapot/*"))]
    link = ask(serve(tiny, images), "images")["result"]["images"][0]["image"]
    assert "result" in ask(serve(tiny, images), "classes", image=link)
    assert "no such image" in ask(serve(tiny, images[::-1]), "classes", image=link)["error"]


def test_only_this_models_whole_results_are_remembered(serve, ask, send, key, tiny, features, photos, tmp_path):
    def saved(*args):
        return [each["title"] for each in json.loads(send(serve(*args), "/api/workbench")[1])["saved"]]

    server, image = serve(tiny, photos, features=features), key(photos / "teapot/0.png")
    for number in range(3):
        ask(server, "edit", image=image, scales={f"L1#{number}": 2}, save=True)
    assert saved(tiny) == ["L1#0 times 2", "L1#1 times 2", "L1#2 times 2"]
    assert saved(vitscope.load(zoo.shaken(zoo.module("vit"), seed=1))) == []

    shutil.rmtree(next(tmp_path.glob("served/edit-L1-0-times-2-*")))
    next(tmp_path.glob("served/edit-L1-1-*/*.safetensors")).write_bytes(b"")
    with pytest.warns(UserWarning, match="leaves out edit-L1-1-"):
        assert saved(tiny) == ["L1#2 times 2"]


def test_uploads_are_not_read_as_data(serve, send, tiny, photos):
    send(serve(tiny, photos, out=photos / "out"), "/api/uploads?name=a.png", (photos / "teapot/0.png").read_bytes())
    assert len(list(photos.rglob("*.png"))) == 13 and len(read_data(photos)) == 12


def test_a_link_to_a_view_that_the_server_lacks_says_so(serve, tab, tiny):
    expect(tab(serve(tiny).url + "#view=features").locator("#notice")).to_contain_text("with --features")
