"""The memory by which a GPU's batches are sized."""

import timm

import vitscope
from vitscope.models.batch_size import kept_for_gradient


def kept(depth, side):
    module = timm.models.VisionTransformer(img_size=side, patch_size=8, embed_dim=256, depth=depth, num_heads=4)
    return kept_for_gradient(vitscope.load(module.eval(), image_size=side, mean=0.5, std=0.5))


def test_what_a_gradient_keeps_counts_the_activations_and_not_the_weights():
    """A block keeps the inputs of two norms and of its activation, and attention's three inputs and its output.

    Its four heads have a matrix each.
    """
    block = kept(3, 32) - kept(2, 32)
    values = (1 + 1 + 4 + 4) * 17 * 256 + 4 * 17 * 17
    assert 4 * values <= block < 1.01 * 4 * values
