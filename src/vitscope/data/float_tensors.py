"""Noticing float tensors that the model's preprocessing cannot have made.

A float tensor counts as preprocessed. But a probe, a repair and features store the model's preprocessing, and later
apply it to files. They would then get other inputs than those that they were fitted on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitscope.data.dataset import sample
from vitscope.data.example import Example, prepare
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError

_LOOKED_AT, _LEAST = 16, 4  # images. The values of fewer may be anything.
_OVERSHOOT = 0.25  # beyond black or white, as a share of the range. A resize gives a little.
_MOST_OUTSIDE = 0.01  # of the values
_SLACK = 0.1  # at each end of a usual range


def check_float_tensors(examples: Sequence[Example], preprocess: Preprocess) -> None:
    """Raise if the data hold float tensors of another size, or clearly of another normalisation."""
    sources = (example.fetch() for example in sample(examples, _LOOKED_AT, 0))
    given = [source for source in sources if isinstance(source, Tensor) and source.is_floating_point()]
    if not given or preprocess.unknown:
        return
    images = [prepare(tensor, preprocess) for tensor in given]
    sizes = {tuple(image.by_frame(image.pixels[0]).shape[-2:]) for image in images}
    if not preprocess.follows_photo and (others := sizes - {preprocess.size}):
        height, width = min(others)
        raise InputError(
            f"The data hold tensors of {height}×{width}, but the model prepares images as "
            f"{preprocess.size[0]}×{preprocess.size[1]}. Give it files or PIL images, or load it with "
            f"image_size=({height}, {width})."
        )
    if len(images) < _LEAST or preprocess.has_user_normalisation or not preprocess.is_of_photos:
        return
    values = torch.cat([image.pixels.flatten(1) for image in images], dim=1)[..., None]
    is_usual_range = _fills_a_usual_range(values, preprocess) and not _are_eight_bit_colours(values, preprocess)
    if is_usual_range or _is_out_of_range(values, preprocess):
        raise InputError(
            f"The data hold tensors from {values.min():.3g} to {values.max():.3g}, which seem not to be normalised as "
            f"the model's images are: {preprocess}. Give it files or PIL images, or load it with the mean= and std= "
            "of your transform, even if they are the same. After ToTensor() alone, they are 0 and 1."
        )


def _are_eight_bit_colours(values: Tensor, preprocess: Preprocess) -> bool:
    """Whether the model's normalisation of some 8-bit images gives just these values, as pale ones may."""
    levels = 255 * preprocess.to_unit(values)
    return torch.allclose(levels, levels.round(), atol=0.01)


def _is_out_of_range(values: Tensor, preprocess: Preprocess) -> bool:
    is_outside = (preprocess.to_unit(values) - 0.5).abs() > 0.5 + _OVERSHOOT
    return bool(is_outside.float().mean() > _MOST_OUTSIDE)


def _fills_a_usual_range(values: Tensor, preprocess: Preprocess) -> bool:
    """Whether the values start at 0 or at -1 and end by 1, although the model's black lies well below that."""
    black = preprocess.from_unit(torch.zeros(preprocess.channels, 1, 1)).max()
    is_start = (black < start - 2 * _SLACK and abs(values.min() - start) <= _SLACK for start in (0, -1))
    return bool(values.max() <= 1 + _SLACK) and any(is_start)
