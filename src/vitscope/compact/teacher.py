"""`Teacher`: a large model, and which of its outputs belong to the compact model's classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vitscope.compact.splits import Classes
from vitscope.data.example import Example
from vitscope.data.listing import some
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.passes import predict
from vitscope.runs.run import Run
from vitscope.targets.labels import distinct_names, label_class

BATCH_SIZE = 8


@dataclass(frozen=True)
class Teacher:
    """`outputs` holds the index of the model's output for each of the `classes`. Any other outputs are ignored."""

    model: Model
    classes: Classes
    outputs: list[int]

    @classmethod
    def of(cls, model: Model, classes: Classes | None, example: Example | None = None) -> "Teacher":
        """Match the model to the data's classes. If the data has none, use the model's own classes.

        `example` is any image of the data, which tells how the data numbers its classes.
        """
        is_classifier = model.output_kind == "scores" and model.structure.task == "classes" and model.link != "none"
        if not is_classifier or model.labels is None or model.num_outputs < 2:
            raise InputError(
                f"{model.name} is not an image classifier, so it cannot be a teacher. Give --teacher a classifier, "
                "such as a folder from 'vitscope probe' or 'vitscope repair', or a CLIP-like model with --labels."
            )
        if classes is None:
            return cls(model, Classes.named(distinct_names(model.labels)), list(range(model.num_outputs)))
        return cls(model, classes, _matching_outputs(model, classes, example))

    def probabilities(self, run: Run, examples: Sequence[Example], title: str) -> np.ndarray:
        """Return (images, classes), renormalised so that each row adds up to 1."""
        all_outputs = self.model.probabilities(predict(run, self.model, examples, BATCH_SIZE, title).double())
        assert all_outputs is not None
        chosen = all_outputs[:, self.outputs]
        shares = chosen / chosen.sum(1, keepdim=True)
        if not (finite := shares.isfinite().all(1)).all():
            raise InputError(
                f"{self.model.name} gives no probabilities for {examples[int(finite.int().argmin())].name}. "
                "Try --dtype float32, and check the teacher's weights."
            )
        return shares.float().numpy()


def _matching_outputs(model: Model, classes: Classes, example: Example | None) -> list[int]:
    """Match by name if possible. The labels 0, 1, ... are output indices only if the model has that many outputs."""
    names = model.labels or []
    for spelling in (classes.labels, classes.keys):
        if all(names.count(name) == 1 for name in spelling):
            return [names.index(name) for name in spelling]
    mismatch = (
        f"The data has the classes {some(classes.labels)}, and the teacher {model.name} has {some(names)}. "
        "Fit the teacher to the data with 'vitscope probe', or name its outputs with --labels."
    )
    are_indices = classes.keys == [str(index) for index in range(len(classes.keys))]
    if are_indices and model.num_outputs != len(classes.keys):
        raise InputError(mismatch)
    try:
        outputs = [label_class(model, key, example) for key in classes.keys]
    except InputError as error:
        raise InputError(str(error) if are_indices else mismatch) from error
    if len(set(outputs)) < len(outputs):
        raise InputError(mismatch)
    return outputs
