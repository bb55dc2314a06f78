"""Saving the state of a long job needs no second copy of it, and a full disk loses nothing."""

import errno
import io
import tracemalloc
from pathlib import Path

import pytest
import torch

from vitscope.runs.checkpoints import Checkpoint


def test_the_state_is_not_gathered_in_memory(tmp_path):
    state = [torch.full((100_000,), float(number)) for number in range(20)]
    checkpoint = Checkpoint(tmp_path / "state.pt")
    tracemalloc.start()
    checkpoint.keep(lambda: state, now=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(tensor.nbytes for tensor in state) / 4
    assert torch.equal(torch.stack(checkpoint.read()), torch.stack(state))


@pytest.mark.parametrize("room", [0, 300, 100_000, 400_900])
def test_a_full_disk_is_named_and_leaves_the_earlier_state(tmp_path, monkeypatch, room):
    class Filling(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(content)

    checkpoint = Checkpoint(tmp_path / "state.pt")
    checkpoint.keep(lambda: "earlier", now=True)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "open", lambda path, mode: Filling(path, mode))
        checkpoint.keep(lambda: torch.zeros(100_000), now=True)
    assert checkpoint.read() == "earlier" and list(tmp_path.iterdir()) == [checkpoint.path]
