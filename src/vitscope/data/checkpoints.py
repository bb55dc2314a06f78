"""A training run's state between two of its steps."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from vitscope.data.files import write_bytes


def write_checkpoint(path: Path, state: Any) -> None:
    content = io.BytesIO()  # given a file, torch would hide that the disk is full
    torch.save(state, content)
    write_bytes(path, content.getbuffer())


def read_checkpoint(path: Path) -> Any:
    """None if there is none, or if it was damaged after it was written: training makes it again."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (RuntimeError, OSError, EOFError, ValueError, pickle.UnpicklingError):
        return None
