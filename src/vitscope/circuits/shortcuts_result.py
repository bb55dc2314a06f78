"""`Shortcuts`: the result of `vitscope.find_shortcuts`, and the page on which a person judges them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.drawing.commands import model_flags
from vitscope.drawing.figures import data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render
from vitscope.features.collection import Features
from vitscope.models.model import Model
from vitscope.runs.files import write_json, write_text
from vitscope.runs.records import Record
from vitscope.runs.results import Report, Table
from vitscope.runs.shell import command_line
from vitscope.sparse.crops import crop

_SIDE = 104  # pixels, of each picture on the page


class Place(NamedTuple):
    """An image on which a feature mattered."""

    example: Example
    patch: int  # the patch where it mattered most
    weights: Tensor  # how much it mattered on each patch, as (rows, columns)


@dataclass(frozen=True, eq=False)
class Suspect(Record):
    """A feature that a class relies on, and that may be spurious.

    Attributes:
        id: The feature's id, such as L9#2371.
        name: The feature's name, if it has one.
        score: The number by which the class's suspects are ranked.
        reliance: The feature's importance for the class, as a share of its block's total.
        by_group: The reliance within each group.
    """

    id: str
    name: str | None
    score: float
    reliance: float
    by_group: dict[str, float]


@dataclass(frozen=True, eq=False)
class ClassSuspects(Record):
    """The suspects of one class.

    Attributes:
        label: The class.
        images: The number of its images.
        evidence: What the ranking is based on: "groups", "masks" or "reliance".
        features: The suspects, with the highest score first.
    """

    label: str
    images: int
    evidence: str
    features: list[Suspect]


@dataclass(frozen=True, eq=False)
class Shortcuts(Report):
    """The features that each class may wrongly rely on.

    `save` writes shortcuts.html, shortcuts.json, suspects.txt and remove.txt.

    Attributes:
        model: The model's name.
        classes: The suspects of each class.
        suggested: The ids of features whose removal helps the worst group. It is empty if the data have no groups.
    """

    model: str
    classes: list[ClassSuspects]
    suggested: list[str]
    _places: list[list[list[Place]]] = field(repr=False)  # by class, then by suspect
    _preprocess: Preprocess = field(repr=False)
    _command: str = field(repr=False)

    def view(self) -> list[Table | str]:
        rows = [
            [listing.label, listing.evidence, " ".join(suspect.id for suspect in listing.features[:5])]
            for listing in self.classes[:30]
        ]
        return [Table(["class", "ranked by", "top suspects"], rows)]

    def _write(self, folder: Path) -> None:
        write_json(folder / "shortcuts.json", self)
        suspects = dict.fromkeys(suspect.id for listing in self.classes for suspect in listing.features)
        for name, ids in (("suspects.txt", suspects), ("remove.txt", self.suggested)):
            write_text(folder / name, "".join(f"{feature}\n" for feature in ids))
        pictures = [_class_pictures(places, self._preprocess) for places in self._places]
        page = render("circuits/shortcuts.html", result=self, pictures=pictures, command=self._command)
        write_text(folder / "shortcuts.html", page)


def edit_command(features: Features, model: Model) -> str:
    """Return the start of the command that edits this model."""
    words = ["vitscope", "edit", "--features", os.path.abspath(features.folder) if features.folder else "DIR"]
    return command_line(*words, *model_flags(model))


def _class_pictures(suspects: Sequence[Sequence[Place]], preprocess: Preprocess) -> list[str]:
    """Return a strip of pictures for each suspect. Each of its images has a heatmap and a close-up."""
    examples = {id(place.example): place.example for places in suspects for place in places}
    photos = {key: preprocess.restore(example.read(preprocess).pixels) for key, example in examples.items()}
    pictures, step, size = [], 2 * _SIDE + 6, (_SIDE, _SIDE)
    for places in suspects:
        strip = Image.new("RGB", (step * max(len(places), 1) - 6, _SIDE), "grey")
        for position, (example, patch, weights) in enumerate(places):
            photo, (rows, columns) = photos[id(example)], weights.shape
            strip.paste(overlay(photo.resize(size), weights.numpy()), (step * position, 0))
            strip.paste(crop(photo, patch, (rows, columns)).resize(size), (step * position + _SIDE, 0))
        pictures.append(data_uri(strip))
    return pictures
