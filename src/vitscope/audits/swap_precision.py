"""Whether an audit's or a repair's swaps may run in bfloat16, although they are compared with images in float32.

A head that tells its classes apart by small differences of the features also magnifies their rounding. That would count
as the effect of a swap, so it is measured first, on a few unchanged images.
"""

import math

import torch

from vitscope.audits.survey import Survey
from vitscope.data.dataset import read_pixels
from vitscope.models.model import Model
from vitscope.models.precision import lowered

TRIED = 16  # images, at least
MOST_ROUNDING = 0.03  # of their mean margin. At twice that, rounding alone flipped 3% of one probe's predictions.


def model_for_swaps(survey: Survey, batch_size: int) -> Model:
    """Return the audited model, without its mixed precision if that moves its answers too far."""
    model, dtype = survey.model, survey.model.precision.product_dtype
    if dtype is None or rounding(survey, dtype, batch_size) <= MOST_ROUNDING:
        return model
    return model.derive(mixed_precision=False)


def rounding(survey: Survey, dtype: torch.dtype, batch_size: int) -> float:
    """How far the lowered products move the images' margins, as a share of those margins.

    It runs whole batches, since on a GPU their size decides which products are lowered.
    """
    model, task = survey.model, survey.task
    tried = torch.linspace(0, len(survey.examples) - 1, math.ceil(TRIED / batch_size) * batch_size).long().tolist()
    pixels = read_pixels([survey.examples[index] for index in tried], model.preprocess)

    def margins() -> torch.Tensor:
        return task.margins(task.logits(model.predict(pixels, batch_size)).cpu(), survey.targets[tried])

    exact = margins()
    with lowered(dtype):
        rounded = margins()
    return float((rounded - exact).abs().sum() / exact.abs().sum())
