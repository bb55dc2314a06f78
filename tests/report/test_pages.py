import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import vitscope
from vitscope.report.heatmaps import overlay

MARKUP = "<img src=x onerror=document.title='ran'>"
CHECK = """<script>
onload = () => document.body.dataset.drawn = [...document.images].map(i => +(i.naturalWidth > 0)).join('')
</script>"""


@pytest.fixture
def browser(require, tmp_path):
    """Opens a file with no network, and returns the document after its scripts have run."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        require("Chromium is not installed")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
        "--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]  # fmt: skip

    def open_page(file):
        return subprocess.run(
            [program, *flags, "--dump-dom", file.as_uri()], capture_output=True, text=True, timeout=180
        ).stdout

    return open_page


def test_the_report_opens_offline_and_text_stays_text(browser, tiny, photos, tmp_path):
    (photos / "teapot/0.png").rename(photos / "teapot/a&amp;b.png")
    vitscope.evaluate(tiny, photos / "teapot", {MARKUP: "reslrp", r"$\frac{$": "random"}, steps=3, out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:)', page)
    (tmp_path / "checked.html").write_text(page + CHECK, encoding="utf-8")
    document = browser(tmp_path / "checked.html")
    assert f'data-drawn="{"1" * 13}"' in document  # the curves, and six images for each method
    assert "&lt;img src=x" in document and "<title>ran" not in document and "a&amp;amp;b.png" in document


def test_the_overlay_puts_heat_where_the_relevance_is():
    relevance = np.zeros((32, 32), np.float32)
    relevance[0:8, 24:32], relevance[24:32, 0:8] = 1, -1
    drawn = overlay(Image.new("RGB", (400, 100), "grey"), relevance)
    (red, _, blue), against, idle = (drawn.getpixel(place) for place in ((350, 12), (50, 88), (200, 50)))
    assert red > blue + 50 and against[2] > against[0] and len(set(idle)) == 1
