"""`Shortcuts`: the result of `vitscope.find_shortcuts`, and the page on which a person judges them."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from vitscope.circuits.shortcut_search import ClassSuspects, Place
from vitscope.data.preprocess import Preprocess
from vitscope.drawing.commands import model_flags
from vitscope.drawing.figures import data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render
from vitscope.features.collection import Features
from vitscope.models.model import Model
from vitscope.runs.files import write_json, write_text
from vitscope.runs.results import Result, Table
from vitscope.sparse.crops import crop

FORMAT_VERSION = 1
_SIDE = 104


@dataclass(frozen=True, eq=False)
class Shortcuts(Result):
    """What each class may wrongly rely on. `save` writes shortcuts.html and .json, suspects.txt and remove.txt.

    format_version:  of shortcuts.json.
    model:           its name.
    classes:         for each, its label, its number of images, the evidence and the suspected features.
    suggested:       with groups, the ids of features whose removal helps the worst group.
    """

    format_version: int = field(default=FORMAT_VERSION, kw_only=True)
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
        return [Table(["class", "ranked by", "first suspects"], rows)]

    def _write(self, folder: Path) -> None:
        write_json(folder / "shortcuts.json", self)
        suspects = dict.fromkeys(suspect.id for listing in self.classes for suspect in listing.features)
        for name, ids in (("suspects.txt", suspects), ("remove.txt", self.suggested)):
            write_text(folder / name, "".join(f"{feature}\n" for feature in ids))
        pictures = [_class_pictures(places, self._preprocess) for places in self._places]
        page = render("circuits/shortcuts.html", result=self, pictures=pictures, command=self._command)
        write_text(folder / "shortcuts.html", page)


def edit_command(features: Features, model: Model) -> str:
    """The start of the command that edits this same model."""
    words = ["vitscope", "edit", "--features", os.path.abspath(features.folder) if features.folder else "DIR"]
    return shlex.join([*words, *model_flags(model)])


def _class_pictures(suspects: Sequence[Sequence[Place]], preprocess: Preprocess) -> list[str]:
    """A strip for each suspect: for each of its places, where the feature mattered, and that place close up."""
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
