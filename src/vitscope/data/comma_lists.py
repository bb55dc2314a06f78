"""Comma-separated names, as on a command line. A name that contains a comma is quoted, as in a CSV."""

import csv
import io
from collections.abc import Iterable, Sequence

from vitscope.errors import InputError


def split_commas(text: str) -> list[str]:
    return [name for row in csv.reader(io.StringIO(text, newline=None), skipinitialspace=True) for name in row]


def join_commas(names: Iterable[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(names)
    return text.getvalue()


def parse_names(flag: str, values: Sequence[str]) -> list[str] | None:
    """The names in a flag that may be repeated, or hold commas. A name that contains a comma is quoted."""
    return [name for value in values for name in split_commas(value)] or None


def parse_numbers(flag: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise InputError(f"{flag} is {text!r}. Give whole numbers with commas between them, as in 16,32.")
    return [int(part) for part in parts]
