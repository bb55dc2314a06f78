"""The ways in which people and spreadsheets write one value."""

import re
from collections.abc import Iterable
from unicodedata import normalize

_NUMBER = re.compile(r"-?\d+([.,]\d+)?E[+-]\d\d|-?\d+(\.0+|,00?)", re.IGNORECASE)
_MISSING = {"NA", "#N/A", "<NA>", "NaN", "nan", "NULL"}  # as R, spreadsheets, pandas and databases write it


def plain(text: str) -> str:
    """With composed accents, and a whole number such as 1.0, 1,0 or 1E+00 as 1."""
    if _NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return normalize("NFC", text)


def spelling_key(text: str) -> str:
    """Equal for texts that differ only in letter case, spaces, the width of letters or a final full stop."""
    return " ".join(plain(normalize("NFKC", text)).casefold().split()).removesuffix(".")


def missing_marks(cells: Iterable[str]) -> set[str]:
    """Return the cells that stand for no value. Among codes in capitals, such as EU and SA, NA is one more code."""
    values = set(cells) - {""}
    return values & _MISSING - ({"NA"} if len(values) > 1 and all(map(str.isupper, values)) else set())
