"""Hiding chosen patches of one image, or taking them from a donor image, and the effect on a model's scores."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.data.example import Example, prepare
from vitscope.errors import InputError
from vitscope.metrics.check import Checker
from vitscope.metrics.occlusion import Occluder
from vitscope.models.model import Model
from vitscope.runs.progress import progress_bar
from vitscope.runs.records import Record
from vitscope.targets.resolving import Target, Targets
from vitscope.targets.views import View
from vitscope.tracing.geometry import to_pixels

TOP_CLASSES = 5


@dataclass(frozen=True, eq=False)
class ScoreChange(Record):
    """A target's score before and after a change to the image or the model.

    Attributes:
        label: The name of the target.
        index: The index of its class, if the target is a class.
        scores: Its raw value, such as a logit, before and after.
        probabilities: Its probability before and after, if it has one.
    """

    label: str
    index: int | None
    scores: tuple[float, float]
    probabilities: tuple[float, float] | None


class Reading(NamedTuple):
    """A model's `outputs` on the `view` of an unchanged image, and the `target` that was chosen from them."""

    view: View
    outputs: Tensor
    target: Target

    @classmethod
    def of(cls, view: View, target: Target) -> "Reading":
        outputs = view.model.predict(view.pixels[None])
        return cls(view, outputs[0], Targets([view.locate(target)]).bind(outputs)[0])

    def change(self, after: Tensor, target: Target | None = None) -> ScoreChange:
        """Compare these outputs with the outputs `after` a change, by default for this reading's own target."""
        model, target = self.view.model, target or self.target
        first, second = (target.probability(model, outputs) for outputs in (self.outputs, after))
        return ScoreChange(
            label=target.label(model),
            index=target.index if target.is_class else None,
            scores=(target(self.outputs).item(), target(after).item()),
            probabilities=None if first is None or second is None else (first, second),
        )

    def class_changes(self, after: Tensor) -> list[ScoreChange]:
        """The changes of the top classes before, and then of those that are among the top classes only after."""
        leading = [index for outputs in (self.outputs, after) for index in top_classes(self.view.model, outputs)]
        return [self.change(after, Target(index)) for index in dict.fromkeys(leading)]


class _Stepwise(Hider):
    """Advances a progress bar after each batch. The bar is shown if `progress` is set."""

    progress = False

    def without_pixels(self, hidden: Tensor, fill: Tensor) -> Tensor:
        outputs = []
        with progress_bar("Hiding patches", len(hidden), self.progress) as advance:
            for batch in hidden.split(self.batch_size):
                outputs.append(super().without_pixels(batch, fill))
                advance(len(batch))
        return torch.cat(outputs)


class StepwiseOccluder(_Stepwise, Occluder):
    """An `Occluder` that reports its progress."""


class StepwiseChecker(_Stepwise, Checker):
    """A `Checker` that reports its progress."""


def ranks_classes(model: Model) -> bool:
    """Whether the model's outputs are one score for each of several classes."""
    gives_classes = model.output_kind == "scores" and model.structure.task == "classes"
    return gives_classes and not model.outputs_are_activations and len(model.labels or ()) > 1


def top_classes(model: Model, outputs: Tensor) -> list[int]:
    if outputs.ndim != 1 or not ranks_classes(model):
        return []
    return outputs.topk(min(TOP_CLASSES, len(outputs))).indices.tolist()


def read_patches(given: str | Iterable[int], count: int) -> list[int]:
    """The sorted patch numbers, from numbers or from text such as "3-7,12". The image has `count` patches."""
    runs: list[tuple[Any, Any]] = []
    for part in given.replace(",", " ").split() if isinstance(given, str) else given:
        if isinstance(part, Integral):
            runs.append((part, part))
        elif match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", str(part)):
            runs.append((int(match[1]), int(match[2] or match[1])))
        else:
            raise InputError(f"{part!r} is not a patch number or a range. Count row by row from 0, as in 3-7,12.")
    for first, last in runs:
        if not 0 <= first <= last < count:
            named = f"patch {first}" if first == last else f"patches {first}-{last}"
            raise InputError(f"The image has no {named}. Give numbers from 0 to {count - 1}, the lower one first.")
    return sorted({patch for first, last in runs for patch in range(first, last + 1)})


def donor_pixels(view: View, donor: Any) -> Tensor:
    """The donor image, preprocessed to the size of this view."""
    preprocess, (_, height, width) = view.model.preprocess, view.pixels.shape
    if preprocess.follows_photo:
        preprocess = preprocess.overridden((height, width), resize="squash")
    pixels = (donor.read(preprocess) if isinstance(donor, Example) else prepare(donor, preprocess)).pixels
    if pixels.shape != view.pixels.shape:
        raise InputError(f"The donor image has another shape, {tuple(pixels.shape)}. Give one of the same size.")
    return pixels


def with_patches_filled(view: View, patches: list[int], fill: Tensor) -> Tensor:
    """The view's pixels, with the given patches replaced by those of `fill`."""
    chosen = torch.zeros(view.model.grid(view.pixels.shape))
    chosen.view(-1)[patches] = 1
    mask = to_pixels(chosen[None], view.pixels.shape, view.model.structure.patch).bool()
    return torch.where(mask, fill, view.pixels)
