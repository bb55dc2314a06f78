"""Carrying a drawing over to other images, by teaching a locator from it.

A few clicks label only a few cells. So the locator that they teach first outlines the drawn images, and the cells of
which it is sure teach the final one (one round of self-training). The drawn cells keep half of the weight, or a
correction would be lost among the others.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.cue_maps import to_mask
from vitscope.audits.drawings import Drawing
from vitscope.audits.given_cues import GivenCue
from vitscope.audits.locator import UNKNOWN, Lesson, Locator
from vitscope.audits.tokens import TokenReader, Tokens
from vitscope.data.aliases import ImageLike
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.data.image_ids import ImageIndex
from vitscope.errors import InputError
from vitscope.runs.keys import digest
from vitscope.runs.progress import progress_bar

PENALTY = 0.3
SURE = 0.7  # the probability from which a cell teaches the final locator
SMOOTHING = 0.6
_REMEMBERED = 128  # images whose tokens are kept


class UnfinishedDrawing(InputError):
    """A drawing does not show enough yet. `next_step` is a sentence that says what to add."""

    def __init__(self, drawing: str | os.PathLike[str], missing: str) -> None:
        self.next_step = f"{missing}, in the part of an image that the model sees."
        super().__init__(f"The drawing {Path(drawing).name} is unfinished. {self.next_step}")


class Drawn(NamedTuple):
    """The locators that an audit's drawings teach: the subject's, and those of the user's cues by their numbers."""

    subject: Locator | None
    cues: dict[int, Locator]


class DrawingOutliner:
    """Outlines what drawings show. `examples` hold the images that were drawn on."""

    def __init__(self, reader: TokenReader, examples: Sequence[Example]) -> None:
        self._reader, self._preprocess = reader, reader.model.preprocess
        self._index = ImageIndex(examples, self._preprocess)
        self._remembered: dict[str, Tokens] = {}

    def masks(self, drawing: str | os.PathLike[str], images: Sequence[ImageLike], *, is_cue: bool = False) -> Tensor:
        """Outline what was drawn, in any images.

        Args:
            drawing: The JSON file of a drawing.
            images: Paths, PIL images, arrays or preprocessed tensors.
            is_cue: Whether the drawing shows a cue, and not the subject.

        Returns:
            A boolean (images, height, width) tensor at the model's input size, which is true inside the outlines.
        """
        locator, examples, masks = self._locator(drawing, is_cue), read_data(list(images)), []
        with progress_bar("Outlining", len(examples), show=False) as advance:
            for example in examples:
                pixels = example.read(self._preprocess).pixels
                masks.append(to_mask(locator.locate(self._tokens(pixels))[0].numpy(), pixels.shape))
                advance(1)
        return torch.stack(masks)

    def locators(self, subject: str | None, given: Sequence[GivenCue]) -> Drawn:
        """`subject` is the path of its drawing, if it has one."""
        cues = {number: self._locator(cue.text, True) for number, cue in enumerate(given) if cue.form == "drawing"}
        return Drawn(self._locator(subject, False) if subject else None, cues)

    def _locator(self, drawing: str | os.PathLike[str], is_cue: bool) -> Locator:
        """A cue is small, so whatever was not drawn counts as outside it at first. A subject needs both sides shown."""
        tokens, drawn = self._read(Path(drawing))
        if not (drawn == 1).any():
            raise UnfinishedDrawing(drawing, f"Mark the {'cue' if is_cue else 'subject'} itself")
        if not (is_cue or (drawn == 0).any()):
            raise UnfinishedDrawing(drawing, "Mark something that is not the subject too")
        images, is_drawn = list(range(len(drawn))), drawn != UNKNOWN
        is_near = F.max_pool2d((drawn == 1).float(), 3, 1, 1) > 0
        assumed = drawn.masked_fill(~is_drawn & ~is_near, 0) if is_cue else drawn
        shares = Locator.fit(tokens, Lesson(images, assumed, PENALTY, is_drawn)).shares(tokens, SMOOTHING)
        inferred = torch.where(shares > SURE, 1, torch.where(shares < 1 - SURE, 0, UNKNOWN))
        return Locator.fit(tokens, Lesson(images, drawn.where(is_drawn, inferred), PENALTY, is_drawn))

    def _read(self, path: Path) -> tuple[Tokens, Tensor]:
        """Return the tokens of the drawn images, and their drawn cells."""
        tokens, cells = [], []
        for drawn in Drawing.read(path).images:
            if (example := self._index.find(drawn.image)) is None:
                raise InputError(
                    f"{path.name} was drawn on {drawn.name}, which has changed or is not in the data. Put it back, or "
                    "clear that image in the workbench's Audit view."
                )
            image = example.read(self._preprocess)
            tokens.append(self._tokens(image.pixels))
            cells.append(drawn.cells(image, self._preprocess, tokens[-1].contrast.shape[1:]))
        if not tokens:
            raise InputError(f"{path.name} is empty. Click on a few images in the workbench's Audit view.")
        return Tokens(*map(torch.cat, zip(*tokens, strict=True))), torch.stack(cells)

    def _tokens(self, pixels: Tensor) -> Tokens:
        key = digest(pixels)
        tokens = self._remembered.pop(key) if key in self._remembered else self._reader.tokens(pixels[None])
        self._remembered[key] = tokens
        if len(self._remembered) > _REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return tokens
