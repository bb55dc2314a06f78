"""The saved state of a long job, so that an interrupted run can resume."""

import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from vitscope.runs.files import replacing

SAVE_EVERY = 30.0  # seconds; longer if saving would otherwise take over a twentieth of the time


class Checkpoint:
    """Made by `Run.checkpoint`. If the path is None, nothing is saved."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._due = time.monotonic() + SAVE_EVERY

    def read(self, device: torch.device | str = "cpu", kinds: Sequence[type] = ()) -> Any:
        """Return the saved state, or None if it is missing or damaged. It may hold instances of `kinds`."""

        def to_device(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=torch.device(device))

        try:
            with torch.serialization.safe_globals(list(kinds)):
                return self.path and torch.load(self.path, map_location=to_device, weights_only=True)
        except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError):
            return None

    def keep(self, state: Callable[[], Any], now: bool = False) -> None:
        """Save the state if a save is due, or if `now` is set."""
        if self.path and ((started := time.monotonic()) > self._due or now):
            _write(self.path, state())
            self._due = time.monotonic() + SAVE_EVERY * max(20 * (time.monotonic() - started) / 30, 1)


def _write(path: Path, state: Any) -> None:
    """Save the state straight to the file, since a copy in memory would be as large as the state."""
    with replacing(path) as temporary, temporary.open("wb") as file:
        try:
            torch.save(state, file)
        except BaseException as error:
            # The traceback holds torch's writer, which aborts Python if it is freed after the file has closed.
            traceback.clear_frames(error.__traceback__)
            # After a full disk or Ctrl-C, torch fails again as it closes its archive.
            if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError | KeyboardInterrupt):
                raise error.__context__ from None
            raise
