"""`SampleData`: the result of `sample-data`."""

from dataclasses import dataclass, field
from pathlib import Path

from vitscope.errors import InputError
from vitscope.runs.files import write_bytes
from vitscope.runs.results import Result, Table


@dataclass(frozen=True, eq=False)
class SampleData(Result):
    """Drawn cells with a planted shortcut. `save` writes the images with their CSVs, and replaces no other file.

    train:      the path of the CSV in which the sticker gives away the class.
    val, test:  those of the two in which each class has both stickers.
    """

    train: str
    val: str
    test: str
    _files: dict[str, bytes] = field(repr=False)

    def view(self) -> list[Table | str]:
        return [f"In training, the sticker gives away the class: {self.train} {self.val} {self.test}"]

    def _write(self, folder: Path) -> None:
        files = {folder / name: content for name, content in self._files.items()}
        for path, content in files.items():
            if path.exists() and path.read_bytes() != content:
                raise InputError(f"{path} exists, and is not this sample's. Choose another --out.")
        for path, content in files.items():
            write_bytes(path, content)
