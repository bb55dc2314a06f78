"""From a user's target to the number that a circuit explains."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.passes import feature_layers
from vitscope.sparse.targets import resolve_any
from vitscope.targets.resolving import Target, Targets


@dataclass(frozen=True)
class Objective:
    """The number m that a circuit explains. For a class it is the logit minus the mean logit."""

    model: Model
    target: Target
    centred: bool

    def __call__(self, outputs: Tensor) -> Tensor:
        """For each row of outputs."""
        scores = Targets([self.target])(outputs)
        return scores - outputs.mean(1) if self.centred else scores

    @property
    def label(self) -> str:
        return self.target.label(self.model)


def class_objective(model: Model, index: int) -> Objective:
    return Objective(model, Target(index), centred=model.num_outputs > 1)


def find_objective(
    model: Model, features: Dictionary, target: Any, layers: Any, images: Sequence[Tensor]
) -> tuple[Objective, list[int]]:
    """The objective, and the layers that lead to it. The top class of several images is that of their mean output."""
    reader, (wanted,) = resolve_any(model, [target], features)
    if wanted == Target():
        outputs = torch.cat([reader.predict(pixels[None]) for pixels in images])
        (wanted,) = Targets([wanted]).bind(outputs.mean(0)[None])
    chosen = feature_layers(features, model, layers)
    if reader.outputs_are_activations:
        chosen = [layer for layer in chosen if layer < len(reader.blocks) - 1]
        if not chosen:
            raise InputError(f"There are no features below {target} to build it from. Choose one of a later block.")
    return Objective(reader, wanted, centred=reader is model and wanted.is_class and model.num_outputs > 1), chosen
