"""A drawing: a user's clicks and strokes on a few images, which show the subject or a cue. It is a JSON file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from vitscope.audits.locator import UNKNOWN
from vitscope.data.example import Input
from vitscope.data.preprocess import Preprocess
from vitscope.runs.files import write_json
from vitscope.runs.stored_json import FIRST_FORMAT, Stored, read_stored

_STEPS = 64  # points along each straight piece of a stroke, which is enough to miss no cell

Share = Annotated[float, Field(ge=0, le=1)]


class Stroke(Stored):
    """A line that lies `inside` the thing or beside it. A point is (x, y) in shares of the photo. A click has one."""

    inside: bool
    points: list[tuple[Share, Share]] = Field(min_length=1)


class DrawnImage(Stored):
    """`image` is an id from `data.image_ids`. `name` is only for messages."""

    image: str
    name: str
    strokes: list[Stroke]

    def cells(self, image: Input, preprocess: Preprocess, grid: Sequence[int]) -> Tensor:
        """Return 1, 0 or UNKNOWN for each cell of the model's input. A later stroke covers an earlier one."""
        left, top, right, bottom = preprocess.box_in_shares(image.photo)
        cells = torch.full(tuple(grid), UNKNOWN)
        for stroke in self.strokes:
            points = np.array(stroke.points)
            line = np.concatenate([points[:1], *np.linspace(points[:-1], points[1:], _STEPS)])
            seen = (line - (left, top)) / (right - left, bottom - top)
            x, y = seen[((seen >= 0) & (seen < 1)).all(1)].T
            cells[(y * grid[0]).astype(int), (x * grid[1]).astype(int)] = int(stroke.inside)
        return cells


class Drawing(Stored):
    images: list[DrawnImage] = Field(default_factory=list)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        return read_stored(Path(path).expanduser(), cls, "Draw it again in the workbench's Audit view.")

    def save(self, path: Path) -> None:
        write_json(path, {"format_version": FIRST_FORMAT, **self.model_dump()}, indent=None)
