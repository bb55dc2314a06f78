"""The captioned pictures of an audit's page and of a repair's."""

import random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from vitscope.audits.comparison import predicted_heatmap
from vitscope.audits.cue_maps import to_mask
from vitscope.audits.cues import Cue
from vitscope.audits.descriptions import clear_examples
from vitscope.audits.survey import Survey
from vitscope.audits.training_set import Row
from vitscope.audits.trials import in_turn, plan
from vitscope.data.example import Example
from vitscope.data.synsets import short
from vitscope.drawing.figures import data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import short_path
from vitscope.drawing.stripes import striped

SIDE, SMALL_SIDE = 224, 144
CUE_COLOUR, SUBJECT_COLOUR = (255, 212, 0), (0, 224, 255)
CUE_LEGEND = "Yellow stripes cover the cue."
SUBJECT_LEGEND = "Blue stripes cover what the audit took for the subject."
_SUBJECTS_SHOWN = 8
_SWAPS_TRIED = 12  # for one that changes the image


class Picture(NamedTuple):
    """A data URI with its caption: the picture's part in a swap if it has one, its class, and its file."""

    src: str
    role: str
    about: str
    file: str


class Painter:
    """Draws the images of one survey as the model sees them. Each is read once, and no model runs but for a heatmap."""

    def __init__(self, survey: Survey, side: int = SIDE) -> None:
        self._survey, self._side = survey, side
        self._photos: dict[int, Image.Image] = {}

    def examples(self, cue: Cue, count: int) -> list[Picture]:
        """Return images with stripes on the cue. A look has no place, and so has none."""
        if cue.kind == "look":
            return []
        layout, pattern = self._survey.layout, self._survey.patterns[cue.id]
        cells, shown = layout.cells([pattern]), clear_examples(layout, pattern, count, self._survey.distinct)
        return [self._real(index, self._striped(index, cells[index], CUE_COLOUR)) for index in shown]

    def subjects(self) -> list[Picture]:
        """Return random images with stripes on the subject. They take the classes in turn."""
        survey, rng = self._survey, random.Random(0)
        classes = survey.classes.numpy()
        members = [np.flatnonzero(survey.distinct & (classes == label)).tolist() for label in np.unique(classes)]
        shown = in_turn([rng.sample(each, min(len(each), _SUBJECTS_SHOWN)) for each in members])[:_SUBJECTS_SHOWN]
        cells = survey.layout.subject_cells
        return [self._real(index, self._striped(index, cells[index], SUBJECT_COLOUR)) for index in shown]

    def swap(self, cue: Cue) -> list[Picture]:
        """Return one swap of the cue in three pictures, or none if no swap changes an image."""
        survey = self._survey
        swapper = survey.swapper(survey.find([cue.id, *cue.swapped_with]))
        shows, voters = survey.layout.shows(survey.patterns[cue.id]), survey.correct.numpy() & survey.distinct
        planned = plan(swapper, shows, survey.classes.numpy(), voters, random.Random(0), _SWAPS_TRIED)
        pair = next((pair for pair in planned if swapper.changes(pair.swap)), None)
        if pair is None:
            return []
        recipient, donor = pair.swap.recipient, pair.swap.donor
        original = self._real(recipient, self._photo(recipient), "Original")
        what = f"the {cue.look or 'cue'}"
        swapped = self._made(swapper.example(pair.swap), "After the swap", recipient, donor, what)
        if cue.kind != "look":
            return [original, self._real(donor, self._photo(donor), "Donor image"), swapped]
        opposite = data_uri(self._read(swapper.example(pair.control)))
        return [original, swapped, Picture(opposite, "The opposite edit", "the control", original.file)]

    def swapped_row(self, row: Row) -> Picture:
        """Return one of the swaps on which a repair fitted its head."""
        assert row.donor is not None
        return self._made(row.example, "", row.image, row.donor, "the cues")

    def mistake(self, index: int) -> tuple[str, str]:
        """Return the photo, and the heatmap of what was predicted."""
        survey = self._survey
        heatmap = predicted_heatmap(survey.task, survey.examples[index], survey.predicted[index], survey.targets[index])
        small = self._fitted(heatmap.photo)
        return data_uri(small), data_uri(overlay(small, heatmap.relevance))

    def _real(self, index: int, image: Image.Image, role: str = "") -> Picture:
        survey = self._survey
        predicted = self._name(survey.predicted[index])
        about = f"{self._class_of(index)}, predicted as {predicted}" if survey.labelled else f"predicted as {predicted}"
        return Picture(data_uri(image), role, about, self._file(index))

    def _made(self, example: Example, role: str, recipient: int, donor: int, what: str) -> Picture:
        about = f"{self._class_of(recipient)}, with {what} from {self._class_of(donor)}"
        return Picture(data_uri(self._read(example)), role, about, self._file(recipient))

    def _striped(self, index: int, cells: np.ndarray, colour: tuple[int, int, int]) -> Image.Image:
        photo = self._photo(index)
        return striped(photo, to_mask(cells, photo.size[::-1]).numpy(), colour)

    def _photo(self, index: int) -> Image.Image:
        if index not in self._photos:
            self._photos[index] = self._fitted(self._survey.originals.as_seen(index))
        return self._photos[index]

    def _read(self, example: Example) -> Image.Image:
        preprocess = self._survey.model.preprocess
        return self._fitted(preprocess.restore(example.read(preprocess).pixels))

    def _fitted(self, image: Image.Image) -> Image.Image:
        return ImageOps.contain(image, (self._side, self._side))

    def _name(self, answer: Tensor) -> str:
        return short(self._survey.task.names(answer[None])[0])

    def _class_of(self, index: int) -> str:
        return self._name(self._survey.targets[index])

    def _file(self, index: int) -> str:
        return short_path(self._survey.examples[index].name)
