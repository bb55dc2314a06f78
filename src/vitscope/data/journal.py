"""Results that survive an interruption: one JSON line each, appended as they are made. It imports no torch."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from vitscope.data.files import make_folder
from vitscope.data.locks import claimed


def digest(*parts: Any) -> str:
    """A short key for settings, tensors and bytes."""
    hashed = hashlib.sha256()
    for part in parts:
        if hasattr(part, "detach"):
            part = part.detach().float().cpu().numpy().tobytes()
        hashed.update(part if isinstance(part, bytes) else repr(part).encode())
    return hashed.hexdigest()[:16]


class Journal:
    """Remembers computed values by key, in `path` if there is one."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.computed = 0
        self._entries: dict[str, Any] = {}
        if path:
            make_folder(path.parent)
            for line in path.read_bytes().splitlines() if path.exists() else ():
                try:
                    key, value = json.loads(line)
                except (ValueError, TypeError):
                    continue  # a line cut off by a kill: its value is computed again
                self._entries[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._entries:
            self.put(key, compute())
        return self._entries[key]

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def remove(self) -> None:
        """Once the work is done."""
        if self.path:
            self.path.unlink(missing_ok=True)

    def put(self, key: str, value: Any) -> None:
        self._entries[key] = value
        self.computed += 1
        if self.path:
            with self.path.open("ab") as file:  # one write, so that the lines of several processes do not mix
                file.write(f"\n{json.dumps([key, value])}".encode())  # a new line even after a cut-off one


@contextmanager
def resuming(folder: Path | None, key: str) -> Iterator[Journal]:
    """Claim the folder, and keep a journal there until the work succeeds."""
    with claimed(folder) if folder else nullcontext():
        journal = Journal(folder and folder / f".progress-{key}.jsonl")
        yield journal
        journal.remove()
