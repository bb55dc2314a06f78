"""`Prediction`: the result of `predict_compact` for one image, and its picture. It imports no torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vitscope.compact.conventions import PATCH
from vitscope.data.images import ImageSource
from vitscope.drawing.heatmaps import Panel, heatmap_figure, save_picture
from vitscope.runs.records import Record
from vitscope.runs.results import Table, Viewable


@dataclass(frozen=True, eq=False)
class Prediction(Record, Viewable):
    """An exported compact model's prediction for one image.

    Attributes:
        image: The image's name.
        label: The predicted class.
        probabilities: The probability of each class, by name.
        logit: The logit of the predicted class.
        evidence: Each patch's part of that logit, as 14 rows of 14 numbers. They add up to the logit.
        picture: The file in which `predict_compact` drew the evidence, or None if it had no `out`.
    """

    image: str
    label: str
    probabilities: dict[str, float]
    logit: float
    evidence: list[list[float]]
    picture: str | None

    @property
    def probability(self) -> float:
        """The probability of the predicted class."""
        return self.probabilities[self.label]

    def view(self) -> list[Table | str]:
        picture = f" -> {self.picture}" if self.picture else ""
        return [f"{self.image}: {self.label} ({self.probability:.1%}){picture}"]


def draw_evidence(prediction: Prediction, photo: Image.Image, source: ImageSource, path: Path) -> None:
    shown = ImageOps.contain(photo, (448, 448), Image.Resampling.BILINEAR)
    by_pixel = np.kron(prediction.evidence, np.ones((PATCH, PATCH)))
    panel = Panel(by_pixel, prediction.label, f"{prediction.probability:.1%}", "evidence")
    save_picture(heatmap_figure(shown, [[panel]]), path, prediction.image, source)


@dataclass(frozen=True, eq=False)
class SkippedImage(Record):
    """An image that could not be read. It takes the place of a `Prediction` when there are several images.

    Attributes:
        image: The image's name.
        error: What is wrong with it.
    """

    image: str
    error: str
