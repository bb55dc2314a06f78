import pickle
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from audits import planted

import vitscope
from vitscope.audits import swaps
from vitscope.audits.originals import Originals
from vitscope.data import example as reading
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess

SIZE = planted.SIDE, planted.SIDE
COLOUR = Preprocess(SIZE, SIZE)
BYTES = 3 * planted.SIDE**2


def counted(images, preprocess=COLOUR):
    reads = Counter()

    def read(index):
        reads[index] += 1
        return images[index]

    return Originals([Example(str(index), partial(read, index)) for index in range(len(images))], preprocess), reads


def drawings(count):
    return [example.source for example in planted.examples(count, "own")]


@pytest.mark.parametrize(
    ("image", "preprocess"),
    [
        (drawings(1)[0], COLOUR),
        (drawings(1)[0], replace(COLOUR, bgr=True)),
        (drawings(1)[0], COLOUR.with_channels(1)),
        (torch.linspace(-9, 9, BYTES).view(3, *SIZE), COLOUR),
        (COLOUR(drawings(1)[0]) + 1e-4, COLOUR),
    ],
)
def test_a_kept_image_has_exactly_the_pixels_that_were_read(image, preprocess):
    originals, reads = counted([image], preprocess)
    expected = reading.prepare(image, preprocess).pixels.clone()
    with originals.keeping():
        for _ in range(3):
            pixels = originals.reader(0)().pixels
            assert torch.equal(pixels, expected)
            pixels.zero_()
    assert reads == {0: 1}


def test_images_are_kept_up_to_a_size_and_only_for_a_run(monkeypatch):
    monkeypatch.setattr("vitscope.audits.originals.MOST_KEPT", 2 * BYTES)
    originals, reads = counted(drawings(3))
    with originals.keeping():
        for index in (0, 1, 2) * 2:
            originals.as_seen(index)
    assert reads == {0: 1, 1: 1, 2: 2}
    for _ in range(2):
        originals.as_seen(0)
    assert reads[0] == 3


def test_a_clean_version_is_given_only_when_it_is_asked_for():
    image, clean = drawings(2)
    originals = Originals([Example("one", image, clean=clean)], COLOUR)
    with originals.keeping():
        for _ in range(2):
            assert originals.reader(0)().clean is None
            assert torch.equal(originals.reader(0, with_clean=True)().clean, COLOUR(clean))


def test_two_threads_that_need_one_file_decode_it_once(tmp_path, monkeypatch):
    decoded, prepare = [], reading.prepare

    def slowly(source, preprocess):
        decoded.append(source)
        time.sleep(0.05)
        return prepare(source, preprocess)

    monkeypatch.setattr(reading, "prepare", slowly)
    drawings(1)[0].save(tmp_path / "one.png")
    originals = Originals([Example("one", tmp_path / "one.png")], COLOUR)
    with originals.keeping(), ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda read: read().pixels, [originals.reader(0), originals.reader(0)])
    assert len(decoded) == 1 and torch.equal(first, second)


class Watched(torch.utils.data.Dataset):
    def __init__(self, examples):
        self.examples, self.threads, self.reads = examples, set(), 0

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.threads.add(threading.current_thread())
        self.reads += 1
        return self.examples[index].source, self.examples[index].label


def test_a_users_data_set_is_read_in_their_thread_and_swapped_in_others(audited, cheat, monkeypatch):
    composing, painted_over = Counter(), swaps.painted_over

    def watched(*given):
        composing[threading.current_thread() is threading.main_thread()] += 1
        return painted_over(*given)

    monkeypatch.setattr(swaps, "painted_over", watched)
    data = Watched(planted.examples(60, "own"))
    result = vitscope.audit(cheat, data, progress=False)
    assert data.threads == {threading.main_thread()}
    assert composing[False] > 100 and not composing[True]
    assert data.reads < 8 * len(data)
    assert result.cues == audited.cues  # those of the same images as files

    data.reads = 0
    vitscope.repair(result, ignore=[cue.id for cue in result.cues[:2]], progress=False)
    assert data.threads == {threading.main_thread()}
    assert composing[True] < 10  # for the pictures
    assert data.reads < 6 * len(data)


def test_a_finished_audit_holds_no_images(audited):
    survey = audited._findings.survey
    assert len(pickle.dumps(survey.originals)) < len(survey.examples) * BYTES / 4
