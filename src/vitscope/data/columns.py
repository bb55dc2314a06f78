"""Finding the role of each column of a table, and reading the labels."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from vitscope.data.comma_lists import split_commas
from vitscope.data.label_sets import Several
from vitscope.data.listing import some
from vitscope.data.source import flag
from vitscope.data.spelling import spelling_key
from vitscope.data.splits import standard_split
from vitscope.data.tables import Table, column_key
from vitscope.errors import InputError, did_you_mean

IMAGE_NAMES = {
    f"{thing}{joint}{kind}".strip("_")
    for thing in ("", "image", "img", "file", "photo", "picture", "image_file")
    for joint in ("", "_")
    for kind in ("", "id", "name", "path", "url")
} - {""}
LABEL_NAMES = {
    f"{thing}{joint}{kind}".strip("_")
    for thing in ("label", "labels", "class", "classes", "cls", "category", "target", "diagnosis", "dx", "y")
    for joint in ("", "_")
    for kind in ("", "id", "index", "name")
}
ROLES = "mask", "clean", "imagenet_classes", "group", "split"
KNOWN_NAMES = {*IMAGE_NAMES, *LABEL_NAMES, *ROLES}

_LABEL_WORDS = {"label", "labels", "class", "category", "diagnosis", "species", "breed", "truth", "gt"}
_NO_LABEL_WORDS = re.compile(
    r"pred.*|prob.*|score|conf.*|notes?|comments?|captions?|text|txt|source|licen[cs]e|author|photographer|date|"
    r"width|height|size|fold|patient|site|id|unnamed"
)
_CASE_NAME = re.compile(r"patient|(patient|lesion|subject|study|case|slide)_?(id|no|number)")
_LEAST_STUDIES = 10  # fewer are trials or sources, and not examinations
_FEW_CLASSES = 20
_OTHER_AXIS = {"y": "x", "dx": "dy"}
_NUMBER = re.compile(r"-?[\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
_BITS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


class Labels(NamedTuple):
    """The names of the columns that hold the labels, and each row's label."""

    columns: list[str]
    cells: Sequence[str]


def column_named(table: Table, name: str) -> str | None:
    """Return the column with this name, ignoring letter case and separators."""
    alike = (column for column in table.header if column_key(column) == column_key(name))
    return name if name in table.header else next(alike, None)


def asked_column(table: Table, name: str, option: str) -> str:
    if (column := column_named(table, name)) is None:
        remedy = did_you_mean(name, table.header, f"Give {flag(option)} one of {some(table.header)}.")
        raise InputError(f"{table.name} has no column {name!r}. {remedy}")
    return column


def split_column(table: Table) -> str | None:
    """`split`, or a column such as `subset` that holds nothing but train, val and test."""
    others = filter(None, (column_named(table, name) for name in ("subset", "set", "partition", "data_set", "dataset")))
    holding_splits = (name for name in others if table.probe(name) and all(map(standard_split, table.probe(name))))
    return column_named(table, "split") or next(holding_splits, None)


def find_labels(table: Table, free: Collection[str], by_contents: bool) -> Labels | None:
    """Find the labels among the `free` columns: `label`, a similar name, one-hot columns, or the only column left."""

    def among(names: Sequence[str]) -> Labels | None:
        return _unambiguous_labels(table, [name for name in names if not _measures(table, name, free)])

    plausible = [name for name in free if not any(map(_NO_LABEL_WORDS.fullmatch, _words(name)))]
    for named in (
        [name for name in free if column_key(name) == "label"],
        [name for name in free if column_key(name) in LABEL_NAMES],
    ):
        if labels := among(named):
            return labels
    if by_contents and (labels := _one_hot(table, plausible)):
        return labels
    if labels := among([name for name in plausible if name in table.declared or _is_label_name(name)]):
        return labels
    left = [name for name in plausible if column_key(name) not in IMAGE_NAMES]
    if by_contents and len(left) == 1 and _recur(cells := table.column(left[0])) and not _has_fractions(cells):
        return Labels(left, cells)
    return None


def _words(name: str) -> list[str]:
    return column_key(name).split("_")


def _is_label_name(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(_words(name))


def _unambiguous_labels(table: Table, names: Sequence[str]) -> Labels | None:
    """Columns that group the rows in the same way, like class_id and class_name, agree. The one with names is used."""
    columns = {name: table.column(name) for name in names if any(table.column(name))}
    if not columns:
        return None
    if len(columns) > 1:
        together = len(set(zip(*columns.values(), strict=True)))
        if any(len(set(cells)) != together for cells in columns.values()):
            raise InputError(
                f"{table.name} may have its labels in {' or '.join(map(repr, columns))}. "
                "Choose one with --label-column, or ignore them with --label-column none."
            )
    name = min(columns, key=lambda name: all(cell[0].isdecimal() for cell in table.probe(name)))
    return Labels([name], columns[name])


def asked_labels(table: Table, asked: str) -> Labels:
    """Read the column that `--label-column` names, or its several columns of ticks."""
    listed = [asked] if column_named(table, asked) else split_commas(asked) or [asked]
    names = [asked_column(table, name, "label_column") for name in listed]
    for name in set(names) & set(table.embedded):
        raise InputError(f"The column {name!r} of {table.name} holds images. Give --label-column another column.")
    if len(names) == 1:
        return Labels(names, table.column(names[0]))
    for name in names:
        if _ticks(table, name) is None:
            raise InputError(
                f"The column {name!r} of {table.name} holds {some(map(repr, dict.fromkeys(table.column(name))))}, "
                "and not just yes or no. Write 1 or 0 in each cell, also where the finding is uncertain."
            )
    return _ticked(table, names)


def case_column(table: Table, free: Collection[str]) -> str | None:
    """Return the column, such as patient_id, that joins the images into the fewest cases."""
    named = [name for name in free if _CASE_NAME.fullmatch(column_key(name))]
    counts = {name: len(set(table.column(name))) for name in named}
    named = [name for name in named if not column_key(name).startswith("study") or counts[name] >= _LEAST_STUDIES]
    return min((name for name in named if 1 < counts[name] < len(table)), key=counts.__getitem__, default=None)


def _one_hot(table: Table, names: Collection[str]) -> Labels | None:
    """Read columns of 0 and 1 in which most rows have exactly one 1."""
    likely = [name for name in names if all(_bit(cell) is not None for cell in table.probe(name))]
    flags = [name for name in likely if _ticks(table, name) is not None and any(table.column(name))]
    if len(flags) < 2:
        return None
    labels = _ticked(table, flags)
    return labels if sum(cell in flags for cell in labels.cells) >= 0.8 * len(table) else None


def _ticked(table: Table, names: list[str]) -> Labels:
    rows = zip(*(_ticks(table, name) or () for name in names), strict=True)
    ticked = (list(compress(names, row)) for row in rows)
    return Labels(names, [Several(";".join(classes)) if classes[1:] else "".join(classes) for classes in ticked])


def _ticks(table: Table, name: str) -> list[bool | None] | None:
    """Return each row's yes or no, or None if the column holds anything else. -1 is no only if nothing else is."""
    cells = table.column(name)
    is_signed = set(map(spelling_key, values := set(cells))) <= {"1", "-1"}
    bits = {cell: spelling_key(cell) == "1" if is_signed else _bit(cell) for cell in values}
    return None if None in bits.values() else [bits[cell] for cell in cells]


def _bit(cell: str) -> bool | None:
    return _BITS.get(spelling_key(cell))


def _measures(table: Table, name: str, free: Collection[str]) -> bool:
    """Whether a column with a label's name holds a coordinate or another measurement."""
    key, cells = column_key(name), table.column(name)
    if name in table.declared or not all(_NUMBER.fullmatch(cell) for cell in table.probe(name)):
        return False
    twins = [other for other in free if _words(other)[-1] == _OTHER_AXIS.get(key)]
    twins = [twin for twin in twins if any(map(_NUMBER.fullmatch, table.probe(twin)))]
    if twins and (any(map(_is_label_name, free)) or not _are_few_beside(cells, map(table.column, twins))):
        return True
    return _has_fractions(cells) and (key in (*_OTHER_AXIS, "target") or not _recur(cells))


def _are_few_beside(cells: Sequence[str], other_axes: Iterable[Sequence[str]]) -> bool:
    """Whether there are a few recurring values, as of classes. In a grid of tiles, the other axis has few too."""
    count = len(set(cells))
    return _recur(cells) and count <= _FEW_CLASSES and all(len(set(other)) > 2 * count for other in other_axes)


def _recur(cells: Sequence[str]) -> bool:
    return 1 < len(set(map(spelling_key, set(cells))) - {""}) <= len(cells) / 2


def _has_fractions(cells: Sequence[str]) -> bool:
    return any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", spelling_key(cell)) for cell in set(cells))
