"""The interface of every kind of table, and writing CSV files whose cells a spreadsheet never runs as formulas."""

import csv
import io
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bs4.dammit import UnicodeDammit

from vitscope.data.listing import Naming
from vitscope.errors import InputError
from vitscope.runs.files import write_text

PROBED = 20  # a column's contents are judged by this many of its cells
EXPORT_ADVICE = "export the labels as a CSV with a row for each image, or the images as a folder for each class."
_FORMULA = re.compile(r"[' ]*[=+\-@\t\r\n]")  # with any apostrophes, so that removing one undoes adding one


class Table(ABC):
    """Rows with named columns. A column is read only when it is asked for.

    Attributes:
        name: What messages call the table.
        folder: Where the files that it names are looked for.
        header: The column names.
        embedded: The columns that hold images themselves.
        declared: The columns whose class names the table declares. Their spelling is never changed.
        notes: Sentences that say what was ignored.
    """

    def __init__(self, name: object, folder: Path, header: Sequence[str]) -> None:
        self.name, self.folder, self.header = str(name), folder, list(header)
        self.embedded: list[str] = []
        self.declared: dict[str, Naming] = {}
        self.notes: list[str] = []

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def column(self, name: str) -> Sequence[str]:
        """Each cell as text, which is empty where there is no value."""

    def first_part(self, name: str) -> Sequence[str]:
        """The cells in the first of the table's files."""
        return self.column(name)

    def probe(self, name: str) -> list[str]:
        """A few cells that are not empty."""
        cells = self.column(name)
        return [cell for cell in cells[:: len(cells) // PROBED + 1] if cell]

    def place(self, row: int) -> str:
        return f"row {row + 1}"

    def image(self, name: str, row: int) -> Any:
        """The image in a cell of an embedded column."""
        raise NotImplementedError

    def version(self, name: str) -> str | None:
        """A key that changes with any image of an embedded column, or None if only reading them all would show that."""
        return None

    def image_name(self, row: int) -> str:
        return str(row)


def cell_text(value: Any) -> str:
    """A typed cell as a CSV would hold it. Equal texts share their memory."""
    if isinstance(value, list) and len(value) == 1:
        return cell_text(value[0])
    if value is None or value != value:
        return ""
    return sys.intern(str(int(value) if isinstance(value, float) and value.is_integer() else value).strip())


def column_key(name: str) -> str:
    """File Name, file-name and FileName are all file_name."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    content = read_bytes(path)
    return (UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or "") if content else ""


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, table_text(header, rows))


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([_not_a_formula(cell) for cell in row] for row in (header, *rows))
    return text.getvalue()


def _not_a_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unguarded(cell: str) -> str:
    """Return a CSV cell without the apostrophe that keeps a spreadsheet from running it."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell
