"""Compares a model's prediction on an image with the image's true label."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from vitscope.data.dataset import check_labels
from vitscope.data.example import Example
from vitscope.data.synsets import readable, short
from vitscope.errors import InputError, check_choice
from vitscope.models.model import Model
from vitscope.targets.labels import label_class

KEPT = {"wrong": False, "right": True}  # for each value of --only, the value of `correct` that it keeps


class Outcome(NamedTuple):
    """`prediction` is None if the model has no classes, and `correct` is None unless the label is one of them."""

    true_label: str | None = None
    prediction: str | None = None
    confidence: float | None = None
    correct: bool | None = None

    @property
    def caption(self) -> str:
        if self.true_label is None:
            return ""
        truth = f"True label: {short(self.true_label)}."
        if self.correct is None:
            return truth
        if self.correct:
            return f"{truth} The prediction is correct."
        return f"{truth} The model wrongly predicts {short(str(self.prediction))}."


class Grader:
    """Compares predictions with the labels of `examples`."""

    def __init__(self, model: Model, examples: Sequence[Example]) -> None:
        self.model, self.examples = model, examples
        self.has_classes = len(model.labels or ()) > 1 and model.structure.task == "classes"
        self.classes: dict[str | int | None, int] = {}
        self.unknown: dict[str | int, InputError] = {}
        for label, example in {example.label: example for example in examples}.items():
            if label is not None and self.has_classes:
                try:
                    self.classes[label] = label_class(model, label, example)
                except InputError as error:
                    self.unknown[label] = error

    def check_filter(self, only: str) -> None:
        """Raise unless `--only` can be applied, which needs one of the model's classes as every image's label."""
        check_choice("kind of prediction", only, KEPT)
        if not self.has_classes:
            raise InputError(f"--only {only} needs classes, and {self.model.name} has none. Give --labels, or a probe.")
        check_labels(self.examples)
        for error in self.unknown.values():
            raise InputError(f"--only {only} needs labels that are the model's classes. {error}")

    def __call__(self, example: Example, outputs: Tensor | None) -> Outcome:
        """Grade one image from the model's `outputs` on it."""
        true_label = None if example.label is None else readable(str(example.label))
        if outputs is None or outputs.ndim != 1 or not self.has_classes:
            return Outcome(true_label)
        labels, predicted = self.model.labels or [], int(outputs.argmax())
        probabilities = self.model.probabilities(outputs[None])
        confidence = None if probabilities is None else probabilities[0, predicted].item()
        if example.label not in self.classes:
            return Outcome(true_label, labels[predicted], confidence)
        true_class = self.classes[example.label]
        return Outcome(labels[true_class], labels[predicted], confidence, predicted == true_class)
