import numpy as np
import pytest
from helpers import draw_photos

import vitscope


@pytest.fixture
def medmnist(tmp_path):
    """Writes an .npz in MedMNIST's layout. Class c has stripes whose height grows with c."""

    def write(name, classes=2, side=28, each=4, **changes):
        generator, arrays = np.random.default_rng(0), {}
        for split in ("train", "val", "test"):
            labels = np.arange(classes).repeat(each)
            stripes = np.arange(side) // (1 + 3 * labels[:, None]) % 2 * 100
            noise = generator.integers(0, 20, (len(labels), side, side))
            arrays[f"{split}_images"] = (stripes[..., None] + noise).astype("u1")
            arrays[f"{split}_labels"] = labels[:, None]
        np.savez(tmp_path / name, **arrays | changes)
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A folder with photos/, a model/ that was trained on eight of them, and its model.onnx."""
    home = tmp_path_factory.mktemp("compact")
    compact = vitscope.train_compact(draw_photos(home), shots=4, epochs=12, progress=False)
    compact.save(home / "model")
    vitscope.export_compact(compact, home / "model.onnx")
    return home


@pytest.fixture(scope="session")
def baseline(trained):
    return vitscope.train_compact(trained / "photos", shots=1, epochs=1, condition="baseline", limit=1, progress=False)


@pytest.fixture
def untimed(monkeypatch):
    times = {"eager_fp32": 2, "onnx_fp32": 2, "onnx_int8": 1}
    monkeypatch.setattr("vitscope.compact.verification.milliseconds", lambda *_: times)
