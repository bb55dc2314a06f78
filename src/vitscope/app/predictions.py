"""The model's predictions on DATA, made a few at a time as the page asks for them."""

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

PATIENCE = 0.3  # seconds, after which no further batch is begun


def step_size(model: Model) -> int:
    """Images in one step of work that other questions wait for. A CPU gains little from more than one."""
    return 1 if model.device.type == "cpu" else 8


class Predictions:
    """labels:    each image's, as the data has it.
    names:     each of those in words.
    outcomes:  by the image's number, for those that have been predicted.
    errors:    the same, for those that cannot be read.
    """

    def __init__(self, model: Model, images: Images) -> None:
        self.model, self.images = model, images
        self.grader = Grader(model, images.examples)
        self.labels = [None if example.label is None else str(example.label) for example in images.examples]
        self.outcomes: dict[int, Outcome] = {}
        self.errors: dict[int, str] = {}
        first = {str(example.label): example for example in images.examples if example.label is not None}
        self.names = {label: short(label_in_words(model, example)) for label, example in first.items()}

    def lacking(self, numbers: Sequence[int]) -> list[int]:
        if not ranks_classes(self.model):
            return []
        return [number for number in numbers if number not in self.outcomes and number not in self.errors]

    def predict_some(self, numbers: Sequence[int]) -> None:
        """Of those that are lacking, as many as a moment allows."""
        lacking, size, deadline = self.lacking(numbers), step_size(self.model), time.monotonic() + PATIENCE
        for start in range(0, len(lacking), size):
            self._predict(lacking[start : start + size])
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
