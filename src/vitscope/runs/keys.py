"""Keys that change when their content does. It imports no torch."""

import hashlib
import os
from pathlib import Path
from typing import Any


def digest(*parts: Any) -> str:
    """Return a short key for settings, tensors and bytes. Stored artefacts hold such keys, so never change this."""
    hashed = hashlib.sha256()
    for part in parts:
        if hasattr(part, "detach"):
            part = part.detach().float().cpu().numpy().tobytes()
        hashed.update(part if isinstance(part, bytes) else repr(part).encode())
    return hashed.hexdigest()[:16]


def stamp(path: str | Path) -> tuple[int, int]:
    """Return the file's size and modification time, which change when it is rewritten."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
