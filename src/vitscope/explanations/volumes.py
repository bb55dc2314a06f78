"""Draws the heatmap of a volume or a video: a contact sheet of its frames, and a page that steps through them."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from vitscope.drawing.figures import data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render

MOST_ON_SHEET = 16
SHOWN_SIDE = 320


def strongest_frames(relevance: np.ndarray) -> list[int]:
    """The frames to draw: all of them, or if there are too many, the strongest in each of equally long stretches."""
    strength = np.abs(relevance).sum((1, 2))
    stretches = np.array_split(np.arange(len(strength)), min(len(strength), MOST_ON_SHEET))
    return [int(stretch[strength[stretch].argmax()]) for stretch in stretches]


def sheet(frames: np.ndarray) -> np.ndarray:
    """Lay out (frames, H, W, ...) row by row, as one image."""
    columns = math.ceil(math.sqrt(len(frames)))
    padded = np.concatenate([frames, np.zeros_like(frames[:1]).repeat(-len(frames) % columns, 0)])
    return np.concatenate([np.concatenate(row, axis=1) for row in np.split(padded, len(padded) // columns)])


def volume_page(title: str, frames: Image.Image, heatmaps: Sequence[tuple[str, Tensor]]) -> str:
    """The page of one volume. All frames of a heatmap share one colour scale, so that a faint frame looks faint.

    Args:
        title: The page's title.
        frames: The frames, stacked from top to bottom.
        heatmaps: The heading and the (frames, H, W) relevance of each heatmap.
    """
    first = heatmaps[0][1]
    count, scale = len(first), SHOWN_SIDE / max(first.shape[1:])
    size = round(frames.width * scale), count * round(frames.height / count * scale)
    stacked = frames.resize(size, Image.Resampling.NEAREST)
    maps = []
    for heading, relevance in heatmaps:
        strength = relevance.abs().sum((1, 2))
        maps.append(
            {
                "title": heading,
                "frames": _split(overlay(stacked, relevance.flatten(0, 1).numpy(), count), count),
                "shares": (strength / strength.sum()).nan_to_num().tolist(),
            }
        )
    start = int(first.abs().sum((1, 2)).argmax())
    return render("explanations/frames.html", title=title, photos=_split(stacked, count), maps=maps, start=start)


def _split(stacked: Image.Image, count: int) -> list[str]:
    return [data_uri(Image.fromarray(frame)) for frame in np.split(np.asarray(stacked), count)]
