import json
import shutil
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

import vitscope
from vitscope.data.example import Example
from vitscope.data.image_ids import image_id

expect.set_options(timeout=30_000)


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as servers:
        yield lambda *args, **options: servers.enter_context(
            vitscope.serve(*args, **{"out": tmp_path / "served", "port": 0, "progress": False} | options)
        )


@pytest.fixture
def send():
    """One request to a server of the test's own, as (status, body). A dict goes as JSON."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(server, path, body=None, token=True, **headers):
        if isinstance(body, dict):
            body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
        if token:
            headers["Cookie"] = f"vitscope-{server.port}={server.token}"
        request = urllib.request.Request(f"http://127.0.0.1:{server.port}{path}", body, headers)
        try:
            with opener.open(request, timeout=60) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    return send


@pytest.fixture
def ask(send):
    """The outcome of one queued question: its "result" or its "error"."""

    def ask(server, kind, **question):
        status, body = send(server, f"/api/{kind}?slot=a", question)
        assert status == 200, body
        return json.loads(body.splitlines()[-1])

    return ask


@pytest.fixture
def key(tiny):
    """The server's key for an image's file."""
    return lambda path: image_id(Example(path.name, path), tiny.preprocess)


@pytest.fixture
def fits_a_phone_and_paper():
    """Check the view that a page shows: nothing is wider than a phone or than paper, and paper has no buttons."""

    def check(page):
        overflow = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate(overflow) == 0
        page.set_viewport_size({"width": 700, "height": 1000})
        page.emulate_media(media="print")
        assert page.evaluate(overflow) == 0
        assert not page.locator("nav:visible, .action:visible, .copy:visible").count()
        clipped = "(all) => all.filter((each) => each.scrollWidth > each.clientWidth + 1).length"
        assert not page.locator("footer code, .scroll").evaluate_all(clipped)
        page.emulate_media(media="screen")
        page.set_viewport_size({"width": 1280, "height": 800})
        assert not page.locator(".scroll").evaluate_all(clipped)

    return check


@pytest.fixture
def features(tiny_features, tmp_path):
    without_examples = shutil.ignore_patterns("examples-*")  # which other tests leave in the shared folder
    return vitscope.load_features(shutil.copytree(tiny_features.folder, tmp_path / "sae", ignore=without_examples))
