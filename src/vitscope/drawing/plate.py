"""`Plate`: a figure that is only pictures and lines of text. Pillow draws it many times as fast as matplotlib."""

from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from matplotlib import get_data_path
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

from vitscope.runs.progress import printable

DPI = 130


class Line(NamedTuple):
    left: int
    baseline: int
    text: str
    points: int
    colour: str
    bold: bool


@dataclass
class Plate:
    """All positions and sizes are in pixels, from the top left."""

    width: int
    height: int
    pictures: list[tuple[Image.Image, int, int]] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)

    def place(self, picture: Image.Image, left: int, top: int) -> None:
        self.pictures.append((picture, left, top))

    def write(self, left: int, baseline: int, text: str, points: int, colour: str, bold: bool = False) -> None:
        if text:
            self.lines.append(Line(left, baseline, printable(text), points, colour, bold))

    def image(self) -> Image.Image:
        image = Image.new("RGB", (self.width, self.height), "white")
        for picture, left, top in self.pictures:
            image.paste(picture, (left, top))
        for line in self.lines:
            mask, left, top = _lettering(line.text, line.points, line.bold)
            image.paste(line.colour, (line.left + left, line.baseline + top), mask)
        return image

    def figure(self) -> Figure:
        """Return the same layout as a matplotlib figure, for SVG and PDF."""
        figure = Figure(figsize=(self.width / DPI, self.height / DPI), dpi=DPI)
        for picture, left, top in self.pictures:
            bottom = self.height - top - picture.height
            place = left / self.width, bottom / self.height, picture.width / self.width, picture.height / self.height
            axes = figure.add_axes(place)
            axes.imshow(picture, interpolation="none")
            axes.set_axis_off()
        for line in self.lines:
            x, y, weight = line.left / self.width, 1 - line.baseline / self.height, "bold" if line.bold else "normal"
            figure.text(x, y, line.text, size=line.points, color=line.colour, weight=weight, parse_math=False)
        return figure


@lru_cache(maxsize=128)
def _lettering(text: str, points: int, bold: bool) -> tuple[Image.Image, int, int]:
    """Render a line of text. Return its mask, and the offset of the mask's corner from the start of the baseline.

    It is cached because most lines are the same in every picture.
    """
    font = _font(points, bold)
    left, top, right, bottom = map(int, font.getbbox(text, anchor="ls"))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), text, 255, font, anchor="ls")
    return mask, left, top


@cache
def _font(points: int, bold: bool) -> ImageFont.FreeTypeFont:
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", name), points * DPI / 72)
