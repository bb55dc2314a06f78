"""One image with chosen patches hidden, or taken from another image, and what that does to a model's scores."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscope.data.example import prepare
from vitscope.errors import InputError
from vitscope.metrics.check import Checker
from vitscope.metrics.occlusion import Hider, Occluder
from vitscope.models.model import Model
from vitscope.runs.progress import progress_bar
from vitscope.runs.records import Record
from vitscope.targets.resolving import Target, Targets
from vitscope.targets.views import View
from vitscope.tracing.geometry import to_pixels

TOP_CLASSES = 5


@dataclass(frozen=True, eq=False)
class ScoreChange(Record):
    """A target before and after a change.

    label:          its name.
    index:          its class, if it is one.
    scores:         its raw value, such as a logit, before and after.
    probabilities:  the same, if it has any.
    """

    label: str
    index: int | None
    scores: tuple[float, float]
    probabilities: tuple[float, float] | None


class Reading(NamedTuple):
    """A model's `outputs` on the `view` of an unchanged image, and the `target` as they fix it."""

    view: View
    outputs: Tensor
    target: Target

    @classmethod
    def of(cls, view: View, target: Target) -> "Reading":
        outputs = view.model.predict(view.pixels[None])
        return cls(view, outputs[0], Targets([view.locate(target)]).bind(outputs)[0])

    def change(self, after: Tensor, target: Target | None = None) -> ScoreChange:
        """From these outputs to those `after`, by default for its own target."""
        model, target = self.view.model, target or self.target
        first, second = (target.probability(model, outputs) for outputs in (self.outputs, after))
        return ScoreChange(
            label=target.label(model),
            index=target.index if target.is_class else None,
            scores=(target(self.outputs).item(), target(after).item()),
            probabilities=None if first is None or second is None else (first, second),
        )

    def class_changes(self, after: Tensor) -> list[ScoreChange]:
        """The classes that led before, and then those that lead only after."""
        leading = [index for outputs in (self.outputs, after) for index in top_classes(self.view.model, outputs)]
        return [self.change(after, Target(index)) for index in dict.fromkeys(leading)]


class _Stepwise(Hider):
    """Each batch is a step of a progress bar, which is shown if `progress` is set."""

    progress = False

    def without_pixels(self, hidden: Tensor, fill: Tensor) -> Tensor:
        outputs = []
        with progress_bar("Hiding patches", len(hidden), self.progress) as advance:
            for batch in hidden.split(self.batch_size):
                outputs.append(super().without_pixels(batch, fill))
                advance(len(batch))
        return torch.cat(outputs)


class StepwiseOccluder(_Stepwise, Occluder):
    """An `Occluder` that tells of its progress."""


class StepwiseChecker(_Stepwise, Checker):
    """A `Checker` that tells of its progress."""


def ranks_classes(model: Model) -> bool:
    """Whether its outputs are one score for each of several classes."""
    is_classifier = (
        model.output_kind == "scores" and model.structure.task == "classes" and not model.outputs_are_activations
    )
    return is_classifier and len(model.labels or ()) > 1


def top_classes(model: Model, outputs: Tensor) -> list[int]:
    if outputs.ndim != 1 or not ranks_classes(model):
        return []
    return outputs.topk(min(TOP_CLASSES, len(outputs))).indices.tolist()


def read_patches(given: str | Iterable[int], count: int) -> list[int]:
    """From numbers, or from text such as "3-7,12"."""
    runs: list[tuple[Any, Any]] = []
    for part in given.replace(",", " ").split() if isinstance(given, str) else given:
        if isinstance(part, Integral):
            runs.append((part, part))
        elif match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", str(part)):
            runs.append((int(match[1]), int(match[2] or match[1])))
        else:
            raise InputError(f"{part!r} names no patches. Give their numbers, row by row from 0, as in 3-7,12.")
    for first, last in runs:
        if not 0 <= first <= last < count:
            named = f"patch {first}" if first == last else f"patches {first}-{last}"
            raise InputError(f"The image has no {named}. Give numbers from 0 to {count - 1}, the lower one first.")
    return sorted({patch for first, last in runs for patch in range(first, last + 1)})


def donor_pixels(view: View, donor: Any) -> Tensor:
    """Another image, preprocessed to the size of this view."""
    preprocess, (_, height, width) = view.model.preprocess, view.pixels.shape
    if preprocess.follows_photo:
        preprocess = preprocess.overridden((height, width), resize="squash")
    pixels = prepare(donor, preprocess).pixels
    if pixels.shape != view.pixels.shape:
        raise InputError(f"The donor's shape is {tuple(pixels.shape)}, and not the image's. Give one of the same size.")
    return pixels


def with_patches_filled(view: View, patches: list[int], fill: Tensor) -> Tensor:
    """The view's pixels, with those of `fill` in these patches."""
    chosen = torch.zeros(view.model.grid(view.pixels.shape))
    chosen.view(-1)[patches] = 1
    return torch.where(to_pixels(chosen[None], view.pixels.shape, view.model.structure.patch).bool(), fill, view.pixels)
