"""The atlas's files. A page that is opened from disk may not fetch, so its data are scripts that call `receive`.

index.html, rate.html        the pages, which name one data folder
atlas-data-*/index.js        a short record of every unit, for sorting and searching
atlas-data-*/L6.js           the full records of one layer, read when one of its units is opened
atlas-data-*/images/7.jpg    an image as the model saw it; 7.js holds each of its patches' top features
"""

import base64
import json
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitscope.data.synsets import short
from vitscope.drawing.figures import save_figure
from vitscope.drawing.pages import render
from vitscope.drawing.tables import number
from vitscope.errors import InputError
from vitscope.features.atlas import AtlasContents, TokenActivations, unit_id
from vitscope.features.detector_scores import position_scores
from vitscope.features.figures import kinds_figure
from vitscope.features.naming import KINDS
from vitscope.runs.files import make_folder, write_bytes, write_text
from vitscope.runs.results import Result, Table
from vitscope.runs.run import Run
from vitscope.sparse.crops import CROP_SIDE, CROPS
from vitscope.sparse.statistics import FeatureStats, TopActivation

SIDE = 320  # the longest side of a stored image
PER_PATCH = 5  # features that are listed for a patch
PROMOTED = 5  # classes that are listed for a unit
PAGES = {"rate.html": "rate.html", "index.html": "atlas.html"}  # with their templates


@dataclass(frozen=True, eq=False)
class Atlas(Result):
    """What `build_atlas` wrote.

    page:       the path of index.html.
    images:     how many it was made from.
    features:   how many it shows. Those that never fired are left out.
    kinds:      for each block that has named units, how many of its named features are of each kind.
    coherence:  for the same blocks, the mean coherence of the top crops of the "features" and of the "neurons".
    """

    page: str
    images: int
    features: int
    kinds: dict[str, dict[str, int]]
    coherence: dict[str, dict[str, float]]
    _data: Path

    def view(self) -> list[Table | str]:
        rows = [[layer, number(row["features"]), number(row["neurons"])] for layer, row in self.coherence.items()]
        tables = [Table(["block", "coherence of features", "of neurons"], rows)] if rows else []
        return [*tables, f"{self.features} features on {self.images} images: {self.page}"]

    def _write(self, folder: Path) -> Path:
        """An atlas is too large for memory, so it is copied from where it was built."""
        if not self._data.is_dir():
            raise InputError(f"{self._data} has been moved or replaced since. Build the atlas again.")
        if not folder.samefile(self._data.parent):
            shutil.copytree(self._data, folder / self._data.name, dirs_exist_ok=True)
            for page in PAGES:
                write_bytes(folder / page, self._data.with_name(page).read_bytes())
            _remove_older(folder, self._data.name)
        return folder / "index.html"


class AtlasFiles:
    def __init__(self, folder: Path, name: str | None) -> None:
        self.name = name or f"atlas-data-{uuid.uuid4().hex[:12]}"
        self.folder, self.data = folder, make_folder(folder / self.name / "images").parent

    def write(self, name: str, value: Any) -> None:
        text = json.dumps(value, separators=(",", ":"))
        (self.data / f"{name}.js").write_text(f"receive({json.dumps(name)},{text})", encoding="ascii")

    def write_image(self, number: int, image: Image.Image, activations: Mapping[int, TokenActivations]) -> None:
        image.thumbnail((SIDE, SIDE))
        image.save(self.data / f"images/{number}.jpg", quality=88)
        self.write(f"images/{number}", {layer: _by_token(values) for layer, values in activations.items()})

    def image(self, number: int) -> Image.Image:
        with Image.open(self.data / f"images/{number}.jpg") as image:
            return image.convert("RGB")

    def write_pages(self, **values: Any) -> Path:
        for page, template in PAGES.items():
            write_text(self.folder / page, render(f"features/{template}", data=self.name, **values))
        return self.folder / "index.html"


@contextmanager
def atlas_files(folder: Path, unfinished: str | None) -> Iterator[AtlasFiles]:
    """An older atlas in the folder stays whole until the new one is. `unfinished` names the data to go on with."""
    files = AtlasFiles(folder, unfinished if unfinished and (folder / unfinished).is_dir() else None)
    try:
        yield files
    except InputError:  # the same command would fail again, so there is nothing to go on with
        if files.name != unfinished:
            shutil.rmtree(files.data, ignore_errors=True)
        raise
    _remove_older(folder, files.name)


def write_atlas(run: Run, contents: AtlasContents, files: AtlasFiles) -> Atlas:
    """All but the images, which `files` has already."""
    features, model, layers = contents.features, contents.model, contents.layers
    by_image = contents.image_labels()
    numbered = {label: place for place, label in enumerate(sorted({label for label in by_image if label}))}
    image_labels = [numbered[label] if label else None for label in by_image]
    rows = _write_layers(run, contents, files, image_labels)
    index = {
        "key": features.key,
        "crop": CROP_SIDE,
        "images": [example.name for example in contents.examples],
        "labels": list(numbered),
        "image_labels": image_labels,
        "units": rows,
        "grids": {layer: contents.stats[layer, "features"].grid for layer in layers},
        "classes": [short(label) for label in model.labels or ()],
        "names": features.names.user_given,
    }
    files.write("index", index)
    kinds, coherence = contents.by_depth()
    if coherence:
        save_figure(kinds_figure(kinds, coherence), files.data / "kinds.png")
    images = len(contents.examples)
    page = files.write_pages(model=model.name, layers=layers, kinds=KINDS, images=images, named=bool(coherence))
    shown = sum("#" in row["id"] for row in rows)
    return Atlas(str(page), images, shown, kinds, coherence, files.data.absolute())


def _write_layers(
    run: Run, contents: AtlasContents, files: AtlasFiles, image_labels: Sequence[int | None]
) -> list[dict[str, Any]]:
    """Write the full records, and return the short ones. Units that never fired are left out."""
    slopes, named = contents.class_slopes(), contents.named | contents.features.names.model_labelled
    rows = []
    details: dict[str, Any] = {}
    with run.bar("Writing the atlas", len(contents.stats)) as advance:
        for (layer, units), stats in contents.stats.items():
            positions, effects = position_scores(stats.frequencies), None
            if slopes is not None and len(slopes) == contents.features[layer].width:
                effects = contents.features.directions(layer) @ slopes if units == "features" else slopes
            promoted = _promoted(effects, stats.units)
            for unit in stats.peaks.amax(1).nonzero()[:, 0].tolist():
                key, top, classes = unit_id(layer, units, unit), stats.top(unit), promoted[unit]
                row = {
                    "id": key,
                    "rate": _rounded(stats.frequencies[unit].mean().item()),
                    "top": _listed(top[:CROPS]),
                    "labels": [image_labels[peak.image] for peak in top],
                    "position": _rounded(positions[unit].item()),
                    "class": classes[0][0] if classes else None,
                }
                guess = {name: named[key][name] for name in ("name", "kind", "coherence")} if key in named else {}
                rows.append(row | guess)
                details[key] = _full_record(stats, unit, top) | {"classes": classes}
            if units == "neurons":  # they follow the layer's features
                files.write(f"L{layer}", details)
                details = {}
            advance(1)
    return rows


def _full_record(stats: FeatureStats, unit: int, top: list[TopActivation]) -> dict[str, Any]:
    frequencies = stats.frequencies[unit]
    return {
        "top": _listed(top),
        "maps": [_packed(stats.map_of(unit, peak.image).numpy()) for peak in top],
        "quantiles": _listed(stats.by_quantile(unit)),
        "histogram": stats.histogram(unit),
        "where": _packed((255 * frequencies / frequencies.max()).nan_to_num().byte().numpy()),
        "first": _rounded(stats.first_counts[unit].item() / stats.images),
    }


def _promoted(effects: Tensor | None, units: int) -> list[list[list[float]]]:
    """From (units, classes): for each unit, the classes that it raises most, as [class, effect]."""
    if effects is None:
        return [[] for _ in range(units)]
    top = effects.topk(min(PROMOTED, effects.shape[1]))
    return [
        [[index, _rounded(value)] for index, value in zip(indices, values, strict=True) if value > 0]
        for indices, values in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def _by_token(activations: TokenActivations) -> dict[str, Any]:
    """Class and register tokens count as one place, as they do among a unit's top examples."""
    prefix, patches = activations
    on_prefix = _strongest(prefix.amax(0, keepdim=True)) | {"tokens": len(prefix)} if len(prefix) else None
    return _strongest(patches) | {"prefix": on_prefix}


def _strongest(values: Tensor) -> dict[str, Any]:
    """Each patch's top features, as 32-bit words: the number, and then 8 bits of the share of the largest value."""
    top, scale = values.topk(min(PER_PATCH, values.shape[1])), values.max().item() or 1.0
    words = top.indices * 256 + (255 * top.values / scale).ceil().clamp_max(255).long()
    return {"scale": scale, "words": _packed(words.cpu().numpy().astype("<u4"))}


def _packed(values: np.ndarray) -> str:
    return base64.b64encode(np.ascontiguousarray(values).tobytes()).decode()


def _listed(activations: list[TopActivation]) -> list[list[float]]:
    return [[image, patch, _rounded(value)] for image, patch, value in activations]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _remove_older(folder: Path, newest: str) -> None:
    for data in folder.glob(f"atlas-data-{'[0-9a-f]' * 12}"):
        if data.name != newest:
            shutil.rmtree(data, ignore_errors=True)
