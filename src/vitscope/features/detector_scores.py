"""Position and curve detectors. The paper of Kim et al. shows both; these measures of them are ours."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from vitscope.data.preprocess import Size

ANGLES = 72
RADII = (1.0, 2.0, 4.0)  # in patches
POSITION_SCORE = 0.5  # a position detector's least score
_FINE = 4  # strokes are drawn this many times too large, to smooth their edges


def position_scores(frequencies: Tensor) -> Tensor:
    """For (units, patches) firing frequencies: the share of a unit's entropy that the position explains, MI/H."""

    def entropy(p: Tensor) -> Tensor:
        return torch.special.entr(p) + torch.special.entr(1 - p)

    overall = entropy(frequencies.mean(1))
    scores = ((overall - entropy(frequencies).mean(1)) / overall).nan_to_num(0.0)
    # A rare unit's few firings always seem to depend on position.
    return scores.clamp_min(0) * (frequencies.amax(1) >= 0.5)


def coverage(frequencies: Tensor) -> Tensor:
    """For each patch, the number of these units that fire there in most images."""
    return (frequencies >= 0.5).sum(0)


def stimuli(size: Size, grid: Size) -> Iterator[Image.Image]:
    """For each radius the arcs at every angle, and then straight lines over half a turn. All pass through the centre
    of the middle patch. An arc at angle θ opens towards θ, counted anticlockwise from the right."""
    height, width = size[0] / grid[0], size[1] / grid[1]
    middle = np.array([(grid[1] // 2 + 0.5) * width, (grid[0] // 2 + 0.5) * height])
    for radius in (*RADII, math.inf):
        for step in range(ANGLES if radius < math.inf else ANGLES // 2):
            angle = 2 * math.pi * step / ANGLES
            inward, along = np.array([math.cos(angle), -math.sin(angle)]), np.array([math.sin(angle), math.cos(angle)])
            r = min(radius, 1e6)
            turns = np.linspace(-1, 1, 41)[:, None] * min(2.5 / r, math.pi / 2)
            points = middle + width * r * (np.sin(turns) * along + (1 - np.cos(turns)) * inward)
            canvas = Image.new("L", (size[1] * _FINE, size[0] * _FINE), 255)
            ImageDraw.Draw(canvas).line((points * _FINE).ravel().tolist(), 0, round(width * _FINE / 4), "curve")
            yield canvas.reduce(_FINE).convert("RGB")


def middle_patch(grid: Size) -> int:
    return grid[0] // 2 * grid[1] + grid[1] // 2


class Tuning(NamedTuple):
    """Each field has a first axis for the units."""

    curves: Tensor  # (units, radii, angles)
    lines: Tensor  # (units, angles)
    radius: Tensor  # the index of the radius with the strongest response
    peak: Tensor
    selectivity: Tensor  # |Σ r(θ)·exp(iθ)| / Σ r(θ) at that radius
    angle: Tensor  # degrees
    line_share: Tensor  # the strongest response to a line, over the peak


def tuning(responses: Tensor) -> Tuning:
    """From (stimuli, units) responses at the middle patch."""
    arcs = len(RADII) * ANGLES
    curves, lines = responses[:arcs].T.unflatten(1, (len(RADII), ANGLES)), responses[arcs:].T.repeat(1, 2)
    peak, radius = curves.amax(2).max(1)
    best = curves[torch.arange(len(curves)), radius]
    resultant = (best * torch.exp(2j * math.pi * torch.arange(ANGLES) / ANGLES)).sum(1)
    selectivity = (resultant.abs() / best.sum(1)).nan_to_num(0.0)
    return Tuning(curves, lines, radius, peak, selectivity, resultant.angle().rad2deg() % 360, lines.amax(1) / peak)


def curve_detectors(tuned: Tuning, natural_peaks: Tensor) -> Sequence[int]:
    """Units tuned to one direction, twice as strong on a curve as on any line, and at least half as strong as on
    any photo. The strongest come first."""
    chosen = (tuned.selectivity >= 0.7) & (tuned.line_share <= 0.5) & (tuned.peak >= 0.5 * natural_peaks)
    chosen &= natural_peaks > 0
    return sorted(chosen.nonzero()[:, 0].tolist(), key=lambda unit: -tuned.peak[unit].item())
