"""What makes a feature a position or a curve detector. Kim et al. show both kinds, and these measures are ours."""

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
POSITION_SCORE = 0.5  # the lowest score of a position detector
_OVERSAMPLING = 4  # strokes are drawn at this scale and then reduced, to smooth their edges


def position_scores(frequencies: Tensor) -> Tensor:
    """(units,): the fraction of the entropy of firing that the position explains, from (units, patches) rates."""

    def entropy(p: Tensor) -> Tensor:
        return torch.special.entr(p) + torch.special.entr(1 - p)

    overall = entropy(frequencies.mean(1))
    scores = ((overall - entropy(frequencies).mean(1)) / overall).nan_to_num(0.0)
    # A unit that fires rarely always seems to depend on position, so it scores 0.
    return scores.clamp_min(0) * (frequencies.amax(1) >= 0.5)


def coverage(frequencies: Tensor) -> Tensor:
    """(patches,): the number of units that fire at a patch in at least half of the images, from (units, patches)."""
    return (frequencies >= 0.5).sum(0)


def stimuli(size: Size, grid: Size) -> Iterator[Image.Image]:
    """Yield arcs of each radius at every angle, and then straight lines at the angles from 0° to 180°.

    All pass through the centre of the middle patch. An arc at angle θ opens towards θ, anticlockwise from the right.
    """
    height, width = size[0] / grid[0], size[1] / grid[1]
    middle = np.array([(grid[1] // 2 + 0.5) * width, (grid[0] // 2 + 0.5) * height])
    for radius in (*RADII, math.inf):
        for step in range(ANGLES if radius < math.inf else ANGLES // 2):
            angle = 2 * math.pi * step / ANGLES
            inward, along = np.array([math.cos(angle), -math.sin(angle)]), np.array([math.sin(angle), math.cos(angle)])
            r = min(radius, 1e6)
            turns = np.linspace(-1, 1, 41)[:, None] * min(2.5 / r, math.pi / 2)
            points = middle + width * r * (np.sin(turns) * along + (1 - np.cos(turns)) * inward)
            canvas = Image.new("L", (size[1] * _OVERSAMPLING, size[0] * _OVERSAMPLING), 255)
            ImageDraw.Draw(canvas).line(
                (points * _OVERSAMPLING).ravel().tolist(), 0, round(width * _OVERSAMPLING / 4), "curve"
            )
            yield canvas.reduce(_OVERSAMPLING).convert("RGB")


def middle_patch(grid: Size) -> int:
    return grid[0] // 2 * grid[1] + grid[1] // 2


class CurveTuning(NamedTuple):
    """How units respond to the stimuli. A field is (units,) unless its comment says otherwise."""

    curves: Tensor  # (units, radii, angles)
    lines: Tensor  # (units, angles)
    radius: Tensor  # the index of the radius with the strongest response
    peak: Tensor  # that response
    selectivity: Tensor  # |Σ r(θ)·exp(iθ)| / Σ r(θ) at that radius
    angle: Tensor  # degrees
    line_share: Tensor  # the strongest response to a line, divided by the peak


def curve_tuning(responses: Tensor) -> CurveTuning:
    """Summarise (stimuli, units) responses at the middle patch."""
    arcs = len(RADII) * ANGLES
    curves, lines = responses[:arcs].T.unflatten(1, (len(RADII), ANGLES)), responses[arcs:].T.repeat(1, 2)
    peak, radius = curves.amax(2).max(1)
    best = curves[torch.arange(len(curves)), radius]
    resultant = (best * torch.exp(2j * math.pi * torch.arange(ANGLES) / ANGLES)).sum(1)
    selectivity = (resultant.abs() / best.sum(1)).nan_to_num(0.0)
    return CurveTuning(
        curves, lines, radius, peak, selectivity, resultant.angle().rad2deg() % 360, lines.amax(1) / peak
    )


def curve_detectors(tuned: CurveTuning, natural_peaks: Tensor) -> Sequence[int]:
    """The units that are curve detectors, the strongest first. `natural_peaks` is (units,): their peaks on photos.

    A detector is tuned to one direction. Its peak on a curve is at least twice its peak on any line, and at least half
    of its peak on any photo.
    """
    chosen = (tuned.selectivity >= 0.7) & (tuned.line_share <= 0.5) & (tuned.peak >= 0.5 * natural_peaks)
    chosen &= natural_peaks > 0
    return sorted(chosen.nonzero()[:, 0].tolist(), key=lambda unit: -tuned.peak[unit].item())
