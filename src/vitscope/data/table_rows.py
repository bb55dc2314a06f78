"""From the rows of any table to examples."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from vitscope.data.columns import (
    ROLES,
    Labels,
    asked_column,
    asked_labels,
    case_column,
    column_named,
    find_labels,
    split_column,
)
from vitscope.data.example import Example, Region
from vitscope.data.images import SUFFIXES, is_url
from vitscope.data.label_sets import Several
from vitscope.data.listing import ListedExample, Listing, Naming, counted, some, unify_spellings
from vitscope.data.locating import Locator, find_image_column
from vitscope.data.source import NO_COLUMN, Data
from vitscope.data.spelling import missing_marks
from vitscope.data.splits import choose_splits, split_notes
from vitscope.data.tables import Table
from vitscope.errors import InputError


def list_table(table: Table, data: Data, usual_split: str) -> Listing:
    """The whole table is checked here, but an example is made only when it is asked for."""
    if not len(table):
        return Listing.of([])
    reader = _TableReader(table, data)
    splits = list(dict.fromkeys(table.column(reader.split))) if reader.split else []
    chosen = choose_splits(table.name, splits, data.split, usual_split)
    rows: Sequence[int] = range(len(table))
    if reader.split and chosen != splits:
        rows = [row for row, split in enumerate(table.column(reader.split)) if split in chosen]
    rows = reader.first_rows(rows)
    return Listing(
        reader.labels if len(rows) == len(table) else [reader.labels[row] for row in rows],
        lambda position: reader.example(rows[position]),
        notes=[*split_notes(splits, chosen), *reader.notes, *table.notes],
        warnings=reader.warnings,
        splits=splits,
        is_table=True,
        streamed=bool(table.embedded),
        naming=reader.naming,
    )


class _TableReader:
    """Gives each column its role, and then reads rows."""

    def __init__(self, table: Table, data: Data) -> None:
        self.table, self.locator = table, Locator(table, data.root)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.later_rows: dict[int, list[int]] = {}  # for an image's first row, its other rows
        self.split = split_column(table)
        self.roles = self._roles(data)
        self.image, self.searches = self._image_column(data)
        free = [name for name in table.header if name not in (self.image, *self.roles.values())]
        labels = self._labels(data, [name for name in free if name not in table.embedded])

        if case := case_column(table, [name for name in free if not labels or name not in labels.columns]):
            self.roles["case"] = case
            free.remove(case)

        used = [f"{self.image} (images)"]
        used += [f"{' + '.join(labels.columns)} (labels)"] if labels else []
        used += [name if name == role else f"{name} ({role})" for role, name in self.roles.items()]
        self.notes.append(f"Columns: {', '.join(used)}.")
        if unused := [name for name in free if not labels or name not in labels.columns]:
            self.notes.append(f"Ignored columns: {some(unused)}.")
        if not labels and unused and data.label_column is None and "category" not in self.roles:
            self.warnings.append(
                f"{table.name} is read without labels. If they are in {some(unused)}, choose with --label-column."
            )
        self.labels, self.naming = self._unified(labels)

    def first_rows(self, rows: Sequence[int]) -> Sequence[int]:
        """The first row of each image. Without masks, its other rows must agree with that one."""
        if self.table.embedded:
            return rows
        cells, first = self.table.column(self.image), dict[str, int]()
        for row in rows:
            if (start := first.setdefault(cells[row].replace("\\", "/"), row)) != row:
                self.later_rows.setdefault(start, []).append(row)
        if "" in first:
            raise self._error(first[""], f"the '{self.image}' cell is empty. Fill it in or remove the row.")
        for start, others in self.later_rows.items():
            if not any(self._cell("mask", row) for row in (start, *others)):
                self._merge_labels(start, others)
        if self.later_rows and "mask" not in self.roles:
            self.notes.append(f"Ignored: {counted(len(rows) - len(first), 'repeated row')}.")
        return list(first.values())

    def example(self, row: int) -> Example:
        label, group = self.labels[row], self._cell("group", row) or None
        made = partial(ListedExample, label=label, group=group, case=self._cell("case", row) or None)
        if self.table.embedded:
            return made(self.table.image_name(row), partial(self.table.image, self.image, row))
        name = self.table.column(self.image)[row].replace("\\", "/")
        if self.searches and not is_url(name):
            name = self.locator.find(name, [self._cell("split", row), Path(self.table.name).stem, label])
        rows = row, *self.later_rows.get(row, ())
        regions = tuple(self._region(each) for each in rows if self._cell("mask", each))
        return made(name, name if is_url(name) else self.locator.path(name), regions=regions, clean=self._clean(row))

    def _roles(self, data: Data) -> dict[str, str]:
        """The columns besides those of images and labels."""
        table = self.table
        roles = {role: column_named(table, role) for role in (["group"] if table.embedded else ROLES)}
        roles["split"] = self.split
        if roles.get("mask"):
            roles["category"] = column_named(table, "category")
        asked = [column_named(table, name) for name in (data.image_column, data.label_column) if name]
        roles = {role: name for role, name in roles.items() if name not in asked}
        if data.group_column is not None:
            unwanted = data.group_column == NO_COLUMN
            roles["group"] = None if unwanted else asked_column(table, data.group_column, "group_column")
        return {role: name for role, name in roles.items() if name}

    def _image_column(self, data: Data) -> tuple[str, bool]:
        table, asked = self.table, data.image_column
        candidates = [asked_column(table, asked, "image_column")] if asked else table.embedded
        if not table.embedded:
            free = [name for name in table.header if name not in self.roles.values()]
            return find_image_column(self.locator, candidates or free, asked is not None)
        if len(candidates) > 1 and (name := column_named(table, "image")) in candidates:
            candidates = [name]
        if len(candidates) > 1 or candidates[0] not in table.embedded:
            choices = " and ".join(map(repr, table.embedded))
            raise InputError(f"{table.name} has its images in {choices}. Choose one with --image-column.")
        return candidates[0], False

    def _labels(self, data: Data, free: Sequence[str]) -> Labels | None:
        if data.label_column is None:
            return find_labels(self.table, free, by_contents="mask" not in self.roles)
        if data.label_column == NO_COLUMN:
            return None
        return asked_labels(self.table, data.label_column)

    def _unified(self, labels: Labels | None) -> tuple[list[str | None], Naming]:
        if labels is None:
            return [None] * len(self.table), Naming()
        if several := [cell for cell in dict.fromkeys(labels.cells) if cell[:1] + cell[-1:] in ("[]", "{}")]:
            raise self._error(
                labels.cells.index(several[0]),
                f"{several[0][:80]} is not a single label. "
                "Give each image one label, or set --label-column to another column or to none.",
            )
        if any(isinstance(cell, Several) for cell in labels.cells):
            return [cell or None for cell in labels.cells], Naming()
        if labels.columns[0] in self.table.declared and not labels.columns[1:]:
            return [cell or None for cell in labels.cells], self.table.declared[labels.columns[0]]
        letters = {cell for cell in labels.cells if len(cell) == 1}
        if capitals := sorted(cell for cell in letters if cell.isupper() and cell.lower() in letters - {cell}):
            upper, lower = capitals[0], capitals[0].lower()
            raise self._error(
                labels.cells.index(lower),
                f"the labels {lower!r} and {upper!r} may be one class or two. Write them alike if they are one. "
                "If they are two, give the classes' indices in the table, or use class folders.",
            )
        if missing := missing_marks(labels.cells):
            self.warnings.append(
                f"In {self.table.name}, {some(map(repr, sorted(missing)))} is read as no label, in "
                f"{counted(sum(cell in missing for cell in labels.cells), 'row')}. "
                "If it is a class, give it another name."
            )
        unified, merged = unify_spellings(["" if cell in missing else cell for cell in labels.cells], self.notes)
        return unified, Naming(merged=merged)

    def _merge_labels(self, start: int, others: Sequence[int]) -> None:
        for row in others:
            self.labels[start] = self.labels[start] or self.labels[row]
            if self.labels[row] not in (None, self.labels[start]):
                raise self._error(
                    row,
                    f"{self.table.column(self.image)[row]} has the label {self.labels[row]!r}, but "
                    f"{self.table.place(start)} gives it {self.labels[start]!r}. Keep one, or give each row a mask.",
                )

    def _region(self, row: int) -> Region:
        classes = self._cell("imagenet_classes", row)
        if not all(number.isdecimal() and int(number) < 1000 for number in classes.split()):
            raise self._error(row, f"imagenet_classes is {classes!r}. Give numbers from 0 to 999, separated by spaces.")
        label = self.labels[row] or self._cell("category", row) or None
        return Region(self.locator.path(self._cell("mask", row)), label, tuple(map(int, classes.split())))

    def _clean(self, row: int) -> str | Path | None:
        """A column of this name may hold a flag, such as 1 or yes, which names no image."""
        if not (cell := self._cell("clean", row)) or is_url(cell):
            return cell or None
        path = self.locator.path(cell)
        return path if path.suffix.lower() in SUFFIXES or os.path.isfile(path) else None

    def _cell(self, role: str, row: int) -> str:
        return self.table.column(self.roles[role])[row] if role in self.roles else ""

    def _error(self, row: int, message: str) -> InputError:
        return InputError(f"{self.table.name}, {self.table.place(row)}: {message}")
