"""Running the model to find position detectors on photos, and curve detectors on drawn arcs."""

from collections.abc import Sequence
from itertools import islice

import torch
from torch import Tensor

from vitscope.data.example import Example
from vitscope.data.preprocess import Size
from vitscope.features import detector_scores as detectors
from vitscope.features.config import DetectorsConfig
from vitscope.features.detectors_result import CurveDetector, Detectors, LayerDetectors, PositionDetector
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import feature_layers, feature_stats
from vitscope.sparse.statistics import FeatureStats


def search_detectors(
    run: Run, features: Dictionary, model: Model, examples: Sequence[Example], config: DetectorsConfig
) -> Detectors:
    layers = feature_layers(features, model, config.layers)
    stats, size = feature_stats(run, features, model, examples, layers, config.batch_size)
    tunings: dict[int, detectors.CurveTuning] = {}
    for grid in {layer_stats.grid for layer_stats in stats.values()}:  # the arcs are scaled to the patches
        on_grid = [layer for layer in layers if stats[layer].grid == grid]
        tunings |= _tunings(run, features, model, on_grid, size, grid, config.batch_size)
    by_layer = {str(layer): _layer_detectors(layer, stats[layer], tunings[layer]) for layer in layers}
    return Detectors(model.name, len(examples), by_layer)


def _tunings(
    run: Run, features: Dictionary, model: Model, layers: list[int], size: Size, grid: Size, batch_size: int
) -> dict[int, detectors.CurveTuning]:
    responses: dict[int, list[Tensor]] = {layer: [] for layer in layers}
    token = detectors.middle_patch(grid) - grid[0] * grid[1]  # counted from the end, past any class token
    drawn = map(model.preprocess.normalise, detectors.stimuli(size, grid))
    with run.bar("Measuring responses to curves", int(detectors.ANGLES * (len(detectors.RADII) + 0.5))) as advance:
        while batch := list(islice(drawn, batch_size)):
            for layer, x in features.inputs(model, torch.stack(batch), layers).items():
                responses[layer].append(features[layer].encode(x[:, token]).abs().cpu())
            advance(len(batch))
    return {layer: detectors.curve_tuning(torch.cat(parts)) for layer, parts in responses.items()}


def _layer_detectors(layer: int, stats: FeatureStats, tuning: detectors.CurveTuning) -> LayerDetectors:
    scores = detectors.position_scores(stats.frequencies)
    positional = [unit for unit in scores.argsort(descending=True).tolist() if scores[unit] >= detectors.POSITION_SCORE]
    position = [
        PositionDetector(
            id=str(FeatureId(layer, unit)),
            score=scores[unit].item(),
            map=stats.frequencies[unit].view(stats.grid).double().round(decimals=2).tolist(),
        )
        for unit in positional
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
    covering = detectors.coverage(stats.frequencies[positional])
    return LayerDetectors(position, (covering > 0).float().mean().item(), covering.view(stats.grid).tolist(), curve)
