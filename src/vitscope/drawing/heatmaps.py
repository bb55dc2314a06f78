"""Heatmaps as pictures. Red is evidence for the target, and blue is evidence against it."""

import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image, ImageChops, ImageFilter
from scipy.ndimage import gaussian_filter

from vitscope.data.outputs import with_source
from vitscope.drawing.figures import INK, MUTED, WARNING, png_bytes, save_figure
from vitscope.drawing.plate import Plate
from vitscope.runs.files import write_bytes

if TYPE_CHECKING:  # that module imports torch, and `compact predict` must run without torch
    from vitscope.metrics.check import Check

# The layout, in pixels: a picture's width, the gap between two, and the heights of the bands of text.
_SIDE, _GAP = 416, 16
_TITLE, _FOOT, _CAPTION, _CHECK = 80, 47, 39, 72
_LEVELS = np.linspace(-1, 1, 255)  # the value that each entry of a palette shows
_DIMMING = (0.35, 0.15, 0.15, 0, 0.15, 0.35, 0.15, 0, 0.15, 0.15, 0.35, 0)  # darker and greyer, as a colour matrix


class Panel(NamedTuple):
    """One heatmap in a figure.

    Attributes:
        relevance: The heatmap, as (height, width).
        label: The name of the target.
        value: The target's probability or score, as text.
        method: The name of the attribution method.
        check: The result of testing this heatmap, if it was tested.
        photo: The image to draw under it, if that differs from the figure's.
        title: The title of that image.
        outline: A mask to outline, such as a detection's box. It has the heatmap's shape.
    """

    relevance: np.ndarray
    label: str
    value: str
    method: str
    check: "Check | None" = None
    photo: Image.Image | None = None
    title: str = "what the model saw"
    outline: np.ndarray | None = None


def scaled(relevance: np.ndarray) -> np.ndarray:
    """Scale to [-1, 1]. The top 0.5% of values saturate, so that a few pixels do not take the whole colour range."""
    limit = np.quantile(np.abs(relevance), 0.995) or np.abs(relevance).max() or 1.0
    result: np.ndarray = np.clip(relevance / limit, -1, 1)
    return result


def heatmap(relevance: np.ndarray, size: tuple[int, int] | None = None) -> Image.Image:
    """Draw the heatmap without its image. `size` is (width, height), and is by default that of the heatmap."""
    levels = _as_levels(scaled(relevance))
    levels = _resized(levels, size or levels.size)
    levels.putpalette(colormaps["RdBu_r"](_LEVELS / 2 + 0.5, bytes=True)[:, :3].tobytes())
    return levels.convert("RGB")


def overlay(photo: Image.Image, relevance: np.ndarray, frames: int = 1) -> Image.Image:
    """Draw the heatmap, slightly blurred, over the whole of `photo`. The photo is dimmed where the heatmap is weak.

    Args:
        photo: The image.
        relevance: The heatmap, which is stretched to the photo's size.
        frames: The number of frames that are stacked from top to bottom in both. Blurring does not cross them.
    """
    height, width = min(relevance.shape[0], photo.height), min(relevance.shape[1], photo.width)
    shrunk = Image.fromarray(relevance.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    blur = max(photo.height / frames, photo.width) / 120  # in the photo's pixels
    by_frame = np.asarray(shrunk).reshape(frames, -1, width)
    smooth = gaussian_filter(by_frame, (0, blur * height / photo.height, blur * width / photo.width), truncate=3)
    levels = _as_levels(scaled(smooth).reshape(height, width)).resize(photo.size, Image.Resampling.BILINEAR)
    levels.putpalette(_overlay_palette(), "RGBA")
    heat, dimmed = levels.convert("RGBA"), photo.convert("RGB", _DIMMING)
    dimmed.paste(heat, mask=heat)
    return dimmed


def _as_levels(values: np.ndarray) -> Image.Image:
    """Return a greyscale image of the index of each value in `_LEVELS`."""
    return Image.fromarray((127 * values + 127.5).astype(np.uint8))


@cache
def _overlay_palette() -> bytes:
    warm, cold = colormaps["YlOrRd_r"](0.1 + 0.8 * _LEVELS), colormaps["Blues_r"](0.2 - 0.5 * _LEVELS)
    colours = np.where(_LEVELS[:, None] > 0, warm, cold)
    colours[:, 3] = 0.85 * np.abs(_LEVELS) ** 0.7
    return bytes((255 * colours).round().astype(np.uint8))


def _resized(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Resize a picture. One that is enlarged three times or more keeps sharp pixels."""
    is_coarse = size[0] >= 3 * picture.width and size[1] >= 3 * picture.height
    return picture.resize(size, Image.Resampling.NEAREST if is_coarse else Image.Resampling.BILINEAR)


def outlined(picture: Image.Image, mask: np.ndarray | None) -> Image.Image:
    """Draw the border of a mask, such as a detected box or a region, on the picture."""
    if mask is None:
        return picture
    inside = Image.fromarray(255 * (mask > 0.5).astype(np.uint8)).resize(picture.size, Image.Resampling.NEAREST)
    edge = ImageChops.difference(inside.filter(ImageFilter.MaxFilter(3)), inside.filter(ImageFilter.MinFilter(3)))
    return Image.composite(Image.new("RGB", picture.size, "lime"), picture, edge)


def save_picture(figure: Figure | Plate, path: Path, name: str, source: Any) -> None:
    """Save the figure for one image, at a path from `picture_paths`. A PNG records which image it shows."""
    if path.suffix.lower() == ".png":
        write_bytes(path, with_source(png_bytes(figure), name, source))
    else:
        save_figure(figure, path)


def heatmap_figure(photo: Image.Image, rows: Sequence[Sequence[Panel]], caption: str = "") -> Plate:
    """Lay out rows that each show the photo, and then one method's heatmap and overlay, or several overlays."""
    columns = max(len(rows[0]), 2) + 1
    height = round(_SIDE * min(max(photo.height / photo.width, 0.25), 1.5))
    above, pitch = _CAPTION * bool(caption), _TITLE + height + _CHECK * bool(rows[0][0].check)
    plate = Plate(columns * (_SIDE + _GAP) + _GAP, above + len(rows) * pitch + _FOOT)
    plate.write(_GAP, above, textwrap.shorten(caption, 40 * columns, placeholder="..."), 11, INK)
    for row, panels in enumerate(rows):
        first, top = panels[0], above + row * pitch + _TITLE
        label = textwrap.shorten(first.label, 24 * columns, placeholder="...")
        plate.write(_GAP, top - 39, f"{label}  ·  {first.value}", 14, INK, bold=True)
        for column, (picture, title) in enumerate(_cells(first.photo or photo, panels, height)):
            left = _GAP + column * (_SIDE + _GAP)
            margins = (_SIDE - picture.width) // 2, (height - picture.height) // 2
            plate.place(outlined(picture, first.outline), left + margins[0], top + margins[1])
            plate.write(left, top - 9, title if len(title) < 44 else f"{title[:41]}...", 9, MUTED)
        for column, panel in enumerate(panels, start=1):
            if check := panel.check:
                left, failed = _GAP + column * (_SIDE + _GAP), check.is_warning
                for line, figures in enumerate(check.lines, start=1):
                    plate.write(left, top + height + 2 + 20 * line, figures, 8, MUTED)
                plate.write(left, top + height + 64, check.verdict, 9, WARNING if failed else MUTED, bold=failed)
    legend = "Red and yellow are evidence for the target, blue against it. Each heatmap has its own scale."
    plate.write(_GAP, plate.height - 17, legend, 8, MUTED)
    return plate


def _cells(photo: Image.Image, panels: Sequence[Panel], height: int) -> list[tuple[Image.Image, str]]:
    """Return a row's pictures and titles. All have the photo's proportions, so that they show the same area."""
    scale = min(_SIDE / photo.width, (height + 0.49) / photo.height)
    shown = _resized(photo, (max(round(scale * photo.width), 1), max(round(scale * photo.height), 1)))
    overlays = [(overlay(shown, panel.relevance), panel.method) for panel in panels]
    if len(panels) == 1:
        overlays = [(heatmap(panels[0].relevance, shown.size), panels[0].method), (overlays[0][0], "overlay")]
    return [(shown, panels[0].title), *overlays]
