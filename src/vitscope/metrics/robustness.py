"""A heatmap should barely change under a little noise, and should change when the weights are randomised."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.distance import jensenshannon
from scipy.stats import spearmanr
from torch import Tensor

from vitscope.models.model import Model


def noisy_copies(model: Model, pixels: Tensor, seed: int, copies: int = 3, sigma: float = 0.02) -> Tensor:
    """Copies of the image with Gaussian noise. `sigma` is on the scale where colours run from 0 to 1."""
    noise = torch.randn(copies, *pixels.shape, generator=torch.Generator().manual_seed(seed))
    return pixels + noise * sigma / torch.tensor(model.preprocess.std).view(-1, 1, 1)


def cosine(first: Tensor, second: Tensor) -> float:
    return F.cosine_similarity(first.flatten().double(), second.flatten().double(), dim=0, eps=1e-300).item()


def jensen_shannon(first: Tensor, second: Tensor) -> float:
    """The divergence in bits, from 0 to 1, of the two heatmaps' magnitudes."""
    p, q = (tensor.abs().flatten().double().numpy() + 1e-300 for tensor in (first, second))
    return float(np.nan_to_num(jensenshannon(p, q, base=2)) ** 2)


def rank_correlation(first: Tensor, second: Tensor) -> float:
    """Spearman's coefficient; 0 if either heatmap is constant."""
    if first.max() == first.min() or second.max() == second.min():
        return 0.0
    return float(spearmanr(first.flatten().numpy(), second.flatten().numpy()).statistic)


def randomised(model: Model, seed: int) -> Model:
    """A copy in which every parameter is normal noise with that tensor's own mean and deviation (Adebayo et al.)."""
    shared = {id(model.text): None}
    if model.text:  # the text tower is not run again, and may be the larger part
        used = {id(parameter) for parameter in model.network.backbone.parameters()}
        shared |= {id(p): p for name, p in model.module.named_parameters() if id(p) not in used and "vis" not in name}  # type: ignore[misc]
    randomised_copy = copy.deepcopy(model, dict(shared))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in (
            *randomised_copy.module.parameters(),
            *(randomised_copy.head.parameters() if randomised_copy.head else ()),
        ):
            if id(parameter) not in shared and parameter.numel() > 1:
                noise = torch.randn(parameter.shape, generator=generator).to(parameter.device)
                parameter.copy_(noise * parameter.float().std() + parameter.float().mean())
    return randomised_copy
