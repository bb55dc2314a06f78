"""Targets with a location: a region of a segmentation or a depth map, and one detected object."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from vitscope.data.example import INSIDE, Input, Region, plain_mask
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.runs.keys import digest
from vitscope.targets.target import Target


@dataclass(frozen=True)
class InRegion:
    """A target for `explain`: the mean of a segmentation class, or of a depth map, over a region of the image.

    Attributes:
        region: A box as (left, top, right, bottom) in the photo's pixels, or a mask of the photo's size as a file or an
            array.
        label: The class, as an index, a name or "a vs b". The default is the class that scores highest in the region.
    """

    region: Any
    label: int | str | None = None


@dataclass(frozen=True)
class Detection:
    """A target for `explain`: the class logit of one object that a detector found.

    Attributes:
        rank: 0 for the most confident detection, 1 for the next, and so on.
        label: Rank the detections by this class, given as an index or a name.
    """

    rank: int = 0
    label: int | str | None = None


@dataclass(frozen=True)
class RegionTarget(Target):
    """An `InRegion` that has been resolved against a model.

    Attributes:
        wanted: The user's region. None means wherever the class is predicted, or all of a depth map.
        mask: That region on the model's input.
        key: A hash of the mask, by which targets are compared.
    """

    is_depth: bool = False
    wanted: Any = field(default=None, repr=False, compare=False)
    mask: Tensor | None = field(default=None, repr=False, compare=False)
    key: str = ""

    @property
    def is_class(self) -> bool:
        return False

    def on(self, image: Input, preprocess: Preprocess) -> "RegionTarget":
        if self.wanted is None:
            return self
        if not (mask := _region_mask(self.wanted, image, preprocess)).any():
            raise InputError("The region is empty, or outside what the model sees. Move it, or try --resize squash.")
        return self._with_mask(image.by_frame(mask))

    def bind(self, outputs: Tensor) -> "RegionTarget":
        maps = self._maps(outputs.detach())
        if self.mask is not None:
            return replace(self, index=int(self._means(maps).argmax())) if self.index is None else self
        predicted = maps.argmax(0)
        index = int(predicted.flatten().bincount().argmax()) if self.index is None else self.index
        where = predicted == index
        return replace(self, index=index)._with_mask(where if where.any() else ~where)

    def __call__(self, outputs: Tensor) -> Tensor:
        return super().__call__(self._means(self._maps(outputs)))

    def label(self, model: Model) -> str:
        name = "the output" if self.is_depth else super().label(model)
        return f"{name} in the region" if self.wanted is not None else name

    def outline(self, model: Model, pixels: Tensor) -> Tensor | None:
        assert self.mask is not None
        sides = [
            *self.mask.shape[:-2],
            pixels.shape[1] // (len(self.mask) if self.mask.ndim == 3 else 1),
            pixels.shape[2],
        ]
        fits = self.mask.ndim == 2 or len(self.mask) == model.call.frames
        return _resized(self.mask, sides).flatten(0, -2).cpu() > 0.5 if fits else None

    def _with_mask(self, mask: Tensor) -> "RegionTarget":
        return replace(self, mask=mask, key=digest(mask))

    def _maps(self, outputs: Tensor) -> Tensor:
        return outputs[None] if outputs.ndim == 2 else outputs

    def _means(self, maps: Tensor) -> Tensor:
        assert self.mask is not None, "bind the region to the clean image first"
        weights = _resized(self.mask, maps.shape[1:]).to(maps)
        return maps.flatten(1).mul(weights.flatten() / weights.sum()).sum(1)


def _resized(mask: Tensor, sides: Any) -> Tensor:
    if mask.ndim != len(sides):
        raise InputError(
            f"The outputs have the size {tuple(sides)}, which a region does not fit. Give a function as the target."
        )
    return F.interpolate(mask[None, None].float(), tuple(sides), mode="area")[0, 0]


def _region_mask(wanted: Any, image: Input, preprocess: Preprocess) -> Tensor:
    if isinstance(wanted, str | os.PathLike):
        return Region(Path(wanted).expanduser()).mask(image, preprocess) == INSIDE
    height, width = image.photo.size[::-1] if image.photo else image.pixels.shape[1:]
    values = np.asarray(wanted)
    if values.shape == (4,):
        mask = Image.new("L", (width, height // max(image.frames, 1)))
        left, top, right, bottom = values.tolist()
        if right <= left or bottom <= top:
            raise InputError(f"The box {tuple(values.tolist())} is empty. Give left, top, right and bottom, in pixels.")
        ImageDraw.Draw(mask).rectangle((left, top, max(right - 1, left), max(bottom - 1, top)), 1)
        values = np.tile(np.asarray(mask), (max(image.frames, 1), 1))
    elif isinstance(wanted, Image.Image):
        values = plain_mask(wanted)
    if values.ndim < 2 or values.size != height * width or values.shape[-1] != width:
        raise InputError(
            f"A region of shape {values.shape} is neither a box nor a mask of {height}×{width}. Give one of those."
        )
    mask = Image.fromarray((values.reshape(height, width) > 0).astype(np.uint8))
    return torch.from_numpy(np.array(preprocess.view_mask(mask) if image.photo else mask)) > 0


def has_no_object_class(model: Model) -> bool:
    """Whether a detector's last logit means "no object", as in DETR. With no config, see if it wins on noise."""
    if names := getattr(getattr(model.module, "config", None), "id2label", None):
        return len(names) == model.num_outputs - 1
    return bool((model.predict(model.network.noise())[0].argmax(1) == model.num_outputs - 1).float().mean() > 0.5)


@dataclass(frozen=True)
class DetectionTarget(Target):
    """`classes` is the number of object logits.

    One more logit, for "no object", implies a softmax and not a sigmoid.
    """

    rank: int = 0
    classes: int = 0
    query: int | None = None

    @property
    def is_class(self) -> bool:
        return False

    def bind(self, outputs: Tensor) -> "DetectionTarget":
        if self.query is not None:
            return self
        if not 0 <= self.rank < len(outputs):
            raise InputError(f"There is no detection {self.rank}. Give one from 0 to {len(outputs) - 1}.")
        confidences = self._probabilities(outputs.detach())
        best, indices = confidences.max(1)
        query = int((best if self.index is None else confidences[:, self.index]).argsort(descending=True)[self.rank])
        return replace(self, query=query, index=int(indices[query]) if self.index is None else self.index)

    def __call__(self, outputs: Tensor) -> Tensor:
        return super().__call__(outputs[self.query])

    def probability(self, model: Model, outputs: Tensor) -> float | None:
        return self._probabilities(outputs)[self.query, self.index].item() if self.against is None else None

    def outline(self, model: Model, pixels: Tensor) -> Tensor:
        boxes = model.derive(call=replace(model.call, output="pred_boxes")).predict(pixels[None])[0]
        x, y, width, height = boxes[self.query].tolist()  # its centre and sides, as shares of the image's
        rows, columns = ((torch.arange(side) + 0.5) / side for side in pixels.shape[1:])
        return ((rows - y).abs() <= height / 2)[:, None] & ((columns - x).abs() <= width / 2)

    def _probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)[:, : self.classes] if outputs.shape[1] > self.classes else outputs.sigmoid()
