"""From the rows of any table to examples."""

import os
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from vitscope.data.columns import (
    Labels,
    asked_column,
    asked_labels,
    case_column,
    find_labels,
    names_labels,
    role_column,
    split_column,
)
from vitscope.data.example import Embedded, Example, Region
from vitscope.data.images import SUFFIXES, is_url
from vitscope.data.listing import ListedExample, Listing, Naming, counted, some, unify_spellings
from vitscope.data.locating import Locator, embedded_image_column, find_image_column
from vitscope.data.source import NO_COLUMN, Data
from vitscope.data.spelling import doubtful, plain
from vitscope.data.splits import choose_splits, split_notes
from vitscope.data.tables import Table
from vitscope.errors import InputError


def list_table(table: Table, data: Data, usual_split: str) -> Listing:
    """The whole table is checked here, but an example is made only when it is asked for."""
    if not len(table):
        return Listing.of([])
    reader = _TableReader(table, data)
    splits = list(dict.fromkeys(reader.cells("split")))
    chosen = choose_splits(table.name, splits, data.split, usual_split)
    rows: Sequence[int] = range(len(table))
    if chosen != splits:
        rows = [row for row, split in enumerate(reader.cells("split")) if split in chosen]
    rows = reader.first_rows(rows)
    return Listing(
        reader.labels if len(rows) == len(table) else [reader.labels[row] for row in rows],
        lambda position: reader.example(rows[position]),
        notes=[*split_notes(splits, chosen), *reader.notes, *table.notes],
        splits=splits,
        is_table=True,
        has_label_column=bool(reader.found.columns),
        streamed=bool(table.embedded),
        naming=reader.naming,
    )


def _cells(table: Table, columns: Sequence[str], row: int) -> dict[str, str]:
    return {name: table.column(name)[row] for name in columns}


class _TableReader:
    """Gives each column its role, and then reads rows."""

    def __init__(self, table: Table, data: Data) -> None:
        self.table, self.locator = table, Locator(table, data.root)
        self.notes: list[str] = []
        self.doubts: dict[int, str] = {}  # for a row whose label can be read in two ways, how to settle it
        self.later_rows: dict[int, list[int]] = {}  # for an image's first row, its other rows
        self.roles: dict[str, str] = {}
        self.free = list(table.header)  # the columns that have no role yet
        self._assign_roles(data)
        self.labels, self.naming = self._unified(self.found)
        self.groups = self._groups()
        described = [*self.free, *filter(None, [self.roles.get("group")])]
        self.other_columns = [name for name in described if name not in table.embedded and not names_labels(name)]

        used = [f"{self.image} (images)"]
        used += [f"{' + '.join(self.found.columns)} (labels)"] if self.found.cells else []
        used += [name if name == role else f"{name} ({role})" for role, name in self.roles.items()]
        self.notes.insert(0, f"Columns: {', '.join(used)}.")
        if self.free:
            self.notes.insert(1, f"Ignored columns: {some(self.free)}.")

    def cells(self, role: str) -> Sequence[str]:
        return self.table.column(self.roles[role]) if role in self.roles else []

    def first_rows(self, rows: Sequence[int]) -> Sequence[int]:
        """The first row of each image. Without masks, its other rows must agree with that one."""
        if self.table.embedded:
            return rows
        cells, first = self.table.column(self.image), dict[str, int]()
        for row in rows:
            if (start := first.setdefault(cells[row].replace("\\", "/"), row)) != row:
                self.later_rows.setdefault(start, []).append(row)
        if "" in first:
            raise InputError(self._at(first[""], f"the '{self.image}' cell is empty. Fill it in or remove the row."))
        for start, others in self.later_rows.items():
            if not any(self._cell("mask", row) for row in (start, *others)):
                self._merge_labels(start, others)
        if self.later_rows and "mask" not in self.roles:
            self.notes.append(f"Ignored: {counted(len(rows) - len(first), 'repeated row')}.")
        return list(first.values())

    def example(self, row: int) -> Example:
        label, group = self.labels[row], self.groups.get(self._cell("group", row))
        rows = row, *self.later_rows.get(row, ())
        doubt = next(filter(None, map(self.doubts.get, rows)), self.found.doubt)
        case = plain(self._cell("case", row)) or None
        other_cells = partial(_cells, self.table, self.other_columns, row)
        made = partial(ListedExample, label=label, group=group, case=case, doubt=doubt, other_cells=other_cells)
        if self.table.embedded:
            source = Embedded(partial(self.table.image, self.image, row), partial(self.table.version, self.image))
            return made(self.table.image_name(row), source)
        name = self.table.column(self.image)[row].replace("\\", "/")
        if self.searches and not is_url(name):
            name = self.locator.find(name, [self._cell("split", row), Path(self.table.name).stem, label])
        regions = tuple(self._region(each) for each in rows if self._cell("mask", each))
        return made(name, name if is_url(name) else self.locator.path(name), regions=regions, clean=self._clean(row))

    def _assign_roles(self, data: Data) -> None:
        """Each role takes its column from those that are still free, beginning with the ones that the user named."""
        table = self.table
        images = [asked_column(table, data.image_column, "image_column")] if data.image_column else []
        self.found = Labels()
        if data.label_column is not None and data.label_column != NO_COLUMN:
            self.found = asked_labels(table, data.label_column)
        self._take([*images, *self.found.columns])

        self._assign("split", split_column(table))
        if not table.embedded:
            for role in ("mask", "clean", "imagenet_classes"):
                self._assign(role, role_column(table, role, self.free))
        if "mask" in self.roles:
            self._assign("category", role_column(table, "category", self.free))
        if data.group_column is None:
            self._assign("group", role_column(table, "group", self.free))
        elif data.group_column != NO_COLUMN:
            self._assign("group", asked_column(table, data.group_column, "group_column"))

        if table.embedded:
            self.image, self.searches = embedded_image_column(table, images), False
        else:
            self.image, self.searches = find_image_column(self.locator, self.free, images)
        self._take([self.image])
        if data.label_column is None:
            self.found = self._find_labels()
            self._take(self.found.columns if self.found.cells else [])
        self._assign("case", case_column(table, [*self.free, *self.roles.values()]))

    def _assign(self, role: str, name: str | None) -> None:
        if name:
            self.roles[role] = name
            self._take([name])

    def _take(self, names: Collection[str]) -> None:
        self.free = [name for name in self.free if name not in names]

    def _find_labels(self) -> Labels:
        free = [name for name in self.free if name not in self.table.embedded]
        found = find_labels(self.table, free, by_contents="mask" not in self.roles)
        return found if found.columns or "category" not in self.roles else Labels()

    def _unified(self, found: Labels) -> tuple[list[str | None], Naming]:
        """Return each row's label. Names that the table itself gives, in a header or a schema, stay as they are."""
        if not found.cells:
            return [None] * len(self.table), Naming()
        if found.columns[1:] or found.columns[0] in self.table.declared:
            naming = Naming() if found.columns[1:] else self.table.declared[found.columns[0]]
            return [cell or None for cell in found.cells], naming
        doubts = doubtful(found.cells)
        self.doubts = {row: self._at(row, doubts[cell]) for row, cell in enumerate(found.cells) if cell in doubts}
        unified, merged = unify_spellings(["" if cell in doubts else cell for cell in found.cells], self.notes)
        return unified, Naming(merged=merged)

    def _groups(self) -> dict[str, str]:
        """Return the group of each cell that names one. A group keeps one of the table's own spellings."""
        cells = self.cells("group")
        unified = dict(zip(cells, unify_spellings(cells, self.notes)[0], strict=True))
        written = {group: cell for cell, group in unified.items()}
        return {cell: group if group in unified else written[group] for cell, group in unified.items() if group}

    def _merge_labels(self, start: int, others: Sequence[int]) -> None:
        """Give an image's first row the label on which its rows agree."""
        labelled = [row for row in (start, *others) if self.labels[row] is not None]
        for row in labelled:
            self.labels[start] = self.labels[labelled[0]]
            if self.labels[row] != self.labels[start]:
                self.doubts[start] = self._at(
                    row,
                    f"{self.table.column(self.image)[row]} has the label {self.labels[row]!r}, but "
                    f"{self.table.place(labelled[0])} gives it {self.labels[start]!r}. "
                    "Keep one, or give each row a mask.",
                )
                self.labels[start] = None
                return

    def _region(self, row: int) -> Region:
        classes = self._cell("imagenet_classes", row)
        if not all(number.isdecimal() and int(number) < 1000 for number in classes.split()):
            raise InputError(
                self._at(row, f"imagenet_classes is {classes!r}. Give numbers from 0 to 999, separated by spaces.")
            )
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

    def _at(self, row: int, message: str) -> str:
        return f"{self.table.name}, {self.table.place(row)}: {message}"
