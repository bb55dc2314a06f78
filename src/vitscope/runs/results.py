"""`Result`: what a public function returns. It has named fields, saves itself, and shows itself in a notebook."""

import os
from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from vitscope.runs.files import make_folder
from vitscope.runs.records import Record
from vitscope.runs.saving import saving

# Of every JSON file that is written for people and their programs. What vitscope itself opens again is an `Artefact`.
REPORT_VERSION = 1


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def html(self) -> str:
        lines = [("th", self.header), *(("td", row) for row in self.rows)]
        cells = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in lines)
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


class Viewable:
    """One view serves the terminal and the notebook alike."""

    def view(self) -> list[Table | str]:
        """Return the main figures, as tables and sentences."""
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(part)}</p>" if isinstance(part, str) else part.html() for part in self.view())


@dataclass(frozen=True, eq=False)
class Result(Record, Viewable):
    """A subclass documents its fields, and implements `view` and `_write`."""

    def save(self, out: str | os.PathLike[str]) -> Any:
        """Write the same files that the command writes.

        Args:
            out: The folder for them.

        Returns:
            None, except that an atlas returns the path of its page.
        """
        with saving():
            return self._write(make_folder(out))

    def _write(self, folder: Path) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Report(Result):
    """A result that is written as a JSON file of its own, and so states that file's `format_version`."""

    format_version: int = field(default=REPORT_VERSION, kw_only=True, repr=False)
