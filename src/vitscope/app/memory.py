"""What the workbench has saved in its output folder, which it reads again at each start.

Each result has a folder of its own, as its command would write it. A note in workbench/NAME.json holds its title and
what its view shows, so that nothing of the workbench's goes into a folder that a user ships. Deleting a result's folder
makes the workbench forget it. Servers for several models can share one output folder.
"""

import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from vitscope.errors import InputError
from vitscope.runs.files import write_json
from vitscope.runs.keys import digest
from vitscope.runs.stored_json import FIRST_FORMAT, Json, Stored, read_stored

NOTES = "workbench"
_LONGEST_DESCRIPTION = 40  # characters in a folder's name

Link = dict[str, str]  # the entries of the page's URL that show something


class Saved(Stored):
    """The note on one result.

    Attributes:
        kind: The command that makes such a result.
        title: Its name on the page, which the user may change.
        model: The `model_key` of the model that it was made for.
        link: Where the page shows it.
        reply: What is shown there.
        made: When it was made, in seconds since 1970.
    """

    kind: Literal["audit", "circuit", "edit", "export", "repair"]
    title: str
    model: str
    link: Link
    reply: Json = Field(default_factory=dict)
    made: float = Field(default_factory=time.time)


class Memory(Mapping[str, Saved]):
    """The notes on the results in `out`, by the names of their folders, from the oldest to the newest."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self._notes: dict[str, Saved] = {}

    def read(self, is_wanted: Callable[[Saved], bool]) -> None:
        """Take in the notes of earlier runs. A damaged one does not keep the server from starting."""
        for file in (self._out / NOTES).glob("[!.]*.json"):
            try:
                saved = read_stored(file, Saved, "Delete it.")
            except InputError as error:
                warnings.warn(f"The workbench leaves out {file.stem}. {error}", stacklevel=2)
                continue
            if (self._out / file.stem).is_dir() and is_wanted(saved):
                self._notes[file.stem] = saved

    def keep(self, name: str, saved: Saved) -> None:
        write_json(self._out / NOTES / f"{name}.json", {"format_version": FIRST_FORMAT, **saved.model_dump()})
        self._notes[name] = saved

    def leave_out(self, name: str) -> None:
        del self._notes[name]

    def __getitem__(self, name: str) -> Saved:
        saved = self._notes[name]
        if not (self._out / name).is_dir():
            raise KeyError(name)
        return saved

    def __iter__(self) -> Iterator[str]:
        notes = self._notes.copy()  # another thread may add one
        return (name for name in sorted(notes, key=lambda name: notes[name].made) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def folder_name(kind: str, description: Sequence[str], *made_from: object) -> str:
    """Return a name that says what the folder holds, and ends in a hash of everything that decides its contents."""
    words = re.findall(r"[A-Za-z0-9]+(?:\.\d+)?", " ".join(description))
    return "-".join(filter(None, [kind, "-".join(words)[:_LONGEST_DESCRIPTION].strip("-"), digest(*made_from)[:8]]))
