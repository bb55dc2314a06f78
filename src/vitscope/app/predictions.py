"""The model's predictions on a list of images, computed a few at a time as the page asks for them."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vitscope.app.images import Images, Version, version
from vitscope.data.dataset import batches
from vitscope.data.example import Example
from vitscope.data.synsets import short
from vitscope.errors import InputError
from vitscope.features.atlas import label_in_words
from vitscope.metrics.hiding import ranks_classes
from vitscope.metrics.predictions import Grader, Outcome
from vitscope.models.model import Model
from vitscope.targets.viewers import viewer_of

TIME_LIMIT = 0.3  # seconds, after which no further batch is started


def step_size(model: Model) -> int:
    """Return the batch size for work that other requests wait for. A CPU gains little from more than one image."""
    return 1 if model.device.type == "cpu" else 8


class Predictions:
    """The predictions so far.

    Attributes:
        examples: The images.
        labels: Each image's label, as it is written in the data.
        names: A readable name for each of those labels.
        outcomes: By image number, the predictions that have been made.
        errors: By image number, why an image could not be read or predicted.
    """

    def __init__(self, model: Model, images: Images, examples: Sequence[Example]) -> None:
        self.model, self.images, self.examples = model, images, examples
        self._keys: dict[int, tuple[str, Version]] = {}
        self.grader = Grader(model, examples)
        self.labels = [None if example.label is None else str(example.label) for example in examples]
        self.outcomes: dict[int, Outcome] = {}
        self.errors: dict[int, str] = {}
        first = {str(example.label): example for example in examples if example.label is not None}
        self.names = {label: short(label_in_words(model, example)) for label, example in first.items()}

    def example(self, number: int) -> Example:
        with self.images.reading:
            return self.examples[number]

    def key(self, number: int) -> str:
        """Return the image's key. If its file has been rewritten, its prediction is forgotten."""
        example = self.example(number)
        if number in self._keys and self._keys[number][1] != version(example):
            for by_number in self._keys, self.outcomes, self.errors:
                by_number.pop(number, None)
        if number not in self._keys:
            self._keys[number] = self.images.key(example), version(example)
        return self._keys[number][0]

    def pending(self, numbers: Sequence[int]) -> list[int]:
        if not ranks_classes(self.model):
            return []
        return [number for number in numbers if number not in self.outcomes and number not in self.errors]

    def predict_some(self, numbers: Sequence[int]) -> None:
        """Predict as many of the pending images as fit in TIME_LIMIT."""
        pending, size, deadline = self.pending(numbers), step_size(self.model), time.monotonic() + TIME_LIMIT
        for start in range(0, len(pending), size):
            self._predict(pending[start : start + size])
            if time.monotonic() > deadline:
                return

    def _predict(self, numbers: Sequence[int]) -> None:
        readable_images = []
        for number in numbers:
            try:
                with self.images.reading:
                    readable_images.append((number, self.example(number).read(self.model.preprocess)))
            except InputError as error:
                self.errors[number] = str(error)
        for batch in batches(readable_images, len(numbers)):
            model = viewer_of(self.model).view(batch[0][1]).model
            outputs = model.predict(torch.stack([image.pixels for _, image in batch]))
            for (number, _), row in zip(batch, outputs, strict=True):
                if row.isfinite().all():
                    self.outcomes[number] = self.grader(self.example(number), row)
                else:
                    self.errors[number] = "The model gave NaN or infinity. Try --dtype float32."


class ImageList(NamedTuple):
    """Images to browse, with a title and a note on each image unless they are the data."""

    predictions: Predictions
    title: str = ""
    notes: Sequence[str] = ()
