"""Pictures of a whole photo that show which part of it a model sees."""

from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from vitscope.data.example import Input
from vitscope.data.preprocess import Preprocess
from vitscope.drawing.stripes import striped

SIDE = 512  # pixels, on the longer side
_UNSEEN_BRIGHTNESS = 0.35


def whole_picture(image: Input, preprocess: Preprocess) -> Image.Image:
    return image.photo or preprocess.restore(image.pixels)


class Photo(NamedTuple):
    """A small copy of a photo, and the `box` in it that the model sees, in shares of its sides."""

    picture: Image.Image
    box: tuple[float, float, float, float]

    @classmethod
    def of(cls, image: Input, preprocess: Preprocess) -> Self:
        return cls(_scaled(whole_picture(image, preprocess), SIDE), preprocess.box_in_shares(image.photo))

    @property
    def share_seen(self) -> float:
        left, top, right, bottom = np.clip(self.box, 0, 1).tolist()
        return float((right - left) * (bottom - top))

    def drawn(self, side: int = SIDE, outline: tuple[Tensor, tuple[int, int, int]] | None = None) -> Image.Image:
        """Darken what is cropped away. An `outline` is a mask of the model's input, and the colour of its stripes."""
        picture = _scaled(self.picture, side).convert("RGB")
        left, top, right, bottom = np.round(np.multiply(self.box, picture.size * 2)).astype(int).tolist()
        if outline:
            mask, colour = outline
            placed = Image.new("1", picture.size)
            placed.paste(
                Image.fromarray(mask.numpy()).resize((max(right - left, 1), max(bottom - top, 1))), (left, top)
            )
            picture = striped(picture, np.array(placed), colour)
        if self.share_seen == 1:
            return picture
        darkened = picture.point(lambda value: value * _UNSEEN_BRIGHTNESS)
        darkened.paste(picture.crop((left, top, right, bottom)), (left, top))
        ImageDraw.Draw(darkened).rectangle((left - 1, top - 1, right, bottom), outline="white")
        return darkened


def _scaled(picture: Image.Image, side: int) -> Image.Image:
    scale = side / max(picture.size)
    return picture.resize((max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)))
