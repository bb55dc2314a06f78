import math

import pytest
import torch
import torch.nn.functional as F

from vitscope.features import detector_scores as detectors
from vitscope.features.detectors_result import CurveDetector, Detectors, LayerDetectors, PositionDetector
from vitscope.features.figures import curve_figure, position_figure


def test_position_scores():
    one_patch, everywhere, rare = torch.eye(16)[3], torch.full((16,), 0.6), 0.01 * torch.eye(16)[5]
    half = torch.tensor([0.9] * 8 + [0.1] * 8)
    entropy = -(0.9 * math.log2(0.9) + 0.1 * math.log2(0.1))
    scores = detectors.position_scores(torch.stack([one_patch, everywhere, rare, half, torch.zeros(16)]))
    assert scores.tolist() == pytest.approx([1, 0, 0, 1 - entropy, 0], abs=1e-5)


def test_a_template_of_one_arc_is_found_as_a_curve_detector_at_its_angle():
    ink = torch.stack(
        [1 - torch.tensor(bytearray(s.tobytes()))[::3] / 255 for s in detectors.stimuli((56, 56), (7, 7))]
    )
    assert (ink.view(-1, 56, 56)[:, 27:29, 27:29].mean((1, 2)) > 0.4).all()  # all cross the middle patch's centre
    assert ink[0].view(56, 56)[:, 30:].sum() > ink[0].view(56, 56)[:, :26].sum()  # 0° opens to the right
    templates = ink[[18, 3 * detectors.ANGLES + 9]]  # an arc at 90°, and a line
    responses = (F.normalize(ink) @ F.normalize(templates).T - 0.6).relu()
    tuned = detectors.curve_tuning(responses)
    assert detectors.curve_detectors(tuned, torch.full((2,), 0.4)) == [0]
    assert tuned.angle[0] == pytest.approx(90, abs=3)


def test_each_detector_gets_a_panel_and_the_table_names_the_best():
    position = PositionDetector("L1#3", 0.9, [[1.0, 0.0], [0.0, 0.0]])
    curve = CurveDetector("L1#5", 1.0, [[1.0, 0.0, 0.0]] * 3, [0.0] * 3, 1.0, 1.0, 90.0, 0.0)
    layers = {"0": LayerDetectors([], 0.0, [[0, 0], [0, 0]], [])}
    for empty in (position_figure(layers), curve_figure(layers, detectors.RADII)):
        assert not empty.axes and "were found" in empty.texts[0].get_text()

    layers["1"] = LayerDetectors([position], 0.25, [[1, 0], [0, 0]], [curve])
    assert [axes.get_title() for axes in position_figure(layers).axes[:3]] == ["Block 1: 25% covered", "L1#3  0.90", ""]
    assert [axes.get_title() for axes in curve_figure(layers, detectors.RADII).axes] == ["L1#5  90°"]
    (table,) = Detectors("tiny", 12, layers).view()
    assert table.rows == [["0", "0", "0%", "0"], ["1", "1 (best: L1#3)", "25%", "1 (best: L1#5)"]]
