"""`Gallery`: a folder of heatmaps. The index page links to the pictures, so the page stays small."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from vitscope.data.synsets import short
from vitscope.drawing.pages import render
from vitscope.metrics.check import VERDICTS, Check
from vitscope.runs.records import Record, optional
from vitscope.runs.results import Table, Viewable

_LISTED = 10  # with more pictures than this, only their folder is named


@dataclass(frozen=True, eq=False)
class Picture(Record):
    """What was written for one image.

    Attributes:
        image: The name of the image.
        picture: The path of its picture.
        arrays: The path of its .npz file, with `--save-raw`.
        true_label: Its label in the data.
        prediction: The model's top class, if the model has classes.
        confidence: The probability of that class.
        correct: Whether the prediction is the true label. None if the label is not one of the model's classes.
        explanations: The `summary()` of each heatmap in the picture.
        page: The path of the page for an answer's words, or for a volume's frames.
    """

    image: str
    picture: str
    arrays: str | None
    true_label: str | None
    prediction: str | None
    confidence: float | None
    correct: bool | None
    explanations: list[dict[str, Any]]
    page: str | None = optional()


@dataclass(frozen=True, eq=False)
class Skipped(Record):
    """An `image` that got no picture, and the `error` that says why."""

    image: str
    error: str


@dataclass(frozen=True, eq=False)
class Gallery(Record, Viewable):
    """What the command `explain` wrote.

    Attributes:
        model: The name of the model.
        preprocess: How the images were preprocessed.
        written: An entry for each picture.
        skipped: An entry for each image that could not be read or explained.
        left_out: The number of images that `--only` left out.
        index: The path of the index page. None for a single image.
    """

    model: str
    preprocess: str
    written: list[Picture]
    skipped: list[Skipped]
    left_out: int
    index: str | None

    def view(self) -> list[Table | str]:
        """Return a line for each picture and each check, or just the folder if there are many pictures."""
        lines = [line for entry in self.written for line in _lines(entry)]
        if len(self.written) > _LISTED:
            lines = [f"{len(self.written)} pictures are in {Path(self.written[0].picture).parent}"]
        return [*lines, *([f"Index: {self.index}"] if self.index else [])]


def index_page(gallery: Gallery) -> str:
    rows = [_row(entry) for entry in gallery.written]
    judged = [row["correct"] for row in rows if row["correct"] is not None]
    return render(
        "explanations/index.html",
        model=gallery.model,
        rows=rows,
        judged=judged,
        skipped=gallery.skipped,
        left_out=gallery.left_out,
    )


def _lines(entry: Picture) -> Iterator[str]:
    first = entry.explanations[0]
    if entry.page:
        yield f"{entry.image}: {first['answer']} -> {entry.page} and {entry.picture}"
    else:
        value = f"score {first['score']:.3g}" if first["probability"] is None else f"{first['probability']:.1%}"
        truth = f", true label {entry.true_label}" if entry.correct is False else ""
        yield f"{entry.image}: {first['label']} ({value}, {first['method']}){truth} -> {entry.picture}"
    for explanation in entry.explanations:
        if explanation["check"]:
            which = f"{explanation['label']}, {explanation['method']}: " if len(entry.explanations) > 1 else ""
            yield f"  {which}{Check(**explanation['check'])}"


def _row(entry: Picture) -> dict[str, Any]:
    first = entry.explanations[0]
    outcomes = [explanation["check"]["outcome"] for explanation in entry.explanations if explanation["check"]]
    return {
        "image": entry.image,
        "picture": _link(entry.picture),
        "link": _link(entry.page or entry.picture),
        "true_label": entry.true_label and short(entry.true_label),
        "prediction": first["label"] if entry.prediction is None else short(entry.prediction),
        "confidence": first["probability"] if entry.prediction is None else entry.confidence,
        "correct": entry.correct,
        "check": max(outcomes, key=list(VERDICTS).index, default=None),  # the worst of its heatmaps
    }


def _link(path: str) -> str:
    return quote(Path(path).name)
