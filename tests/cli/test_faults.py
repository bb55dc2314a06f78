"""Interruptions, full disks, rival runs, no network, several processes and several threads."""

import errno
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import timm
import torch
import zoo
from helpers import draw_photos, serving
from safetensors.torch import save_file

import vitscope
from vitscope.cli import main
from vitscope.models.response import _picture
from vitscope.runs.locks import claimed
from vitscope.tracing import forward

# Each long command: its arguments, and the file that holds its result.
COMMANDS = {
    "explain": ("explain photos/teapot --model MODEL --method reslrp --batch-size 1", "5.png"),
    "evaluate": ("evaluate photos --model MODEL --method reslrp --steps 2 --limit 5", "scores.csv"),
    "diagnose": ("diagnose photos --model MODEL --batch-size 1 --limit 4", "diagnosis.json"),
    "probe": ("probe photos --model MODEL --batch-size 1", "probe.json"),
    "atlas": ("features atlas FEATURES photos --batch-size 1", "atlas-data-*/L2.js"),
    "detectors": ("features detectors FEATURES photos --layers 0 --batch-size 4", "detectors.json"),
    "shortcuts": ("shortcuts groups.csv --features FEATURES --top 2", "shortcuts.json"),
    "circuit-eval": (
        "circuit-eval photos --features FEATURES --sizes 2,4 --method nodes --layers 1-2 --limit 4",
        "circuit-eval.json",
    ),
    "circuit": (
        "circuit photos/teapot/0.png --features FEATURES --nodes 4 --method reslrp --batch-size 1",
        "circuit.png",
    ),
    "edit": ("edit --features FEATURES --remove L1#3 --data photos --batch-size 1", "report.json"),
    "inspect": ("transcoder inspect TRANSCODER photos/teapot/0.png --data photos --batch-size 1", "image.json"),
}
# The pass at which to stop, for commands in which two thirds of all passes would be past the last image, or at the
# end of a layer.
STOPS = {"atlas": 11, "detectors": 3, "circuit": 9}
# The passes that a stop may cost, where that is more than the one pass that it cut short.
REPEATED = {
    "diagnose": 2,  # the unfinished image's
    "inspect": 1 + 1,  # the inspected image, and the unfinished one of the data
    "circuit": 2 + 3,  # finding the nodes, and the unfinished layer's heatmaps
    "evaluate": 3 + 4,  # finding the target of each finished image, and the unfinished image's passes
    "circuit-eval": 2 + 2,  # the same
}


@pytest.fixture(scope="module")
def transcoder(tiny, tmp_path_factory):
    home = tmp_path_factory.mktemp("transcoder")
    vitscope.train_transcoder(tiny, draw_photos(home), home / "out", features=16, k=4, steps=2, progress=False)
    return home / "out"


@pytest.fixture
def command(photos, tiny_folder, tiny_features, transcoder):
    rows = [f"photos/{label}/{n}.png,{label},{n % 2}" for label in ("teapot", "goldfish") for n in range(6)]
    (photos.parent / "groups.csv").write_text("\n".join(["image,label,group", *rows]))
    places = {"MODEL": tiny_folder, "FEATURES": tiny_features.folder, "TRANSCODER": transcoder}
    return lambda name: [places.get(word, word) for word in COMMANDS[name][0].split()]


def result(folder, name):
    (path,) = Path(folder).glob(COMMANDS[name][1])
    if name == "edit":
        return json.loads(path.read_text()) | {"out": None}
    if path.suffix == ".csv":  # without the seconds
        return [line.rsplit(",", 1)[0] for line in path.read_text().splitlines()]
    return path.read_bytes().replace(os.fsencode(Path(folder).absolute()), b"")  # where it was saved


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_resumes_after_ctrl_c_and_a_full_disk_leaves_its_result_intact(run, command, monkeypatch, name):
    call, passes, stop = forward._call, 0, None

    def counted(network, module, pixels, trace):
        nonlocal passes
        identifies_the_model = torch.equal(pixels[:1], _picture(tuple(pixels.shape[1:])))  # which every run does once
        if pixels.any() and not identifies_the_model:  # a read-out passes zeros
            passes += 1
            if passes == stop:
                raise KeyboardInterrupt
        return call(network, module, pixels, trace)

    monkeypatch.setattr(forward, "_call", counted)
    assert run(*command(name), "--out=intact")[0] == 0
    needed, stop, passes = passes, STOPS.get(name, 2 * passes // 3), 0

    with monkeypatch.context() as patch:
        patch.setattr("vitscope.runs.checkpoints.SAVE_EVERY", -1)
        code, _, err = run(*command(name), "--out=stopped")
        assert code == 130 and "run the same command" in err.lower()
    assert run(*command(name), "--out=stopped")[0] == 0
    assert 0 < passes - needed <= REPEATED.get(name, 1) < stop  # starting afresh would repeat `stop` passes
    assert result("stopped", name) == result("intact", name)
    assert not list(Path("stopped").glob(".*")) and not Path("stopped/vitscope-work").exists()

    def full(temporary, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    files = [path for path in Path("intact").rglob("*") if path.is_file() and path.suffix != ".jsonl"]
    before = [path.read_bytes() for path in files]
    monkeypatch.setattr(Path, "replace", full)
    code, _, err = run(*command(name), "--out=intact", "--limit=4", "--seed=1", *["--overwrite"] * (name == "probe"))
    assert code == 1 and "No space left" in err and "Traceback" not in err
    assert [path.read_bytes() for path in files] == before


def rival_runs(words):
    """Two separate runs of one command. The first hangs before it saves. The second tries, and then kills the first."""
    rank = os.environ.pop("RANK")
    del os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
    if rank == "0":
        Path("first.pid").write_text(str(os.getpid()))
        with mock.patch("vitscope.runs.run.Run.save", lambda *_: time.sleep(999)):
            main(words)
    while not any(path.stat().st_size for path in Path("out/progress").glob("*")):
        time.sleep(0.05)
    try:
        main(words)
    finally:
        os.kill(int(Path("first.pid").read_text()), signal.SIGKILL)


def test_a_second_run_is_refused_and_after_a_kill_it_takes_over(run, command, torchrun):
    first, second = torchrun(rival_runs, [*map(str, command("evaluate")), "--out=out"], check=False)
    assert (first.code, second.code) == (-signal.SIGKILL, 2) and "Another run is writing" in second.stderr
    assert run(*command("evaluate"), "--out=out")[0] == run(*command("evaluate"), "--out=intact")[0] == 0
    assert result("out", "evaluate") == result("intact", "evaluate")


@pytest.mark.parametrize("words", ["features train", "transcoder train", "compact train", "probe"])
def test_training_commands_claim_their_folder(run, photos, tiny_folder, tmp_path, words):
    with claimed(tmp_path / "out"):
        code, _, err = run(*words.split(), photos, "--out=out", *["--model", tiny_folder] * ("compact" not in words))
    assert code == 2 and "Another run" in err


def test_two_processes_explain_as_one_does(run, command, torchrun):
    explain = *command("explain"), "--limit=3", "--save-raw", "--json", "--method=random"
    alone = json.loads(run(*explain, "--out=one")[1])
    assert json.loads(torchrun(*explain, "--out=two").stdout.replace("two/", "one/")) == alone
    arrays = [Path(entry["arrays"]) for entry in alone["written"]]
    assert len(arrays) == 3
    for path in arrays:
        one, two = (torch.tensor(np.load(file)["relevance"]) for file in (path, Path("two") / path.name))
        for method in range(2):  # each on its own scale
            zoo.assert_same(two[method], one[method], 1e-5)


def test_two_processes_evaluate_as_one_does(run, command, torchrun):
    evaluate = *command("evaluate"), "--method=random", "--json"
    assert json.loads(torchrun(*evaluate, "--out=two").stdout)["images"] == 5 and run(*evaluate, "--out=one")[0] == 0
    one, two = result("one", "evaluate")[1:], result("two", "evaluate")[1:]
    assert len(one) == 5 * 2
    for first, second in zip(one, two, strict=True):
        (*names, score), (*others, other) = first.split(","), second.split(",")
        assert names == others and float(score) == pytest.approx(float(other), abs=1e-4)


def test_threads_disturb_neither_each_other_nor_a_model_in_training(tmp_path):
    models, pixels, done = [zoo.model("dinov2"), zoo.model("torchvision")], zoo.pixels(2), threading.Event()
    alone = [vitscope.explain(model, pixels[0], 1).relevance for model in models]

    def train():
        torch.manual_seed(0)
        module = zoo.module("wrapper").train()
        optimiser = torch.optim.SGD(module.parameters(), 0.01)
        for _ in range(40):
            module(pixels).square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        return list(module.parameters())

    def explain(number):
        found = [vitscope.explain(models[number], pixels[0], 1)]
        while not done.is_set():
            found.append(vitscope.explain(models[number], pixels[0], 1))
        found[-1].save(tmp_path / f"{number}.png")
        return found

    undisturbed = train()
    with ThreadPoolExecutor(2) as pool:
        explaining = pool.map(explain, (0, 1))
        try:
            trained = train()
        finally:
            done.set()
        for found, expected in zip(explaining, alone, strict=True):
            assert len(found) > 1 and all(torch.allclose(own.relevance, expected, atol=1e-6) for own in found)
    assert all(torch.allclose(*pair, atol=1e-6) for pair in zip(trained, undisturbed, strict=True))


def test_with_no_network_a_cached_model_loads_and_another_gets_one_line(tiny_folder, tmp_path):
    class Dead(http.server.BaseHTTPRequestHandler):
        def handle(self):
            pass

    small, commit = "test_vit.r160_in1k", "0" * 40
    for cached in (tmp_path / "hub/models--someone--tiny", tmp_path / f"hub/models--timm--{small}"):
        shutil.copytree(tiny_folder, cached / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text(commit)
    save_file(timm.create_model(small).state_dict(), cached / "snapshots" / commit / "model.safetensors")
    script = f"""if True:
        import vitscope, vitscope.cli
        print(vitscope.load("someone/tiny").preprocess, vitscope.load("timm/{small}").preprocess)
        for name in ("timm/vit_tiny_patch16_224", "open_clip/ViT-B-32/openai"):
            try:
                vitscope.load(name)
            except vitscope.InputError as error:
                print(error)
        vitscope.cli.main()"""
    with serving(Dead) as address:
        own = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "hub"), "no_proxy": "127.0.0.1"}
        ran = subprocess.run(
            [sys.executable, "-c", script, "explain", "--model", "someone/other"],
            env=os.environ | own, cwd=tmp_path, capture_output=True, text=True, timeout=200,
        )  # fmt: skip
    assert "40×40" in ran.stdout and ran.returncode == 2, ran.stderr
    assert "160×160" in ran.stdout and ran.stdout.count("is not cached") == 2
    assert len(ran.stderr.splitlines()) == 1 and "out of reach" in ran.stderr


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory"), None])
def test_running_out_of_memory_suggests_a_smaller_batch(run, command, monkeypatch, error):
    def fail(*_):
        raise error or torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr("vitscope.explanations.batch_explainer.explain_batch", fail)
    code, _, err = run(*command("explain"))
    assert code == 1 and "--batch-size" in err


def test_users_text_stays_text_in_terminals_pictures_and_cells(run, photos, tiny_folder, tmp_path):
    label = "=1+$\\x$ <script>[red]--\x1b[2J"
    (tmp_path / "labels.json").write_text(json.dumps([label, *"bcde"]))
    options = photos / "teapot/0.png", "--model", tiny_folder, "--labels=labels.json", "--target=0"
    code, out, err = run("explain", *options, "--out=a.svg")
    assert code == 0 and "[red]" in out and "\x1b" not in out + err
    assert not [own for own in ElementTree.parse(tmp_path / "a.svg").iter() if own.tag.endswith("script")]
    assert run("evaluate", *options, "--method=random", "--out=e")[0] == 0
    assert ",'=1+" in (tmp_path / "e/scores.csv").read_text()
    assert "<script>[" not in (tmp_path / "e/report.html").read_text()
