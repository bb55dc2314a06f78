"""Why two images look alike to a model: the cosine of their embeddings, with one of them held fixed."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from vitscope.data.example import Input
from vitscope.models.headless import as_headless, classifier_layers, without_head
from vitscope.models.input_sizes import for_input
from vitscope.models.model import Model
from vitscope.runs.keys import digest
from vitscope.targets.target import Target
from vitscope.tracing.hooks import differentiable


@dataclass(frozen=True)
class Similar:
    """A target for `explain`: the cosine between the embeddings of the explained image and of another image.

    For a classifier, the embedding is the input of its head.

    Attributes:
        image: The other image, in any form that `explain` takes.
    """

    image: Any


def embedding_model(model: Model) -> Model:
    """Return a model that stops before the classifier, so that no later softmax or sigmoid affects the features."""
    layers = [] if model.structure.task == "tokens" else classifier_layers(model)
    if not layers:
        return without_head(model)
    path = next(path for path, layer in model.module.named_modules() if layer is layers[0])
    return as_headless(model, call=replace(model.call, stop_before=path))


@dataclass(frozen=True)
class SimilarTarget(Target):
    """Holds the `other` image, its `name`, its unit `embedding`, and a `key` by which targets are compared."""

    name: str = ""
    key: str = ""
    other: Any = field(default=None, repr=False, compare=False)
    embedding: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def to(cls, other: Input, model: Model, source: Any = None) -> "SimilarTarget":
        """`model` has no head, and `source` is what the image was read from."""
        with differentiable():  # it must not be a tensor of inference mode
            embedding = F.normalize(for_input(model, other).predict(other.pixels[None]).flatten(1))[0]
        name = Path(source).name if isinstance(source, str | os.PathLike) else "the other image"
        return cls(name=name, key=digest(other.pixels), other=other, embedding=embedding)

    @property
    def is_class(self) -> bool:
        return False

    def __call__(self, outputs: Tensor) -> Tensor:
        return (F.normalize(outputs.flatten()[None])[0] * self.embedding).sum()

    def label(self, model: Model) -> str:
        return f"similar to {self.name}"
