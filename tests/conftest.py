import json
import os
import re
import shutil
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import talkers
import torch
import transformers
import zoo
from helpers import draw_photos
from process_pair import ProcessPair
from tour import take_tour

import vitscope
from vitscope.cli import main

LABELS = ["tabby, tabby cat", "tiger cat", "golden retriever", "teapot", "goldfish"]


def pytest_addoption(parser):
    parser.addoption("--no-bfloat16", action="store_true", help="run as on a processor without bfloat16 instructions")
    parser.addoption("--simulate-gpu", action="store_true", help="run tests/devices on a stand-in for a GPU")


def pytest_configure(config):
    if config.getoption("--simulate-gpu"):
        from devices import simulated_gpu

        simulated_gpu.install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, a file stays in one worker, and so do all files that share a costly fixture. Those go first."""
    shared = {item.path: name for name in ("tour", "torchrun") for item in items if name in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(shared.get(item.path, item.nodeid.partition("::")[0])))
    items.sort(key=lambda item: item.path not in shared)


@pytest.fixture(scope="session", autouse=True)
def processor(request):
    """Applies --no-bfloat16, and gives the patches that do the same in another process."""
    if not request.config.getoption("--no-bfloat16"):
        yield {}
        return
    capabilities = {name: value for name, value in torch.cpu.get_capabilities().items() if "bf16" not in name}
    name, replacement = "torch.cpu.get_capabilities", partial(dict, capabilities)
    with mock.patch(name, replacement):
        yield {name: replacement}


def unavailable(reason):
    """Skip on a user's machine; never in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def require():
    return unavailable


@pytest.fixture(scope="session")
def vit_base():
    try:
        return vitscope.load("google/vit-base-patch16-224", device="cpu")
    except vitscope.InputError as error:
        unavailable(str(error))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved classifier that resizes to 40 and crops 32."""
    folder = tmp_path_factory.mktemp("tiny")
    module = zoo.module("vit")
    module.config.id2label = dict(enumerate(LABELS))
    module.save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return vitscope.load(tiny_folder, device="cpu")


@pytest.fixture(scope="session")
def tiny_features(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    return vitscope.train_features(
        tiny, draw_photos(folder), folder / "out", features=48, k=6, steps=40, progress=False
    )


@pytest.fixture(scope="session")
def tour(tmp_path_factory):
    """What every command wrote, printed and returned: see `tour.Tour`. Copy a file before you change it."""
    return take_tour(tmp_path_factory.mktemp("tour"))


@pytest.fixture
def photos(tmp_path):
    return draw_photos(tmp_path)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command line in an empty folder, and return (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        return stopped.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def torchrun(tmp_path_factory, processor):
    """Runs a job in the two workers of one real `torch.distributed.run`, which starts once for the session.

        torchrun("features", "train", photos, "--json").stdout      # a command line of vitscope
        first, second = torchrun(function, photos)                  # a top-level function of a test file

    It returns both ranks, each with `code`, `stdout`, `stderr` and `returned` (the function's value). `.stdout` of the
    pair is what both printed. Each job runs in new processes, with the test's environment variables.

    Keyword arguments:
        patch: Values to set in both processes, by dotted name, as `{"vitscope.runs.checkpoints.SAVE_EVERY": -1}`.
            The test's own `monkeypatch.setattr` does not reach them.
        cwd: The working folder. By default it is the test's, which the `run` fixture sets to `tmp_path`.
        check: Whether an exit code other than 0 fails the test. True by default.
        timeout: Seconds after which the job is stopped and the test fails.
    """
    if not hasattr(os, "fork"):
        unavailable("The shared workers need os.fork")
    pair = ProcessPair(tmp_path_factory.mktemp("torchrun"), processor)
    yield pair.run
    pair.stop()


@pytest.fixture(scope="session")
def chromium():
    """One Chromium for the session, which can reach only this machine."""
    from playwright.sync_api import sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        unavailable("Chromium is not installed")
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture
def tab(chromium):
    """Opens an address in a new tab of one window of 1280×800. A script's error fails the test."""
    window, errors = chromium.new_context(viewport={"width": 1280, "height": 800}), []

    def open_tab(address):
        page = window.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        return page

    yield open_tab
    window.close()
    assert not errors


DRIVER = """() => {
  const $ = (query) => document.querySelector(query), $$ = (query) => [...document.querySelectorAll(query)];
  const drawn = () => [...document.images].map((image) => image.naturalWidth > 0);
  const settle = () => new Promise((done) => setTimeout(done, 300));
  const enter = (field, value) => {
    field.value = value;
    for (const kind of ["input", "change"]) field.dispatchEvent(new Event(kind, { bubbles: true }));
  };
  settle()
    .then(async () => { SCRIPT })
    .then((result) => ({ result }), (error) => ({ error: String(error) }))
    .then((outcome) => console.log("outcome " + JSON.stringify({ ...outcome, title: document.title })));
}"""


@pytest.fixture
def browser(chromium):
    """`browser(file, script, address="")` opens a saved page with no network, and returns what the script returns.

    The script is the body of an async function that acts as a user would. It can call `$`, `$$`, `drawn()` (whether
    each image has loaded), `enter(field, value)` and `await settle()`. Timers run on virtual time, so waiting is free.
    `address` is added to the file's URL, as "#unit=3". The pages that one test opens share their local storage.

    The test fails if the page links to the network, if any script throws, or if markup in the data ran and set the
    title to "ran".
    """

    def open_page(file, script, address=""):
        assert not re.search(r'(src|href)="(https?:)?//', file.read_text(encoding="utf-8"))
        errors = []
        with closing(window.new_page()) as page:
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(file.absolute().as_uri() + address)
            with page.expect_console_message(lambda said: said.text.startswith("outcome "), timeout=120_000) as message:
                page.evaluate(DRIVER.replace("SCRIPT", script))
                clock = {"policy": "pauseIfNetworkFetchesPending", "budget": 20_000}
                window.new_cdp_session(page).send("Emulation.setVirtualTimePolicy", clock)
            outcome = json.loads(message.value.text.removeprefix("outcome "))
        assert not errors and "error" not in outcome and outcome["title"] != "ran", (errors, outcome)
        return outcome.get("result")

    with closing(chromium.new_context(viewport={"width": 1300, "height": 900}, offline=True)) as window:
        yield open_page


@pytest.fixture(scope="session")
def namer():
    text = zoo.TEXT | {"vocab_size": len(talkers.VOCABULARY), "max_position_embeddings": 64}
    clip = zoo.shaken(
        transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=zoo.HF, projection_dim=16))
    )
    return vitscope.load(clip, tokenizer=talkers.tokenizer())
