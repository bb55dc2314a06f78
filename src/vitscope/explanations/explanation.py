"""`Explanation`: one heatmap, with what is needed to read and draw it."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitscope.data.synsets import short
from vitscope.drawing.figures import png_bytes, save_figure
from vitscope.drawing.heatmaps import Panel, heatmap_figure
from vitscope.drawing.plate import Plate
from vitscope.explanations.volumes import sheet, strongest_frames, volume_page
from vitscope.metrics.check import Check
from vitscope.runs.files import make_folder, replacing, write_text

PHOTO_SIDE = 640  # the longest side of the copy that is kept for drawing


@dataclass(frozen=True, eq=False)
class Explanation:
    """Why a model gave `label` the raw value `score`. Positive relevance speaks for it, negative against.

    relevance:   (H, W) signed float32, on the model's input grid; for a volume or a video, (frames, H, W).
    patches:     the same, summed for each patch.
    method:      the name of the method that made them.
    image:       the photo as the model saw it, H×W. Frames lie from top to bottom.
    label:       the target's name.
    score:       its raw value, such as a logit.
    probability: that of the class, if the model has probabilities.
    index:       the class, unless the target is a contrast or a function.
    box:         where `image` lies in the upright photo, as (left, top, right, bottom).
    photo:       that part of the photo in its own proportions, for drawing.
    layer:       the block whose tokens are mapped, or None for the pixels.
    tokens:      with `layer=`, the relevance of every token after that block, class and register tokens first.
    check:       the score with the map's top tenth hidden, beside a random tenth; None unless it was asked for.
    outline:     a mask like `relevance` of the region or the detected box that was explained.
    other:       for `Similar`, the explanation of the other image.
    """

    relevance: Tensor = field(repr=False)
    patches: Tensor = field(repr=False)
    label: str
    score: float
    method: str
    image: Image.Image = field(repr=False)
    probability: float | None
    index: int | None
    box: tuple[float, float, float, float] = field(repr=False)
    photo: Image.Image = field(repr=False)
    layer: int | None = None
    tokens: Tensor | None = field(default=None, repr=False)
    check: Check | None = None
    outline: Tensor | None = field(default=None, repr=False)
    other: "Explanation | None" = field(default=None, repr=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Draw the photo, the heatmap and the overlay.

        path: the picture's file. Its suffix chooses the format. For frames, .html is a page to step through them.
        """
        file = Path(path).expanduser()
        if self.relevance.ndim == 3 and file.suffix.lower() == ".html":
            make_folder(file.parent)
            write_text(file, frames_page([self]))
            return file
        return save_figure(grid_figure([[self]]), file)

    def summary(self) -> dict[str, Any]:
        """Its label and numbers, as JSON."""
        names = "label", "index", "score", "probability", "method", "layer", "box"
        summary = {name: getattr(self, name) for name in names} | {"check": self.check and asdict(self.check)}
        return summary | ({"other": self.other.summary()} if self.other else {})

    def _repr_png_(self) -> bytes:
        return png_bytes(grid_figure([[self]]))

    def _panel(self, frames: list[int] | None = None) -> Panel:
        """Of a volume, it shows these `frames`."""
        value = f"score {self.score:.3g}" if self.probability is None else f"{100 * self.probability:.3g}%"
        method = self.method if self.layer is None else f"{self.method}, block {self.layer}"
        # A prompt's commas do not separate synonyms, but a long list of short parts does.
        label = short(self.label) if all(len(part.split()) <= 4 for part in self.label.split(",")) else self.label
        outline = None if self.outline is None else self.outline.numpy()
        panel = Panel(self.relevance.numpy(), label, value, method, self.check, self.photo, outline=outline)
        if frames is None:
            return panel
        photos = np.asarray(self.image).reshape(*self.relevance.shape, 3)
        return panel._replace(
            relevance=sheet(panel.relevance[frames]),
            photo=Image.fromarray(sheet(photos[frames])),
            title=f"{len(frames)} of {len(photos)} frames, row by row",
            outline=None if outline is None else sheet(outline[frames]),
        )


def grid_figure(rows: Sequence[Sequence[Explanation]], caption: str = "") -> Plate:
    """Explanations of one image: a row for each target, a column for each method, and `caption` above them."""
    panels = []
    with_others = [each for row in rows for each in (row, [e.other for e in row if e.other])]
    for row in filter(None, with_others):
        frames = strongest_frames(row[0].relevance.numpy()) if row[0].relevance.ndim == 3 else None
        panels.append([e._panel(frames) for e in row])
    return heatmap_figure(panels[0][0].photo or rows[0][0].photo, panels, caption)


def frames_page(explanations: Sequence[Explanation]) -> str:
    """The page that steps through the frames of one volume, with a heatmap for each of `explanations`."""
    heatmaps = [(f"{e.label}: {e.score:.3g} ({e.method})", e.relevance) for e in explanations]
    return volume_page(explanations[0].label, explanations[0].image, heatmaps)


def save_arrays(explanations: Sequence[Explanation], path: Path) -> Path:
    """An .npz of the maps. Several explanations get a leading axis."""
    arrays: dict[str, Any] = {}
    for name in ("relevance", "patches", "tokens", "label", "score", "method", "box"):
        values = [getattr(e, name) for e in explanations]
        if values[0] is not None:
            arrays[name] = np.array(
                [np.asarray(value) for value in values] if len(values) > 1 else np.asarray(values[0])
            )
    for number, other in enumerate(e.other for e in explanations):
        if other:  # its size may be another
            arrays["other_relevance" + f"_{number}" * (len(explanations) > 1)] = other.relevance.numpy()
    with replacing(path) as temporary:
        np.savez_compressed(temporary, **arrays)
    return path


def seen_part(photo: Image.Image, box: tuple[float, float, float, float]) -> Image.Image:
    width, height = box[2] - box[0], box[3] - box[1]
    scale = min(PHOTO_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return (
        photo.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BICUBIC)
        if min(box) < 0
        else photo.resize(size, box=box)
    )
