"""Finding a model's position detectors from photos, and its curve detectors from drawn arcs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from vitscope.data.example import Example
from vitscope.data.preprocess import Size
from vitscope.features import detector_scores as detectors
from vitscope.models.model import Model
from vitscope.runs.records import Record
from vitscope.runs.run import Run
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import feature_stats
from vitscope.sparse.statistics import FeatureStats


@dataclass(frozen=True, eq=False)
class PositionDetector(Record):
    """A feature that fires at the same patches in most images.

    id:     the feature, as in L6#12.
    score:  the share of its entropy that the position explains.
    map:    (rows, columns): the share of images in which it fires at each patch.
    """

    id: str
    score: float
    map: list[list[float]]


@dataclass(frozen=True, eq=False)
class CurveDetector(Record):
    """A feature that is tuned to arcs which open in one direction.

    id:           the feature, as in L6#12.
    radius:       of the arcs to which it responds most, in patches.
    curves:       (radii, angles): its response to each arc.
    lines:        its response to a straight line at each angle.
    peak:         its strongest response to an arc.
    selectivity:  |Σ r(θ)·exp(iθ)| / Σ r(θ) at that radius.
    angle:        towards which its arcs open, in degrees anticlockwise from the right.
    line_share:   its strongest response to a line, over the peak.
    """

    id: str
    radius: float
    curves: list[list[float]]
    lines: list[float]
    peak: float
    selectivity: float
    angle: float
    line_share: float


@dataclass(frozen=True, eq=False)
class LayerDetectors(Record):
    """The detectors of one block.

    position:  those of a position, the best first.
    coverage:  the share of the patches that they cover.
    covering:  (rows, columns): how many of them cover each patch.
    curve:     those of a curve, the strongest first.
    """

    position: list[PositionDetector]
    coverage: float
    covering: list[list[int]]
    curve: list[CurveDetector]


def detect(
    run: Run, features: Dictionary, model: Model, examples: Sequence[Example], layers: list[int], batch_size: int
) -> dict[str, LayerDetectors]:
    stats, size = feature_stats(run, features, model, examples, layers, batch_size)
    tunings: dict[int, detectors.Tuning] = {}
    for grid in {layer_stats.grid for layer_stats in stats.values()}:
        on_grid = [layer for layer in layers if stats[layer].grid == grid]
        tunings |= _tunings(run, features, model, on_grid, size, grid, batch_size)
    return {str(layer): _layer_detectors(layer, stats[layer], tunings[layer]) for layer in layers}


def _tunings(
    run: Run, features: Dictionary, model: Model, layers: list[int], size: Size, grid: Size, batch_size: int
) -> dict[int, detectors.Tuning]:
    responses: dict[int, list[Tensor]] = {layer: [] for layer in layers}
    token = detectors.middle_patch(grid) - grid[0] * grid[1]
    drawn = map(model.preprocess.normalise, detectors.stimuli(size, grid))
    with run.bar("Showing curves", int(detectors.ANGLES * (len(detectors.RADII) + 0.5))) as advance:
        while batch := list(islice(drawn, batch_size)):
            for layer, x in features.inputs(model, torch.stack(batch), layers).items():
                responses[layer].append(features[layer].encode(x[:, token]).abs().cpu())
            advance(len(batch))
    return {layer: detectors.tuning(torch.cat(parts)) for layer, parts in responses.items()}


def _layer_detectors(layer: int, stats: FeatureStats, tuning: detectors.Tuning) -> LayerDetectors:
    scores = detectors.position_scores(stats.frequencies)
    placed = [unit for unit in scores.argsort(descending=True).tolist() if scores[unit] >= detectors.POSITION_SCORE]
    position = [
        PositionDetector(
            id=str(FeatureId(layer, unit)),
            score=scores[unit].item(),
            map=stats.frequencies[unit].view(stats.grid).double().round(decimals=2).tolist(),
        )
        for unit in placed
    ]
    curve = [
        CurveDetector(
            id=str(FeatureId(layer, unit)),
            radius=detectors.RADII[int(tuning.radius[unit])],
            curves=tuning.curves[unit].tolist(),
            lines=tuning.lines[unit].tolist(),
            peak=tuning.peak[unit].item(),
            selectivity=tuning.selectivity[unit].item(),
            angle=tuning.angle[unit].item(),
            line_share=tuning.line_share[unit].item(),
        )
        for unit in detectors.curve_detectors(tuning, stats.peaks.amax(1))
    ]
    covering = detectors.coverage(stats.frequencies[placed])
    return LayerDetectors(position, (covering > 0).float().mean().item(), covering.view(stats.grid).tolist(), curve)
