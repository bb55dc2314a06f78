"""The model's predictions on the data, computed a few at a time as the page asks for them."""

import time
from collections.abc import Sequence

import torch

from vitscope.app.images import Images
from vitscope.data.dataset import batches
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
        labels: Each image's label, as it is written in the data.
        names: A readable name for each of those labels.
        outcomes: By image number, the predictions that have been made.
        errors: By image number, why an image could not be read or predicted.
    """

    def __init__(self, model: Model, images: Images) -> None:
        self.model, self.images = model, images
        self.grader = Grader(model, images.examples)
        self.labels = [None if example.label is None else str(example.label) for example in images.examples]
        self.outcomes: dict[int, Outcome] = {}
        self.errors: dict[int, str] = {}
        first = {str(example.label): example for example in images.examples if example.label is not None}
        self.names = {label: short(label_in_words(model, example)) for label, example in first.items()}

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
                    readable_images.append((number, self.images.examples[number].read(self.model.preprocess)))
            except InputError as error:
                self.errors[number] = str(error)
        for batch in batches(readable_images, len(numbers)):
            model = viewer_of(self.model).view(batch[0][1]).model
            outputs = model.predict(torch.stack([image.pixels for _, image in batch]))
            for (number, _), row in zip(batch, outputs, strict=True):
                if row.isfinite().all():
                    self.outcomes[number] = self.grader(self.images.example(str(number)), row)
                else:
                    self.errors[number] = "The model gave NaN or infinity. Try --dtype float32."
