import numpy as np
import talkers
from PIL import Image

import vitscope
from vitscope.drawing.heatmaps import overlay

MARKUP = "<img src=x onerror=document.title='ran'>"


def test_the_report_opens_offline_and_text_stays_text(browser, tiny, photos, tmp_path):
    (photos / "teapot/0.png").rename(photos / "teapot/a&amp;b.png")
    vitscope.evaluate(tiny, photos / "teapot", {MARKUP: "reslrp", r"$\frac{$": "random"}, steps=3, out=tmp_path)
    drawn, text = browser(tmp_path / "report.html", "return [drawn(), document.body.textContent]")
    assert drawn == [True] * 13  # the curves, and six images for each method
    assert MARKUP in text and "a&amp;b.png" in text


def test_clicking_a_word_shows_its_heatmap(browser, tmp_path):
    answer = f"a cat </script>{MARKUP} {{{{ 1 }}}} $x^$"
    e = vitscope.explain(talkers.model("llava"), talkers.photo(), prompt=MARKUP, answer=answer)
    e.save(tmp_path / "grid.png")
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


def test_the_overlay_puts_heat_where_the_relevance_is():
    relevance = np.zeros((32, 32), np.float32)
    relevance[0:8, 24:32], relevance[24:32, 0:8] = 1, -1
    drawn = overlay(Image.new("RGB", (400, 100), "grey"), relevance)
    (red, _, blue), against, idle = (drawn.getpixel(place) for place in ((350, 12), (50, 88), (200, 50)))
    assert red > blue + 50 and against[2] > against[0] and len(set(idle)) == 1
