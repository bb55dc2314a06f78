import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from vitscope.data import example as reading
from vitscope.data.dataset import readers
from vitscope.data.example import Composed, Example
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError

PREPROCESS = Preprocess((8, 8), (8, 8))


def test_a_slow_image_does_not_leave_the_other_threads_idle(monkeypatch):
    monkeypatch.setattr("vitscope.runs.workers.WORKERS", 2)
    monkeypatch.setattr("vitscope.data.dataset.WORKERS", 2)
    fifth_is_made = threading.Event()

    def compose(number):
        if number == 5:
            fifth_is_made.set()
        return torch.full((3, 8, 8), float(number or fifth_is_made.wait(5)))

    examples = [Example("swap", Composed(partial(partial, compose, number))) for number in range(9)]
    assert [int(read().pixels.max()) for read in readers(examples, PREPROCESS, 1)] == [1, *range(1, 9)]


@pytest.mark.parametrize(
    ("source", "is_in_worker"),
    [
        (lambda path: path, True),
        (str, True),
        (lambda path: np.array(Image.open(path)), True),
        (lambda path: Image.open(path).copy(), False),
        (lambda path: lambda: path, False),
    ],
)
def test_only_files_and_arrays_are_read_in_other_threads(source, is_in_worker, tmp_path, monkeypatch):
    threads, prepare = [], reading.prepare
    monkeypatch.setattr(reading, "prepare", lambda *given: threads.append(threading.get_ident()) or prepare(*given))
    Image.new("RGB", (9, 9)).save(tmp_path / "one.png")
    (read,) = readers([Example("one", source(tmp_path / "one.png"))], PREPROCESS, 1, photos=True)
    assert read().photo.size == (9, 9)
    assert (threads != [threading.get_ident()]) == is_in_worker


def test_an_error_in_a_users_data_belongs_to_its_own_image():
    good = Example("good", Image.new("RGB", (9, 9)))
    first, second, third = readers([good, Example("bad", lambda: 7), good], PREPROCESS, 4)
    assert first().pixels.shape == third().pixels.shape == (3, 8, 8) and first().photo is None
    with pytest.raises(InputError, match="not an image"):
        second()
