import os

import numpy as np
import pytest
import transformers
import zoo
from PIL import Image

import vitscope
from vitscope.cli import main

LABELS = ["tabby, tabby cat", "tiger cat", "golden retriever", "teapot", "goldfish"]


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


@pytest.fixture
def photos(tmp_path):
    """Two class folders of six noisy photos: teapots are red and goldfish blue."""
    generator = np.random.default_rng(0)
    for label, channel in (("teapot", 0), ("goldfish", 2)):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for number in range(6):
            colours = generator.integers(0, 100, (48, 60, 3), dtype=np.uint8)
            colours[..., channel] += 150
            Image.fromarray(colours).save(tmp_path / "photos" / label / f"{number}.png")
    return tmp_path / "photos"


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
