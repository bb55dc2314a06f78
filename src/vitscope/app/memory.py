"""What the workbench has saved in its output folder, which it reads again at each start.

Each result has a folder of its own, as its command would write it. A note in workbench/NAME.json holds its title and
what its view shows, so that nothing of the workbench's goes into a folder that a user ships. A note counts only while
its folder holds the result that it describes. Servers for several models can share one output folder.
"""

import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Literal

from pydantic import Field

from vitscope.errors import InputError
from vitscope.runs.files import write_json
from vitscope.runs.keys import digest, stamp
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
        contents: A hash of the result's own JSON files.
    """

    kind: Literal["audit", "circuit", "edit", "export", "repair"]
    title: str
    model: str
    link: Link
    reply: Json = Field(default_factory=dict)
    made: float = Field(default_factory=time.time)
    contents: str | None = None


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
            if not (is_wanted(saved) and (contents := _contents(self._out / file.stem))):
                continue
            self._notes[file.stem] = saved
            if contents != saved.contents:
                warnings.warn(
                    f"The workbench no longer lists {file.stem}, since a command has written another result there.",
                    stacklevel=2,
                )

    def keep(self, name: str, saved: Saved) -> None:
        saved = saved.model_copy(update={"contents": _contents(self._out / name)})
        write_json(self._out / NOTES / f"{name}.json", {"format_version": FIRST_FORMAT, **saved.model_dump()})
        self._notes[name] = saved

    def name_for(self, kind: str, description: Sequence[str], *made_from: object) -> str:
        """Return the folder of a result. Its name says what it holds, and ends in a hash of all that decides that.

        It is never a folder in which a command has since written something else.
        """
        words = "-".join(re.findall(r"[A-Za-z0-9]+(?:\.\d+)?", " ".join(description)))[:_LONGEST_DESCRIPTION]
        name = "-".join(filter(None, [kind, words.strip("-"), digest(*made_from)[:8]]))
        names = chain([name], (f"{name}-{number}" for number in count(2)))
        return next(each for each in names if each in self or not _contents(self._out / each))

    def leave_out(self, name: str) -> None:
        del self._notes[name]

    def __getitem__(self, name: str) -> Saved:
        saved = self._notes[name]
        if saved.contents != _contents(self._out / name):
            raise KeyError(name)
        return saved

    def __iter__(self) -> Iterator[str]:
        notes = self._notes.copy()  # another thread may add one
        return (name for name in sorted(notes, key=lambda name: notes[name].made) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _contents(folder: Path) -> str | None:
    """Return None if the folder holds no result. An ONNX export has no JSON file."""
    with suppress(OSError):  # a command is replacing the files
        indexes = [_json_key(file, stamp(file)) for file in sorted(folder.glob("[!.]*.json"))]
        sizes = [file.stat().st_size for file in folder.glob("model.onnx")]
        return digest(indexes, sizes) if indexes or sizes else None
    return None


@lru_cache(1024)
def _json_key(file: Path, version: object) -> str:
    """The date of a repair is left out, so that its note survives if its command is repeated."""
    return digest(re.sub(rb'"date": "[\d-]+"', b"", file.read_bytes()))
