"""`Result`: what a public function returns. It has named fields, saves itself, and shows itself in a notebook."""

import os
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from vitscope.runs.files import make_folder
from vitscope.runs.records import Record


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def html(self) -> str:
        lines = [("th", self.header), *(("td", row) for row in self.rows)]
        cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in lines)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


class Viewable:
    """One view serves the terminal and the notebook."""

    def view(self) -> list[Table | str]:
        """The main figures, as tables and sentences."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(part)}</p>" if isinstance(part, str) else part.html() for part in self.view())


@dataclass(frozen=True, eq=False)
class Result(Record, Viewable):
    """A subclass documents its fields, and has `view` and `_write`."""

    def save(self, out: str | os.PathLike[str]) -> Any:
        """Write the files that the command writes.

        out: the folder for them.
        """
        return self._write(make_folder(out))

    def _write(self, folder: Path) -> Any:
        raise NotImplementedError
