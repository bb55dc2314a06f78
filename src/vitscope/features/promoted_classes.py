"""Which classes a feature promotes through its direct path to the head. The effect of later blocks is left out."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vitscope.models.model import Model


@torch.no_grad()
def head_slopes(model: Model, tokens: Tensor, size: Sequence[int]) -> Tensor:
    """(width, classes): how each logit changes, relative to their mean, when one channel rises on all tokens.

    `tokens` is the last block's (tokens, width). The slope is a finite difference, so it works through any head.
    """
    step = 0.05 * tokens.float().std(-1).median()
    offsets = torch.cat([torch.zeros(1, tokens.shape[-1]), torch.eye(tokens.shape[-1])]).to(tokens.device) * step
    outputs = torch.cat([model.read_out(tokens + part[:, None], size) for part in offsets.split(16)])
    slopes = (outputs[1:] - outputs[0]) / step
    return slopes - slopes.mean(1, keepdim=True) if model.num_outputs > 1 else slopes
