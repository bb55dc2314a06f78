"""Swaps of images whose layout is given, and not found."""

import numpy as np
import torch
from PIL import Image

from vitscope.audits.class_looks import ClassLooks
from vitscope.audits.cue_maps import NO_MASK, CueMaps, Layout, Pattern
from vitscope.audits.originals import Originals
from vitscope.audits.swaps import Swap, Swapper
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess


def with_mirror_image(array):
    return np.stack([array, array[:, ::-1]])


def test_an_image_that_is_its_own_donor_acts_as_its_mirror_image_would():
    """The user's cue is the left half of the subject, so the mirrored subject lies where the cue was."""
    nothing, subject, cue = np.zeros((3, 8, 8), np.int8)
    subject[1:7, 1:7] = cue[1:7, 1:4] = 1
    grids = CueMaps(nothing, nothing, subject, cue, np.full((8, 8), NO_MASK), nothing > 0)
    layout = Layout(CueMaps._make(map(with_mirror_image, grids)), frozenset(), frozenset())
    photos = with_mirror_image(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8))
    examples = [Example(str(number), Image.fromarray(photo), 0) for number, photo in enumerate(photos)]
    originals = Originals(examples, Preprocess((64, 64), (64, 64)))
    swapper = Swapper(layout, [Pattern("given")], originals, ClassLooks(layout, originals, np.zeros(2, int)))

    swapped = swapper.pixels(Swap(0, 0))
    assert torch.equal(swapped, swapper.pixels(Swap(0, 1)))
    assert not torch.equal(swapped, originals.reader(0)().pixels)
