"""Parquet files and WebDataset archives, local or on the hub, read in place.

Training shuffles the images and an audit pairs them at random, so a forward-only stream would not do. The labels are
read once, and each image is fetched by its position when it is needed.
"""

import json
import posixpath
import tarfile
import zlib
from abc import abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from vitscope.data.hub_features import cell_texts, declared_classes, embedded_columns, embedded_image, import_datasets
from vitscope.data.images import SUFFIXES, decode
from vitscope.data.listing import Naming
from vitscope.data.suffixes import ARCHIVES
from vitscope.data.tables import PROBED, Table, cell_text
from vitscope.errors import InputError, first_line
from vitscope.runs.keys import digest


def read_shards(name: object, files: Sequence[str]) -> Table:
    import_datasets(f"Reading {name}")
    return (_Archives if files[0].lower().endswith(ARCHIVES) else _Parquet)(name, files)


@contextmanager
def _opened(file: str) -> Iterator[IO[bytes]]:
    import fsspec

    filesystem, path = fsspec.url_to_fs(file)
    try:
        with filesystem.open(path, compression="gzip" if file.endswith("gz") else None) as stream:
            yield stream
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, tarfile.TarError, zlib.error) as error:
        raise InputError(f"Cannot read the shard {file}: {first_line(error)}. Replace it with a good copy.") from error


class _Shards(Table):
    def __init__(self, name: object, files: Sequence[str], header: Sequence[str]) -> None:
        super().__init__(name, Path(files[0]).parent if Path(files[0]).exists() else Path(), header)
        self.files = files
        self.starts = [0]  # each file's first row, and then the number of rows
        self._columns: dict[str, list[str]] = {}
        self._common = len(posixpath.commonpath([posixpath.dirname(file) for file in files]).split("/"))

    def __len__(self) -> int:
        return self.starts[-1]

    def column(self, name: str) -> list[str]:
        if name not in self._columns:
            self._columns[name] = [cell for shard in range(len(self.files)) for cell in self.cells(shard, name)]
        return self._columns[name]

    def first_part(self, name: str) -> list[str]:
        return list(self.cells(0, name))

    def probe(self, name: str) -> list[str]:
        return [cell for cell in islice(self.cells(0, name), PROBED) if cell]

    def version(self, name: str) -> str | None:
        return digest(name, self._files_key)

    @cached_property
    def _files_key(self) -> str:
        import fsspec

        return digest([filesystem.ukey(path) for filesystem, path in map(fsspec.url_to_fs, self.files)])

    def image_name(self, row: int) -> str:
        shard, row = self.locate(row)
        return "/".join([*posixpath.normpath(self.files[shard]).split("/")[self._common :], str(row)])

    def locate(self, row: int) -> tuple[int, int]:
        """The shard, and the row within it."""
        shard = bisect_right(self.starts, row) - 1
        return shard, row - self.starts[shard]

    @abstractmethod
    def cells(self, shard: int, name: str) -> Iterator[str]: ...


class _Parquet(_Shards):
    def __init__(self, name: object, files: Sequence[str]) -> None:
        from datasets import Features

        with self._parquet(files[0]) as first:
            features = Features.from_arrow_schema(first.schema_arrow)
        super().__init__(name, files, list(features))
        self.embedded = embedded_columns(features)
        self._classes: list[dict[str, list[str]]] = []  # each shard numbers its own
        self._group_starts = []
        for file in files:
            with self._parquet(file) as parquet:
                self._classes.append(declared_classes(Features.from_arrow_schema(parquet.schema_arrow)))
                starts = [0]
                for group in range(parquet.num_row_groups):
                    starts.append(starts[-1] + parquet.metadata.row_group(group).num_rows)
            self._group_starts.append(starts)
            self.starts.append(self.starts[-1] + starts[-1])
        for column in {column for classes in self._classes for column in classes}:
            self.declared[column] = Naming.declared(each[column] for each in self._classes if column in each)
        self._row_group = lru_cache(maxsize=2)(self._read_row_group)
        self._names_files = cache(self._may_name_files)

    def cells(self, shard: int, name: str) -> Iterator[str]:
        with self._parquet(self.files[shard]) as parquet:
            values = parquet.read([name], use_threads=False)[name].to_pylist()
        classes = self._classes[shard].get(name)
        if classes is None and name in self.declared and any(isinstance(value, int) for value in values):
            raise InputError(
                f"{self.files[shard]} does not name the classes of {name!r}, as other shards do. "
                "Save it with its ClassLabel, or leave it out."
            )
        return cell_texts(values, classes, self.files[shard])

    def image(self, name: str, row: int) -> Any:
        shard, within = self.locate(row)
        starts = self._group_starts[shard]
        group = bisect_right(starts, within) - 1
        cell = self._row_group(name, shard, group)[within - starts[group]].as_py()
        return embedded_image(cell, self.image_name(row), self.folder)

    def version(self, name: str) -> str | None:
        return None if self._names_files(name) else super().version(name)

    def _may_name_files(self, name: str) -> bool:
        """Whether any cell of the column may have no bytes, and so hold only a path or a URL."""
        for file in self.files:
            with self._parquet(file) as parquet:
                groups = parquet.metadata.to_dict()["row_groups"]
            chunks = [chunk for group in groups for chunk in group["columns"]]
            of_bytes = [chunk["statistics"] for chunk in chunks if chunk["path_in_schema"] == f"{name}.bytes"]
            if any(statistics is None or statistics["null_count"] != 0 for statistics in of_bytes):
                return True
        return False

    def _read_row_group(self, name: str, shard: int, group: int) -> Any:
        with self._parquet(self.files[shard]) as parquet:
            return parquet.read_row_group(group, [name], use_threads=False)[name]

    @staticmethod
    @contextmanager
    def _parquet(file: str) -> Iterator[Any]:
        from pyarrow.parquet import ParquetFile

        with _opened(file) as stream:
            yield ParquetFile(stream)


class _Archives(_Shards):
    """The files with the same stem form a row. The columns are their extensions, and the keys of its .json."""

    def __init__(self, name: object, files: Sequence[str]) -> None:
        super().__init__(name, files, [])
        self._spans: dict[str, array[int]] = {}  # for each ending, every row's offset and size
        for file in files:
            self.starts.append(len(self) + self._index(file))
        self._join_image_formats()
        self.embedded = [field for field in self._spans if field == "image" or _is_image(field)]
        self.header = [field for field in self._spans if field != "json"]
        if "json" in self._spans:
            keys = dict.fromkeys(key for record in islice(self._records(0), PROBED) for key in record)
            self.header += [key for key in keys if key not in self._spans]
        if len(self) and not self.embedded:
            raise InputError(f"{name} holds no images. Give WebDataset shards, with files such as 1.jpg and 1.cls.")

    def cells(self, shard: int, name: str) -> Iterator[str]:
        if name in self._spans:
            return (cell_text(content.decode(errors="replace")) for content in self._contents(shard, name))
        return (cell_text(record.get(name)) for record in self._records(shard))

    def image(self, name: str, row: int) -> Any:
        with _opened(self.files[self.locate(row)[0]]) as stream:
            return decode(self.image_name(row), self._content(stream, name, row))

    def _index(self, file: str) -> int:
        """Note where the files of each row lie, and return the number of rows."""
        rows = _rows_of_archive(file)
        for field in dict.fromkeys(field for row in rows for field in row):
            self._spans.setdefault(field, array("q", [0, 0]) * len(self))
        for field, column in self._spans.items():
            column.extend(number for row in rows for number in row.get(field, (0, 0)))
        return len(rows)

    def _join_image_formats(self) -> None:
        """Endings such as jpg and png become the one column `image`, unless some row has two of them."""
        formats = [field for field in self._spans if f".{field}" in SUFFIXES]
        sizes = zip(*(self._spans[field][1::2] for field in formats), strict=True)
        if formats and all(sum(map(bool, row)) < 2 for row in sizes):
            columns = [self._spans.pop(field) for field in formats]
            self._spans = {"image": array("q", map(sum, zip(*columns, strict=True))), **self._spans}

    def _content(self, stream: IO[bytes], field: str, row: int) -> bytes:
        offset, size = self._spans[field][2 * row : 2 * row + 2]
        stream.seek(offset)
        return stream.read(size)

    def _contents(self, shard: int, field: str) -> Iterator[bytes]:
        with _opened(self.files[shard]) as stream:
            for row in range(self.starts[shard], self.starts[shard + 1]):
                yield self._content(stream, field, row)

    def _records(self, shard: int) -> Iterator[dict[str, Any]]:
        for content in self._contents(shard, "json"):
            try:
                record = json.loads(content or b"{}")
            except ValueError as error:
                raise InputError(f"A .json file in {self.files[shard]} is not JSON ({error}). Correct it.") from error
            yield record if isinstance(record, dict) else {"json": record}


def _rows_of_archive(file: str) -> list[dict[str, tuple[int, int]]]:
    """Return the offset and size of each row's files, by their endings. Hidden files are left out."""
    rows: list[dict[str, tuple[int, int]]] = []
    latest: dict[tuple[str, str], dict[str, tuple[int, int]]] = {}
    with _opened(file) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            folder, name = posixpath.split(member.name)
            stem, _, ending = name.partition(".")
            if stem and ending and (member.islnk() or member.issym()):
                raise InputError(
                    f"{member.name} in {file} is a link. Pack it again with tar --dereference --hard-dereference."
                )
            if stem and member.isfile():
                if (folder, stem) not in latest or ending.lower() in latest[folder, stem]:
                    latest[folder, stem] = {}
                    rows.append(latest[folder, stem])
                latest[folder, stem][ending.lower()] = member.offset_data, member.size
        # tarfile stops in silence at the first header that it cannot read. A whole archive has only zeros from there.
        stream.seek(archive.offset)
        blocks = iter(partial(stream.read, tarfile.BLOCKSIZE), b"")
        if next(blocks, b"") != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"it is cut short or damaged after {len(rows):,} rows")
        if any(map(any, blocks)):
            raise InputError(f"{file} goes on after the end of its first archive. Give each archive as its own file.")
    return rows


def _is_image(field: str) -> bool:
    return f".{field.rpartition('.')[2]}" in SUFFIXES
