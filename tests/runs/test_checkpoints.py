"""A long job that fills the disk, or is interrupted as it saves, loses nothing that it had saved."""

import errno
import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vitscope.runs.checkpoints import Checkpoint


@pytest.mark.parametrize("cause", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("room", [0, 300, 100_000, 400_900])
def test_a_failed_save_raises_its_cause_and_leaves_the_earlier_state(tmp_path, monkeypatch, room, cause):
    class Filling(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > room:
                raise cause
            return super().write(content)

    checkpoint = Checkpoint(tmp_path / "state.pt")
    checkpoint.keep(lambda: "earlier", now=True)
    with monkeypatch.context() as patch, pytest.raises(type(cause), check=lambda error: error is cause):
        patch.setattr(Path, "open", lambda path, mode: Filling(path, mode))
        checkpoint.keep(lambda: torch.zeros(100_000), now=True)
    assert checkpoint.read() == "earlier" and list(tmp_path.iterdir()) == [checkpoint.path]


INTERRUPTED_SAVES = """
import gc, pathlib, sys
from vitscope.runs.checkpoints import Checkpoint

checkpoint = Checkpoint(pathlib.Path(sys.argv[1]))
checkpoint.keep(lambda: "earlier", now=True)
for step in ("__enter__", "__exit__"):
    def interrupt(frame, event, _):
        if (event, frame.f_code.co_name, frame.f_globals["__name__"]) == ("call", step, "torch.serialization"):
            raise KeyboardInterrupt
    try:
        sys.setprofile(interrupt)
        checkpoint.keep(lambda: "later", now=True)
    except KeyboardInterrupt:
        print("interrupted")
    gc.collect()
print(checkpoint.read())
"""


def test_python_survives_ctrl_c_as_torch_opens_or_closes_its_archive(tmp_path):
    """A failure aborts Python once torch's writer is collected, so this runs in a process of its own."""
    command = [sys.executable, "-c", INTERRUPTED_SAVES, tmp_path / "state.pt"]
    assert subprocess.check_output(command, text=True).split() == ["interrupted", "interrupted", "earlier"]
