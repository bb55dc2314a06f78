"""What commands print on stdout."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from vitscope.runs.processes import is_follower
from vitscope.runs.progress import printable
from vitscope.runs.results import Table as ViewTable, Viewable


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_line(text: str) -> None:
    print(printable(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(Text(name), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table, "")


def print_result(result: Viewable, json: bool, *footer: str) -> None:
    """Print a result as JSON, or as its view followed by `footer`. Under torchrun, only the main process prints."""
    if is_follower():
        return
    if json:
        return print_json(result)
    print_view([*result.view(), *footer])


def print_view(parts: Iterable[ViewTable | str]) -> None:
    for part in parts:
        if isinstance(part, str):
            print_line(part)
        else:
            print_table(*part)
