"""`Atlas`: the result of `build_atlas`."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from vitscope.drawing.tables import number
from vitscope.errors import InputError
from vitscope.runs.files import write_bytes
from vitscope.runs.ownership import check_outputs
from vitscope.runs.results import Result, Table
from vitscope.runs.saving import saving

PAGES = {"rate.html": "rate.html", "index.html": "atlas.html"}  # each page's template


@dataclass(frozen=True, eq=False)
class Atlas(Result):
    """The pages that `build_atlas` wrote. `save` copies them to another folder.

    Attributes:
        page: The path of index.html.
        images: The number of images that the atlas was made from.
        features: The number of features that it shows. Features that never fired are left out.
        kinds: For each block with model-labelled names, the number of named features of each kind.
        coherence: For the same blocks, how alike a unit's top crops are, as a mean for "features" and for "neurons".
    """

    page: str
    images: int
    features: int
    kinds: dict[str, dict[str, int]]
    coherence: dict[str, dict[str, float]]
    _data: Path = field(repr=False)

    def view(self) -> list[Table | str]:
        rows = [[layer, number(row["features"]), number(row["neurons"])] for layer, row in self.coherence.items()]
        tables = [Table(["block", "coherence of features", "coherence of neurons"], rows)] if rows else []
        return [*tables, f"Atlas of {self.features} features on {self.images} images: {self.page}"]

    def _write(self, folder: Path) -> Path:
        """An atlas is too large for memory, so it is copied from where it was built."""
        if not self._data.is_dir():
            raise InputError(f"{self._data} has been moved or replaced. Build the atlas again.")
        if not folder.samefile(self._data.parent):
            check_outputs(folder, PAGES)
            shutil.copytree(self._data, folder / self._data.name, dirs_exist_ok=True)
            with saving() as save:
                for page in PAGES:
                    write_bytes(folder / page, self._data.with_name(page).read_bytes())
                save.afterwards.append(lambda: remove_older_data(folder, self._data.name))
        return folder / "index.html"


def remove_older_data(folder: Path, newest: str) -> None:
    """Remove the data folders of earlier atlases."""
    for data in folder.glob(f"atlas-data-{'[0-9a-f]' * 12}"):
        if data.name != newest:
            shutil.rmtree(data, ignore_errors=True)
