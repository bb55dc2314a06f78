"""A probe's held-out accuracy covers every class, or names those that it does not."""

import numpy as np
import pytest
import torch
from PIL import Image

import vitscope
from vitscope.probes.fitting import held_out_rows


def images(sizes):
    """Noise, so that no class can be told from another."""
    generator = np.random.default_rng(0)
    names = [name for name, size in sizes.items() for _ in range(size)]
    return [(Image.fromarray(generator.integers(0, 256, (32, 32, 3), dtype=np.uint8)), name) for name in names]


@pytest.mark.parametrize(("sizes", "expected"), [([30, 4, 2, 1], [6, 1, 1, 0]), ([4, 4, 2], [0, 0, 0])])
def test_a_small_class_gives_one_image_unless_all_are_small(sizes, expected):
    classes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    assert classes[held_out_rows(classes, 0)].bincount(minlength=len(sizes)).tolist() == expected


def test_a_class_that_cannot_be_learned_lowers_the_accuracy(tiny):
    probe = vitscope.fit_probe(tiny, images({"common": 30, "rare": 3}), progress=False)
    assert probe.held_out_accuracy <= 6 / 7 + 1e-6 and not probe.untested


def test_a_class_of_one_image_is_named_as_untested(tiny):
    probe = vitscope.fit_probe(tiny, images({"common": 10, "single": 1}), progress=False)
    assert probe.untested == ["single"] and "no image of single" in probe.view()[-1]
