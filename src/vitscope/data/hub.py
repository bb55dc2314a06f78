"""Data of Hugging Face's `datasets`: its objects, hub names, and folders in the hub's layout."""

import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vitscope.data.hub_features import cell_texts, declared_classes, embedded_columns, embedded_image, import_datasets
from vitscope.data.images import SUFFIXES
from vitscope.data.listing import Listing, Naming
from vitscope.data.shards import read_shards
from vitscope.data.source import Data
from vitscope.data.splits import ALL, choose_splits, split_notes
from vitscope.data.suffixes import is_data_file, is_shard
from vitscope.data.table_rows import list_table
from vitscope.data.tables import Table
from vitscope.errors import InputError, first_line
from vitscope.runs.keys import digest, stamp

_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(:[\w.-]+)?")


def is_hub_name(source: object) -> bool:
    """Whether this is OWNER/NAME or OWNER/NAME:CONFIG, with no local folder OWNER and no known file extension."""
    if not isinstance(source, str) or is_data_file(source) or Path(source).suffix.lower() in SUFFIXES:
        return False
    return (name := _HUB_NAME.fullmatch(source)) is not None and not os.path.exists(name[1])


def is_hub_object(source: object) -> bool:
    datasets = sys.modules.get("datasets")
    kinds = "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"
    return isinstance(source, tuple(getattr(datasets, kind) for kind in kinds if hasattr(datasets, kind)))


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def list_saved(folder: Path, data: Data, usual_split: str) -> Listing:
    saved = import_datasets(f"Reading {folder}").load_from_disk(str(folder))
    return list_hub_object(saved, data, usual_split, name=str(folder))


def list_repository(name: str, data: Data, usual_split: str) -> Listing:
    """A data set on the hub, or a folder laid out as one. Shards are read in place, and other files are downloaded."""
    is_local = os.path.isdir(name)
    datasets = import_datasets(
        f"Reading {name}" if is_local else f"{name} does not exist here. Reading it from the hub"
    )
    path, _, config = (os.path.abspath(name), "", "") if is_local else name.partition(":")
    try:
        builder = datasets.load_dataset_builder(path, config or None)
        files = {str(split): list(map(str, paths)) for split, paths in builder.config.data_files.items()}
        in_place = all(is_shard(file) for paths in files.values() for file in paths)
        downloaded = None if in_place else datasets.load_dataset(path, config or None)
    except Exception as error:  # the hub's client and each format's builder fail in ways of their own
        if is_local:
            raise InputError(f"Cannot read {name}: {first_line(error)}. Name the shards, as in 'DIR/*.tar'.") from error
        raise InputError(
            f"{name} does not exist here, and could not be read from the hub: {first_line(error)}. "
            "Check the path or the "
            "name, which may need a :CONFIG. For a gated data set, accept its terms and log in."
        ) from error
    if downloaded is not None:
        return list_hub_object(downloaded, data, usual_split, name=name)

    def table(splits: list[str]) -> Table:
        return read_shards(name, [file for split in splits for file in files[split]])

    return _list_splits(name, files, table, data, usual_split)


def list_hub_object(
    source: Any, data: Data, usual_split: str, limit: int | None = None, seed: int = 0, name: str = "the data set"
) -> Listing:
    """`limit` and `seed` say how much to draw from a stream."""
    from datasets import concatenate_datasets

    parts = source if isinstance(source, Mapping) else {str(source.split or "train"): source}

    def table(splits: list[str]) -> Table:
        try:
            dataset = concatenate_datasets([parts[split] for split in splits]) if splits[1:] else parts[splits[0]]
        except ValueError as error:
            raise InputError(
                f"The splits of {name} differ in their columns or classes. Choose one with --split."
            ) from error
        return _DatasetTable(name, dataset, limit, seed)

    return _list_splits(name, parts, table, data, usual_split)


def _list_splits(
    name: str, splits: Collection[str], table: Callable[[list[str]], Table], data: Data, usual_split: str
) -> Listing:
    """Undivided data has the single split "train", and may still have a column of splits."""
    if len(splits) == 1:
        only = next(iter(splits))
        return list_table(table([only]), replace(data, split=None) if data.split == only else data, usual_split)
    chosen = choose_splits(name, splits, data.split, usual_split)
    listing = list_table(table(chosen), replace(data, split=ALL), usual_split)
    return replace(listing, notes=[*split_notes(splits, chosen), *listing.notes], splits=list(splits))


class _DatasetTable(Table):
    """A stream cannot be rewound, so the rows drawn from it are kept in a temporary folder."""

    def __init__(self, name: str, dataset: Any, limit: int | None, seed: int) -> None:
        from datasets import Dataset

        super().__init__(name, Path(), [])
        files = [entry["filename"] for entry in getattr(dataset, "cache_files", ())]  # a stream has none
        is_on_disk = files and all(map(os.path.isfile, files))
        self._files_key = digest(dataset._fingerprint, list(map(stamp, files))) if is_on_disk else None
        if not isinstance(dataset, Dataset):
            stream = dataset.with_format(None) if limit is None else dataset.with_format(None).shuffle(seed).take(limit)
            self._scratch = TemporaryDirectory(ignore_cleanup_errors=True)
            dataset = Dataset.from_generator(lambda: (yield from stream), stream.features, self._scratch.name)
            self.notes += [] if limit is None else ["These are the first images of the shuffled stream."]
        self.header = list(dataset.features)
        self.embedded, self._classes = embedded_columns(dataset.features), declared_classes(dataset.features)
        self.declared = {column: Naming.declared([classes]) for column, classes in self._classes.items()}
        self._rows = dataset.with_format("arrow")
        self._columns: dict[str, list[str]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def column(self, name: str) -> list[str]:
        if name not in self._columns:
            values = self._rows.select_columns([name])[:][name].to_pylist()
            self._columns[name] = list(cell_texts(values, self._classes.get(name), self.name))
        return self._columns[name]

    def image(self, name: str, row: int) -> Any:
        return embedded_image(self._rows[row][name].to_pylist()[0], str(row), self.folder)

    def version(self, name: str) -> str | None:
        return None if self._files_key is None or name in self._naming_files else digest(name, self._files_key)

    @cached_property
    def _naming_files(self) -> list[str]:
        """The columns in which some cell has no bytes, and so holds only a path or a URL."""
        fields = self._rows.data.table.flatten()
        with_bytes = [name for name in self.embedded if f"{name}.bytes" in fields.column_names]
        return [name for name in with_bytes if fields[f"{name}.bytes"].null_count]
