"""Results that survive an interruption. Each is appended to a file as one JSON line. This file imports no torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vitscope.runs.files import make_folder


class Journal:
    """Remembers computed values by key, and stores them in `path` if it is not None."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.computed = 0
        self._entries: dict[str, Any] = {}
        if path:
            for line in path.read_bytes().splitlines() if path.exists() else ():
                try:
                    key, value = json.loads(line)
                except (ValueError, TypeError):
                    continue  # the process was killed in mid-line, so this value is computed again
                self._entries[key] = value

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self._entries:
            self.put(key, compute())
        return self._entries[key]

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def put(self, key: str, value: Any) -> None:
        self._entries[key] = value
        self.computed += 1
        if self.path:
            make_folder(self.path.parent)
            with self.path.open("ab") as file:  # a single write, so that the lines of several processes do not mix
                file.write(f"\n{json.dumps([key, value])}".encode())  # start a new line, in case the last was cut off
