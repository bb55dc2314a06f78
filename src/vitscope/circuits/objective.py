"""The number that a circuit explains, and how it is found from a user's target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vitscope.errors import InputError
from vitscope.models.binary import has_separate_labels
from vitscope.models.layers import Layers
from vitscope.models.model import Model
from vitscope.rules.variants import LibraGradients
from vitscope.runs.records import Record
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.passes import feature_layers
from vitscope.sparse.targets import resolve_any
from vitscope.targets.resolving import Target, TargetLike, Targets
from vitscope.tracing.trace import Trace

_LEAST_STEPS = 10  # of rounding, between a sigmoid's probability and 1. Its logit is then known to within 0.03.


@dataclass(frozen=True, eq=False)
class Prediction(Record):
    """A model's two most probable classes.

    Attributes:
        label: The first.
        probability: Its probability.
        runner_up: The second.
        runner_up_probability: Its probability.
    """

    label: str
    probability: float
    runner_up: str
    runner_up_probability: float


@dataclass(frozen=True)
class Objective:
    """The target's value m. If `centred`, as for competing classes, it is the logit minus the mean logit."""

    model: Model
    target: Target
    centred: bool

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return m for each row of outputs."""
        if self.model.link == "identity" and self.target.is_plain:
            outputs = self._logits_behind(outputs)
        scores = Targets([self.target])(outputs)
        return scores - outputs.mean(1) if self.centred else scores

    def _logits_behind(self, probabilities: Tensor) -> Tensor:
        """Undo the model's final sigmoid, or its softmax up to a constant. Raise if rounding has lost what m needs."""
        model, limits = self.model, torch.finfo(self.model.dtype)
        is_lost = probabilities < limits.tiny
        if model.structure.ends_in_sigmoid:
            is_lost |= probabilities > 1 - _LEAST_STEPS * limits.eps
        read = [index for index in (self.target.index, self.target.against) if index is not None]
        if (is_lost if self.centred else is_lost[:, read]).any():
            raise InputError(
                f"{model.name} returns a probability so near to 0 or 1 that its logit is lost in {model.dtype}. "
                "Make its forward return the logits, and give --sigmoid if each label has a sigmoid of its own."
            )
        probabilities = probabilities.masked_fill(is_lost, 0.5)
        return probabilities.logit() if model.structure.ends_in_sigmoid else probabilities.log()

    def prediction(self, outputs: Tensor) -> Prediction | None:
        """Return the prediction for one row of outputs, or None unless they are the scores of competing classes."""
        probabilities, labels = self.model.probabilities(outputs), self.model.labels or []
        if probabilities is None or len(labels) < 2 or has_separate_labels(self.model):
            return None
        first, second = outputs[0].topk(2).indices.tolist()
        return Prediction(
            labels[first], probabilities[0, first].item(), labels[second], probabilities[0, second].item()
        )

    @property
    def label(self) -> str:
        return self.target.label(self.model)


def _classes_compete(model: Model) -> bool:
    """Otherwise each output is a yes or no of its own, or a number, which the others do not affect."""
    return model.num_outputs > 1 and model.link != "none" and not has_separate_labels(model)


def class_objective(model: Model, index: int) -> Objective:
    return Objective(model, Target(index), centred=_classes_compete(model))


def find_objective(
    model: Model, features: Dictionary, target: TargetLike, layers: Layers, images: Sequence[Tensor]
) -> tuple[Objective, list[int]]:
    """Return the objective, and the layers that lead to it.

    With no target, it is the top class of the images' mean output.
    """
    reader, (wanted,) = resolve_any(model, [target], features)
    if wanted == Target():
        outputs = torch.cat([reader.predict(pixels[None]) for pixels in images])
        (wanted,) = Targets([wanted]).bind(outputs.mean(0)[None])
    chosen = feature_layers(features, model, layers)
    if reader.outputs_are_activations:
        chosen = [layer for layer in chosen if layer < len(reader.blocks) - 1]
        if not chosen:
            raise InputError(f"No block before {target} has features to explain it. Choose a feature of a later block.")
    centred = reader is model and wanted.is_class and _classes_compete(model)
    return Objective(reader, wanted, centred), chosen


def gradient_rules(model: Model, plain_gradients: bool) -> Trace:
    """Return the trace under which a forward pass gives LibraGrad's gradients, or else ordinary ones."""
    return Trace(model.network) if plain_gradients else LibraGradients(model)
