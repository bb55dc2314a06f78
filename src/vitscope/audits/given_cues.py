"""The cues that a user names with `--cue`: by a box, by a folder of masks, by words or by a drawing."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path, PurePath
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscope.audits.config import is_drawing
from vitscope.data.example import OUTSIDE, Example, Input, Region
from vitscope.data.folders import list_images
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError

MOST_GIVEN = 8  # each has one bit of a byte
CueLike = str | os.PathLike[str] | Sequence[float]


@dataclass(frozen=True)
class GivenCue:
    """One `--cue`. Its `text` is the words, the folder's or the drawing's absolute path, or the box."""

    form: Literal["words", "masks", "box", "drawing"]
    text: str

    @classmethod
    def parse(cls, cue: CueLike) -> "GivenCue":
        text = os.fspath(cue) if isinstance(cue, str | os.PathLike) else ",".join(map(str, np.ravel(cue)))
        if not text.strip():
            raise InputError("A cue is empty. Give words, a folder of masks, or a box such as 0,0,0.2,0.1.")
        if os.path.isdir(folder := os.path.expanduser(text)):
            return cls("masks", os.path.abspath(folder))
        if is_drawing(text):
            return cls("drawing", os.path.abspath(folder))
        if isinstance(cue, os.PathLike) or "/" in text or os.sep in text or os.path.exists(folder):
            raise InputError(f"The cue {text} is not a folder. Give a folder of masks, a box, words or a drawing.")
        if isinstance(cue, str) and any(character.isalpha() for character in text):
            return cls("words", text)
        return cls("box", ",".join(f"{side:g}" for side in _box(text)))

    @property
    def description(self) -> str:
        return {
            "words": self.text,
            "masks": f"the masks in {Path(self.text).name}",
            "box": f"the box {self.text}",
            "drawing": f"the drawn cue '{Path(self.text).stem}'",
        }[self.form]

    @property
    def is_learned(self) -> bool:
        """Whether a locator finds it, in any image. Otherwise its `mask` says where it lies."""
        return self.form in ("words", "drawing")

    def mask(self, example: Example, image: Input, preprocess: Preprocess) -> Tensor:
        """Return the pixels of a box or of a mask, at the model's input size. An image with no mask has no such cue."""
        if self.form == "masks":
            file = self._file_for(example)
            return Region(file).mask(image, preprocess) != OUTSIDE if file else torch.zeros(image.pixels.shape[1:]) > 0
        width, height = image.photo.size if image.photo else image.pixels.shape[:0:-1]
        left, top, right, bottom = _box(self.text)
        inside = np.zeros((height, width), np.uint8)
        inside[int(top * height) : int(np.ceil(bottom * height)), int(left * width) : int(np.ceil(right * width))] = 1
        return torch.tensor(np.array(preprocess.view_mask(Image.fromarray(inside))) if image.photo else inside) > 0

    def check_masks(self, examples: Sequence[Example]) -> None:
        """Raise unless some masks belong to these images, and each to only one."""
        if self.form != "masks":
            return
        owners = Counter(self._file_for(example) for example in {each.name: each for each in examples}.values())
        del owners[None]
        if not owners:
            raise InputError(
                f"No mask in {self.text} is named after an image. Name each as its image is, with any extension."
            )
        file, count = owners.most_common(1)[0]
        if count > 1:
            raise InputError(f"The mask {file} fits the names of {count} images. Put it in a subfolder, as they are.")

    @cached_property
    def _files(self) -> dict[tuple[str, ...], Path]:
        return {name.with_suffix("").parts: Path(self.text, name) for name in list_images(Path(self.text))}

    def _file_for(self, example: Example) -> Path | None:
        """The mask whose path within the folder is the longest ending of the image's path, without extensions."""
        parts = PurePath(example.file or example.name).with_suffix("").parts
        return next((self._files[parts[start:]] for start in range(len(parts)) if parts[start:] in self._files), None)


def parse_cues(cues: CueLike | Sequence[CueLike] | None) -> list[GivenCue]:
    """Read one cue or several."""
    if cues is None:
        return []
    is_one = isinstance(cues, str | os.PathLike | int | float) or any(isinstance(part, Real) for part in cues)
    parsed = list(dict.fromkeys(map(GivenCue.parse, [cues] if is_one else cues)))  # type: ignore[arg-type]
    if len(parsed) > MOST_GIVEN:
        raise InputError(f"There are {len(parsed)} cues. Give at most {MOST_GIVEN} in one audit.")
    return parsed


def _box(text: str) -> tuple[float, float, float, float]:
    advice = f"The cue {text} is not a box. Give left,top,right,bottom as shares of the image, such as 0,0,0.2,0.1."
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError as error:
        raise InputError(advice) from error
    if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
        raise InputError(advice)
    return left, top, right, bottom
