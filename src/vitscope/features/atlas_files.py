"""Writing the atlas. A page that is opened from disk cannot fetch files, so its data are scripts that call `receive`.

index.html, rate.html        the pages, which refer to one data folder
atlas-data-*/index.js        a short record of every unit, for sorting and searching
atlas-data-*/L6.js           the full records of one layer, read when one of its units is opened
atlas-data-*/images/7.jpg    an image as the model saw it; 7.js holds the top features of each patch
"""

import base64
import json
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitscope.data.synsets import short
from vitscope.drawing.figures import save_figure
from vitscope.drawing.pages import render
from vitscope.errors import InputError
from vitscope.features.atlas import AtlasContents, TokenActivations, unit_id
from vitscope.features.atlas_result import PAGES, Atlas, remove_older_data
from vitscope.features.clip_naming import KINDS
from vitscope.features.detector_scores import position_scores
from vitscope.features.figures import kinds_figure
from vitscope.runs.files import make_folder, write_text
from vitscope.runs.run import Run
from vitscope.sparse.crops import CROP_SIDE, CROPS
from vitscope.sparse.statistics import FeatureStats, TopActivation

SIDE = 320  # the longest side of a stored image
PER_PATCH = 5  # features that are listed for a patch
PROMOTED = 5  # classes that are listed for a unit


class AtlasFiles:
    """One data folder. Its name is random, so that a new atlas does not overwrite an older one while it is built."""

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
    """Keep an older atlas in the folder until the block succeeds. `unfinished` names a data folder to resume."""
    files = AtlasFiles(folder, unfinished if unfinished and (folder / unfinished).is_dir() else None)
    try:
        yield files
    except InputError:  # the same command would fail again, so there is nothing to resume
        if files.name != unfinished:
            shutil.rmtree(files.data, ignore_errors=True)
        raise
    remove_older_data(folder, files.name)


def write_atlas(run: Run, contents: AtlasContents, files: AtlasFiles) -> Atlas:
    """Write everything but the images, which `AtlasContents.read_images` has written."""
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
    """Write each block's full records, and return the short ones. Units that never fired are left out."""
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
                naming = {name: named[key][name] for name in ("name", "kind", "coherence")} if key in named else {}
                rows.append(row | naming)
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
        "maps": [_base64(stats.map_of(unit, peak.image).numpy()) for peak in top],
        "quantiles": _listed(stats.by_quantile(unit)),
        "histogram": stats.histogram(unit),
        "where": _base64((255 * frequencies / frequencies.max()).nan_to_num().byte().numpy()),
        "first": _rounded(stats.first_counts[unit].item() / stats.images),
    }


def _promoted(effects: Tensor | None, units: int) -> list[list[list[float]]]:
    """For each unit of (units, classes), the classes that it raises most, as [class, effect]."""
    if effects is None:
        return [[] for _ in range(units)]
    top = effects.topk(min(PROMOTED, effects.shape[1]))
    return [
        [[index, _rounded(value)] for index, value in zip(indices, values, strict=True) if value > 0]
        for indices, values in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def _by_token(activations: TokenActivations) -> dict[str, Any]:
    """The top features of each patch. All class and register tokens count as one place, as in the top examples."""
    prefix, patches = activations
    on_prefix = _strongest(prefix.amax(0, keepdim=True)) | {"tokens": len(prefix)} if len(prefix) else None
    return _strongest(patches) | {"prefix": on_prefix}


def _strongest(values: Tensor) -> dict[str, Any]:
    """The top features of (tokens, features) as 32-bit words: 24 bits of number, 8 of activation over `scale`."""
    top, scale = values.topk(min(PER_PATCH, values.shape[1])), values.max().item() or 1.0
    words = top.indices * 256 + (255 * top.values / scale).ceil().clamp_max(255).long()
    return {"scale": scale, "words": _base64(words.cpu().numpy().astype("<u4"))}


def _base64(values: np.ndarray) -> str:
    return base64.b64encode(np.ascontiguousarray(values).tobytes()).decode()


def _listed(activations: list[TopActivation]) -> list[list[float]]:
    return [[image, patch, _rounded(value)] for image, patch, value in activations]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
