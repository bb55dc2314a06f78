"""`vitscope.Swaps`, for a user's own training loop."""

import pickle
from collections import Counter
from dataclasses import replace
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from audits import planted
from torch.utils.data import DataLoader

import vitscope


def mark_in(image):
    """The class whose mark the image shows. It must show just one, and all of it."""
    counts = {label: (image == colour).all(2).sum() for label, colour in planted.MARKS.items()}
    assert sorted(counts.values()) == [0, planted.MARK**2]
    return max(counts, key=counts.get)


def test_the_subject_stays_and_the_mark_says_nothing_about_the_class(audited):
    torch.manual_seed(0)
    swaps, seen = vitscope.Swaps(audited, transform=np.asarray), Counter()
    assert len(swaps) == 60 and swaps.labels == list(planted.LABELS)
    for index in 4 * list(range(60)):
        image, label = swaps[index]
        original, disc, _ = planted.draw(planted.LABELS[index % 2], None, index)
        assert label == index % 2 and (image == original)[disc].mean() > 0.95
        seen[label, mark_in(image)] += 1
    assert len(seen) == 4 and min(seen.values()) > 42


def test_with_more_classes_each_is_as_likely_to_be_the_donors(audited, monkeypatch):
    torch.manual_seed(0)
    classes = torch.tensor([0] * 45 + [1] * 10 + [2] * 5)
    findings = audited._findings._replace(survey=replace(audited._findings.survey, targets=classes))
    swaps = vitscope.Swaps(replace(audited, _findings=findings))
    monkeypatch.setattr("vitscope.audits.swaps.Swapper.pixels", lambda _, swap: int(classes[swap.donor]))
    for index in 0, 59:
        assert np.bincount([swaps[index][0] for _ in range(900)]) == pytest.approx(3 * [300], abs=50)


def test_each_access_is_fresh_and_follows_torchs_seed(audited, home):
    def drawn(swaps):
        torch.manual_seed(0)
        return torch.stack([swaps[3][0] for _ in range(12)])

    swaps = vitscope.Swaps(audited, ignore="C0,C1")
    first, pickled = drawn(swaps), pickle.dumps(swaps)
    assert len(first.unique(dim=0)) >= 6 and b"transformers" not in pickled
    assert torch.equal(drawn(pickle.loads(pickled)), first) and torch.equal(
        drawn(vitscope.Swaps(home / "audit")), first
    )


def test_sending_swaps_to_a_spawned_worker_frees_nothing_of_the_audit(audited):
    targets = audited._findings.survey.targets
    address = targets.data_ptr()
    sent = ForkingPickler.loads(ForkingPickler.dumps(vitscope.Swaps(audited)))
    assert targets.data_ptr() == address and sent._classes.tolist() == targets.tolist()


def test_a_data_loaders_workers_draw_differently_from_each_other_and_in_each_epoch(audited):
    loader = DataLoader(vitscope.Swaps(audited), batch_size=8, sampler=16 * [5], num_workers=2)
    batches = [batch for _ in range(2) for batch in loader]
    assert all(images.shape == (8, 3, 64, 64) and labels.tolist() == 8 * [1] for images, labels in batches)
    assert len(torch.stack([images for images, _ in batches]).unique(dim=0)) == 4


def test_bad_input_is_refused_as_in_a_repair(audited):
    with pytest.raises(vitscope.InputError, match="no cue 'C99'"):
        vitscope.Swaps(audited, ignore="C99")
    with pytest.raises(vitscope.InputError, match="--ignore and --keep"):
        vitscope.Swaps(audited, ignore="C0", keep="C1")
    with pytest.raises(IndexError):
        vitscope.Swaps(audited)[60]
