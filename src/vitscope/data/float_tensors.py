"""Noticing float tensors that the model's preprocessing cannot have made.

A float tensor counts as preprocessed. But a probe, a repair and features store the model's preprocessing, and later
apply it to files. They would then get other inputs than those that they were fitted on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError

_LOOKED_AT, _LEAST = 16, 4  # images. The values of fewer may be anything.
_OVERSHOOT = 0.25  # beyond black or white, as a share of the range. A resize gives a little.
_MOST_OUTSIDE = 0.01  # of the values
_SLACK = 0.1  # at each end of a usual range


def check_float_tensors(examples: Sequence[Example], preprocess: Preprocess) -> None:
    """Raise if the data hold float tensors of another size, or clearly of another normalisation."""
    sources = (each.source() if callable(each.source) else each.source for each in sample(examples, _LOOKED_AT, 0))
    given = [source for source in sources if isinstance(source, Tensor) and source.is_floating_point()]
    if not given or preprocess.unknown:
        return
    images = [Example("tensor", tensor).read(preprocess).pixels for tensor in given]
    (height, width), size = preprocess.size, given[0].shape[-2:]
    if not preprocess.follows_photo and size != (height, width):
        raise InputError(
            f"The data hold tensors of {size[0]}×{size[1]}, but the model prepares images as {height}×{width}. "
            f"Give it files or PIL images, or load it with image_size=({size[0]}, {size[1]})."
        )
    if len(images) < _LEAST or preprocess.has_user_normalisation or not preprocess.is_of_photos:
        return
    values = torch.cat([image.flatten(1) for image in images], dim=1)[..., None]
    if _is_out_of_range(values, preprocess) or _fills_a_usual_range(values, preprocess):
        raise InputError(
            f"The data hold tensors from {values.min():.3g} to {values.max():.3g}, which were not normalised as the "
            f"model's images are: {preprocess}. Give it files or PIL images, or load it with the mean= and std= of "
            "your transform. After ToTensor() alone, those are 0 and 1."
        )


def _is_out_of_range(values: Tensor, preprocess: Preprocess) -> bool:
    is_outside = (preprocess.to_unit(values) - 0.5).abs() > 0.5 + _OVERSHOOT
    return bool(is_outside.float().mean() > _MOST_OUTSIDE)


def _fills_a_usual_range(values: Tensor, preprocess: Preprocess) -> bool:
    """Whether the values start at 0 or at -1 and end by 1, although the model's black lies well below that."""
    black = preprocess.from_unit(torch.zeros(preprocess.channels, 1, 1)).max()
    is_start = (black < start - 2 * _SLACK and abs(values.min() - start) <= _SLACK for start in (0, -1))
    return bool(values.max() <= 1 + _SLACK) and any(is_start)
