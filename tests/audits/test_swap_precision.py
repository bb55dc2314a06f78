"""Swaps run in bfloat16 only if its rounding cannot pass for their effect."""

from contextlib import contextmanager

import pytest
import torch

import vitscope
from vitscope.audits import swap_precision, swap_rounds, swap_testing
from vitscope.models import precision


@pytest.fixture
def lowering(cheat, quick, monkeypatch):
    """Lowered passes move one logit by `shift`. The dtypes that the swaps asked for are noted."""

    class Lowering:
        shift, dtypes = 0.0, set()

    @contextmanager
    def lowered(dtype):
        shift = torch.tensor([Lowering.shift * (dtype is not None), 0])
        with cheat.head.register_forward_hook(lambda _, __, logits: logits + shift):
            yield

    monkeypatch.setattr(precision, "has_native_bfloat16", lambda device: True)
    monkeypatch.setattr(swap_precision, "lowered", lowered)
    for module in swap_testing, swap_rounds:
        monkeypatch.setattr(module, "lowered", lambda dtype: Lowering.dtypes.add(dtype) or lowered(dtype))
    return Lowering


@pytest.mark.parametrize(("share", "expected"), [(0.01, torch.bfloat16), (0.06, None)])
def test_swaps_are_lowered_only_if_that_hardly_moves_the_margins(cheat, audited, home, lowering, share, expected):
    lowering.shift = share * audited._findings.survey.odds.abs().mean().item()
    result = vitscope.audit(cheat, home / "train.csv", progress=False)
    assert lowering.dtypes == {expected}
    lowering.dtypes.clear()
    repaired = vitscope.repair(result, progress=False)
    assert expected in lowering.dtypes and repaired.model.mixed_precision
    assert expected or lowering.dtypes == {None}


def test_rounding_that_would_flip_a_class_flips_no_control(cheat, home, lowering):
    def rates():
        cues = vitscope.audit(cheat, home / "train.csv", progress=False).cues
        return [(cue.id, cue.flip_rate, cue.control_rate) for cue in cues]

    exact, lowering.shift = rates(), 100.0
    assert rates() == exact


@pytest.mark.parametrize(("batch_size", "expected"), [(5, [5] * 8), (100, [100] * 2)])
def test_the_rounding_is_measured_in_batches_of_the_size_of_the_swaps(cheat, audited, batch_size, expected):
    sizes = []
    with cheat.head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits))):
        swap_precision.rounding(audited._findings.survey, torch.bfloat16, batch_size)
    assert sizes == expected
