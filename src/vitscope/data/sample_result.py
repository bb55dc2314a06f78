"""`SampleData`: the result of `sample-data`."""

from dataclasses import dataclass, field
from pathlib import Path

from vitscope.errors import InputError
from vitscope.runs.files import write_bytes
from vitscope.runs.results import Result, Table


@dataclass(frozen=True, eq=False)
class SampleData(Result):
    """Drawn cells with a planted shortcut. `save` writes the images and CSV files, and never replaces another file.

    Attributes:
        train: The path of train.csv, in which the sticker gives away the class.
        val: The path of val.csv, in which each class has both stickers.
        test: The path of test.csv, in which each class has both stickers.
    """

    train: str
    val: str
    test: str
    _files: dict[str, bytes] = field(repr=False)

    def view(self) -> list[Table | str]:
        """Return sentences that say where the CSV files are."""
        return [
            f"In {self.train}, the sticker gives away the class.",
            f"In {self.val} and {self.test}, each class has both stickers.",
        ]

    def _write(self, folder: Path) -> None:
        files = {folder / name: content for name, content in self._files.items()}
        for path, content in files.items():
            if path.exists() and path.read_bytes() != content:
                raise InputError(f"{path} already exists with other contents. Choose another --out.")
        for path, content in files.items():
            write_bytes(path, content)
