"""Each feature's top examples. They are stored beside the features, as paths and patches, for other pages to show."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.runs.files import write_json
from vitscope.runs.stored_json import FIRST_FORMAT, Stored, read_stored
from vitscope.sparse.crops import CROPS, crop
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.statistics import FeatureStats


class StoredExamples(Stored):
    images: list[str]
    grid: tuple[int, int]
    top: list[list[tuple[int, int]]]


class TopExamples:
    """The top examples of one block. `top[feature]` lists (image, patch) pairs, the strongest first."""

    def __init__(
        self, examples: Sequence[Example], grid: Sequence[int], top: Sequence[Sequence[Sequence[int]]]
    ) -> None:
        self.examples, self.grid, self.top = examples, (grid[0], grid[1]), top

    @classmethod
    def of(cls, examples: Sequence[Example], stats: FeatureStats) -> "TopExamples":
        top = [[(peak.image, peak.patch) for peak in stats.top(unit, CROPS)] for unit in range(stats.units)]
        return cls(examples, stats.grid, top)

    def crops(self, unit: int, preprocess: Preprocess) -> Iterator[Image.Image]:
        for image, patch in self.top[unit]:
            with suppress(InputError):  # the image file has been moved or deleted
                yield crop(preprocess.restore(self.examples[image].read(preprocess).pixels), patch, self.grid)


def remember(features: Dictionary, by_layer: Mapping[int, TopExamples]) -> None:
    """Store the examples, if all of them are files. They are optional, so a read-only folder is not an error."""
    for layer, best in by_layer.items():
        sources = [example.source for example in best.examples]
        if features.folder and all(isinstance(source, str | Path) and os.path.isfile(source) for source in sources):
            images = [os.path.abspath(source) for source in sources]
            stored = {"format_version": FIRST_FORMAT, "images": images, "grid": best.grid, "top": best.top}
            with suppress(OSError, InputError):
                write_json(_path(features, layer), stored, indent=None)


def recall(features: Dictionary, layer: int) -> TopExamples | None:
    """Return the examples that `remember` stored, or None."""
    if not features.folder or not _path(features, layer).is_file():
        return None
    stored = read_stored(_path(features, layer), StoredExamples, "Delete it, and build the atlas again.")
    return TopExamples([Example(path, Path(path)) for path in stored.images], stored.grid, stored.top)


def _path(features: Dictionary, layer: int) -> Path:
    assert features.folder is not None
    return features.folder / f"examples-{features.key}" / f"L{layer}.json"
