"""`Explanation`: one heatmap, with everything that is needed to read and draw it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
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
from vitscope.runs.files import replacing, write_text
from vitscope.runs.records import Record
from vitscope.runs.saving import saving

PHOTO_SIDE = 640  # the longest side of the copy that is kept for drawing


@dataclass(frozen=True, eq=False)
class Explanation(Record):
    """A heatmap of why a model gave a target its score.

    Positive relevance is evidence for the target, and negative relevance is evidence against it. In a notebook, an
    explanation shows itself as a picture. It can be indexed by the keys of `summary`, and `json.dumps` takes it.

    Attributes:
        relevance: The signed float32 heatmap, (H, W) at the model's input size. For a volume or a video it is
            (frames, H, W).
        patches: The relevance summed over each patch.
        label: The name of the target.
        score: The target's raw value, such as a logit.
        method: The name of the method that made the heatmap.
        image: The input as the model saw it, H×W. The frames of a volume are stacked from top to bottom.
        probability: The probability of the class, if the model gives probabilities.
        index: The index of the class. It is None for a contrast or a function.
        box: Where `image` lies in the upright photo, as (left, top, right, bottom).
        photo: That part of the photo in its original proportions, for drawing.
        layer: The block whose tokens are mapped, or None if the pixels are.
        tokens: With `layer=`, the relevance of every token after that block. Class and register tokens come first.
        check: The score with the most relevant half hidden, and with other halves. None if it was not checked.
        outline: The region or the detected box that was explained, as a mask of the shape of `relevance`.
        other: With a `Similar` target, the explanation of the other image.
        candidate: Which of its heatmaps the default method kept, such as "combined". None if nothing was chosen.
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
    candidate: str | None = None

    @property
    def made_by(self) -> str:
        """The method as pictures name it, with the candidate that it kept."""
        return self.method if self.candidate is None else f"{self.method} ({self.candidate})"

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Draw the photo, the heatmap and the overlay.

        Args:
            path: The file to write. Its suffix chooses the format. For a volume or a video, .html gives a page that
                steps through the frames.

        Returns:
            The path of that file.
        """
        file = Path(path).expanduser()
        if self.relevance.ndim == 3 and file.suffix.lower() == ".html":
            with saving():
                write_text(file, frames_page([self]))
            return file
        return save_figure(grid_figure([[self]]), file)

    def summary(self) -> dict[str, Any]:
        """Return the label and the numbers, without the arrays, as a dict that `json.dumps` takes."""
        names = "label", "index", "score", "probability", "method", "candidate", "layer", "box"
        summary = {name: getattr(self, name) for name in names}
        summary["check"] = None if self.check is None else dict(self.check)
        if self.other is not None:
            summary["other"] = self.other.summary()
        return summary

    def _repr_png_(self) -> bytes:
        return png_bytes(grid_figure([[self]]))

    def _panel(self, frames: list[int] | None = None) -> Panel:
        """The panel of this heatmap in a picture. For a volume, it shows the given `frames`."""
        value = f"score {self.score:.3g}" if self.probability is None else f"{100 * self.probability:.3g}%"
        method = self.made_by if self.layer is None else f"{self.method}, block {self.layer}"
        # Short parts between commas are synonyms, as in ImageNet's labels. A text prompt is shown in full.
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
    heatmaps = [(f"{e.label}: {e.score:.3g}, {e.made_by}", e.relevance) for e in explanations]
    return volume_page(explanations[0].label, explanations[0].image, heatmaps)


def save_arrays(explanations: Sequence[Explanation], path: Path) -> Path:
    """Write the heatmaps to an .npz file. With several explanations, each array gets a leading axis."""
    arrays: dict[str, Any] = {}
    for name in ("relevance", "patches", "tokens", "label", "score", "method", "box"):
        values = [getattr(e, name) for e in explanations]
        if values[0] is not None:
            stacked = np.array([np.asarray(value) for value in values])
            arrays[name] = stacked if len(values) > 1 else stacked[0]
    for number, other in enumerate(e.other for e in explanations):
        if other is not None:  # these may differ in size, so they are not stacked
            name = f"other_relevance_{number}" if len(explanations) > 1 else "other_relevance"
            arrays[name] = other.relevance.numpy()
    with replacing(path) as temporary:
        np.savez_compressed(temporary, **arrays)
    return path


def seen_part(photo: Image.Image, box: tuple[float, float, float, float]) -> Image.Image:
    """The part of the photo that the model saw, scaled down for drawing."""
    width, height = box[2] - box[0], box[3] - box[1]
    scale = min(PHOTO_SIDE / max(width, height), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    if min(box) < 0:  # the input was padded, so the box reaches beyond the photo
        return photo.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BICUBIC)
    return photo.resize(size, box=box)
