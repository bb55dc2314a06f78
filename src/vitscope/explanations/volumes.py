"""The map of a volume or a video: a sheet of its frames, and a page to step through them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from vitscope.drawing.figures import data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render

if TYPE_CHECKING:
    from vitscope.explanations.explanation import Explanation

MOST_ON_SHEET = 16
SHOWN_SIDE = 320


def strongest_frames(relevance: np.ndarray) -> list[int]:
    """All frames of a map, or of many the strongest in each stretch."""
    strength = np.abs(relevance).sum((1, 2))
    stretches = np.array_split(np.arange(len(strength)), min(len(strength), MOST_ON_SHEET))
    return [int(stretch[strength[stretch].argmax()]) for stretch in stretches]


def sheet(frames: np.ndarray) -> np.ndarray:
    """(frames, H, W, ...) in rows, as one image."""
    columns = math.ceil(math.sqrt(len(frames)))
    padded = np.concatenate([frames, np.zeros_like(frames[:1]).repeat(-len(frames) % columns, 0)])
    return np.concatenate([np.concatenate(row, axis=1) for row in np.split(padded, len(padded) // columns)])


def frames_page(explanations: Sequence["Explanation"]) -> str:
    """Of one volume. All frames of a map share one scale, so that a faint frame looks faint."""
    first = explanations[0]
    count, scale = len(first.relevance), SHOWN_SIDE / max(first.relevance.shape[1:])
    size = round(first.image.width * scale), count * round(first.image.height / count * scale)
    stacked, maps = first.image.resize(size, Image.Resampling.NEAREST), []
    for explanation in explanations:
        strength = explanation.relevance.abs().sum((1, 2))
        maps.append(
            {
                "title": f"{explanation.label}: {explanation.score:.3g} ({explanation.method})",
                "frames": _split(overlay(stacked, explanation.relevance.flatten(0, 1).numpy(), count), count),
                "shares": (strength / strength.sum()).nan_to_num().tolist(),
            }
        )
    start = int(first.relevance.abs().sum((1, 2)).argmax())
    return render("explanations/frames.html", title=first.label, photos=_split(stacked, count), maps=maps, start=start)


def _split(stacked: Image.Image, count: int) -> list[str]:
    return [data_uri(Image.fromarray(frame)) for frame in np.split(np.asarray(stacked), count)]
