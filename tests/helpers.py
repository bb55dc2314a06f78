import http.server
import inspect
import threading
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import typer
from PIL import Image
from zoo import assert_same

import vitscope
from vitscope.cli import app
from vitscope.sparse.base_trainer import Trainer


def draw_photos(tmp_path):
    """Two class folders of six noisy photos: teapots are red and goldfish blue."""
    generator = np.random.default_rng(0)
    for label, channel in (("teapot", 0), ("goldfish", 2)):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for number in range(6):
            colours = generator.integers(0, 100, (48, 60, 3), dtype=np.uint8)
            colours[..., channel] += 150
            Image.fromarray(colours).save(tmp_path / "photos" / label / f"{number}.png")
    return tmp_path / "photos"


def shrink_images(folder, side):
    for path in Path(folder).rglob("*.png"):
        Image.open(path).resize((side, side)).save(path)


@cache
def commands():
    """Each command of the command line, by its words, as in "features train"."""

    def under(command, words):
        if not hasattr(command, "commands"):
            yield " ".join(words), command
        for name, child in getattr(command, "commands", {}).items():
            yield from under(child, [*words, name])

    return dict(under(typer.main.get_command(app), []))


@contextmanager
def wrapped_functions(wrapper):
    """Within it, a call of a public function, also by a command, becomes `wrapper(function, *args, **options)`."""
    with ExitStack() as patches:
        for name, function in inspect.getmembers(vitscope, inspect.isfunction):
            for module in (vitscope, inspect.getmodule(function)):
                patches.enter_context(mock.patch.object(module, name, wraps(function)(partial(wrapper, function))))
        yield


@contextmanager
def stopped_at_step(number):
    """Stop the training in this block as Ctrl-C would, in the middle of this step, with a checkpoint before it."""
    take_step = Trainer.step

    def stopping(trainer, tokens):
        take_step(trainer, tokens)
        if trainer.done > number:  # the first trainer has moved, and any others have not
            raise KeyboardInterrupt

    with (
        mock.patch("vitscope.runs.checkpoints.SAVE_EVERY", -1),
        mock.patch.object(Trainer, "step", stopping),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


def check_resuming(train, out, step):
    """`train(out)`, stopped at this step, must go on from it and end as an unbroken run does."""
    unbroken = train(None)
    with stopped_at_step(step):
        train(out)
    take_step, taken = Trainer.step, []
    with mock.patch.object(Trainer, "step", lambda own, tokens: taken.append(own.done) or take_step(own, tokens)):
        same_weights(train(out), unbroken)
    assert taken[0] == step


def same_weights(first, second, tolerance=0.0):
    assert list(first) == list(second)
    for layer in first:
        assert first[layer].k == second[layer].k
        for ours, theirs in zip(first[layer].parameters(), second[layer].parameters(), strict=True):
            assert_same(ours, theirs, tolerance)


@contextmanager
def serving(handler):
    """The address of a server on this machine."""
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
