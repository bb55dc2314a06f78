"""Running a circuit C to see how much it explains. With m the target's value, and every other unit at its baseline,

    faithfulness = (m(C) − m(∅)) / (m(all) − m(∅))          completeness = (m(all) − m(all \\ C)) / (m(all) − m(∅))

With `errors`, all four runs keep the error nodes of the unchanged image. Without, all four hold them at baseline.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from vitscope.circuits.nodes import mask_of
from vitscope.circuits.objective import Objective
from vitscope.models.model import Model

Kept = Mapping[int, Tensor]  # by layer, the numbers of a circuit's units


class Effects(NamedTuple):
    """What removing each of some nodes does to the real model. Each tensor has a row for each of them.

    Attributes:
        drops: How far m drops.
        losses: By later layer, the share of each of its nodes that is lost, from `share_lost`.
    """

    drops: Tensor
    losses: dict[int, Tensor]

    @classmethod
    def joined(cls, parts: Sequence["Effects"]) -> "Effects":
        losses = {layer: torch.cat([part.losses[layer] for part in parts]) for layer in parts[0].losses}
        return cls(torch.cat([part.drops for part in parts]), losses)


class ImageGraph(Protocol):
    """One image's nodes: a `ReplacementGraph` or a `TranscoderGraph`."""

    model: Model
    objective: Objective
    layers: list[int]
    counts: dict[int, int]
    value: float

    def change(self, layer: int) -> Tensor: ...

    def fires(self, layer: int) -> Tensor: ...

    def run(self, kept: Mapping[int, Tensor], errors: bool) -> float: ...

    def measured_effects(self, layer: int, kept: Kept, batch_size: int = 8) -> Effects: ...

    def outputs_without(self, removed: Kept) -> Tensor: ...


class Extremes(NamedTuple):
    """m(∅) and m(all)."""

    empty: float
    full: float

    @property
    def effect(self) -> float:
        """The effect of all units together."""
        return self.full - self.empty


class CircuitRunner:
    """Scores circuits on these images. m is the mean over the images.

    Scores are not clipped, and are NaN if the units have no effect on the target.
    """

    def __init__(self, images: Sequence[ImageGraph]) -> None:
        self.images = images
        self._extremes: dict[bool, Extremes] = {}

    def faithfulness(self, kept: Kept, errors: bool = True) -> float:
        ends = self.extremes(errors)
        return (self._value(kept, errors) - ends.empty) / ends.effect if ends.effect else math.nan

    def completeness(self, kept: Kept, errors: bool = True) -> float:
        ends = self.extremes(errors)
        return (ends.full - self._value(kept, errors, inverted=True)) / ends.effect if ends.effect else math.nan

    def extremes(self, errors: bool = True) -> Extremes:
        if errors not in self._extremes:
            first = self.images[0]
            nothing = dict.fromkeys(first.layers, torch.arange(0, device=first.model.device))
            empty = self._value(nothing, errors)
            full = fmean(image.value for image in self.images) if errors else self._value(nothing, False, inverted=True)
            self._extremes[errors] = Extremes(empty, full)
        return self._extremes[errors]

    def _value(self, kept: Kept, errors: bool, inverted: bool = False) -> float:
        """Return m with only the kept units, or if `inverted`, with all the others."""
        masks = {layer: mask_of(kept[layer], count) ^ inverted for layer, count in self.images[0].counts.items()}
        return fmean(image.run(masks, errors) for image in self.images)
