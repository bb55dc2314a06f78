"""Refitting a linear head, starting from the model's own.

With z an image's features, centred and scaled, and z' those of its swap:

    loss = Σ weight·CE(W·z + b, y) + λ·mean(W·(z − z'))² + (μ/2)·‖ΔW‖²

Only the rows of the classes in the data change, and their changes sum to zero. So classes that are not in the data
keep their logits, and the other classes cannot all rise against them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.runs.records import Record
from vitscope.tracing.hooks import differentiable


@dataclass(frozen=True, eq=False)
class RefitSettings(Record):
    """The settings with which a head is refitted.

    Attributes:
        kept: How much of the original head the refit starts from. At 1 it starts from that head, and at 0 from one
            that gives all classes in the data the same logit.
        pair_weight: λ, the weight of the term that gives an image and its swap the same logits.
        penalty: μ, the L2 penalty on the change of the weights.
    """

    kept: float
    pair_weight: float
    penalty: float


def balanced(*kinds: Sequence[object]) -> Tensor:
    """Return a weight for each image. They sum to one, and every combination of these kinds gets the same total."""
    keys = list(zip(*kinds, strict=True))
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    cells = torch.tensor([numbers[key] for key in keys])
    return 1 / (len(numbers) * cells.bincount()[cells])


def refit(
    weight: Tensor,
    bias: Tensor,
    features: Tensor,
    classes: Tensor,
    importance: Tensor,
    differences: Tensor | None,
    settings: RefitSettings,
) -> tuple[Tensor, Tensor]:
    """Return the new weight and bias.

    Args:
        weight: The head's own weight.
        bias: The head's own bias.
        features: (images, width), for originals and swaps alike.
        classes: Each image's class, as an output index.
        importance: Each image's weight in the loss, from `balanced`.
        differences: z − z' for each pair that should get the same logits, before centring and scaling.
        settings: The starting point and the weights of the loss terms.
    """
    present, targets = classes.unique(return_inverse=True)
    absent = torch.ones(len(weight), dtype=torch.bool).index_fill(0, present, False)
    mean, scale = features.mean(0), features.var(0).mean().sqrt().clamp_min(1e-12)
    inputs = (features - mean) / scale
    start, start_bias = (rows.mean(0).lerp(rows, settings.kept) for rows in (weight[present], bias[present]))
    start_logits = F.linear(features, start, start_bias)
    rivals = F.linear(features, weight[absent], bias[absent]).logsumexp(1, keepdim=True)  # absent classes, as one
    spread = None if differences is None or not len(differences) else differences.T @ differences / len(differences)

    with differentiable():
        change = torch.zeros(len(present), features.shape[1] + 1, requires_grad=True)  # the last column is the bias
        optimiser = torch.optim.LBFGS([change], max_iter=100, history_size=20, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            step, shift = (change - change.mean(0)).split(features.shape[1], dim=1)
            changed = F.linear(inputs, step.contiguous(), shift[:, 0])  # a slice's gradient takes ten times as long
            logits = torch.cat([start_logits + changed, rivals], dim=1)
            value = F.cross_entropy(logits, targets, reduction="none") @ importance
            value = value + settings.penalty / 2 * step.square().sum()
            if spread is not None:
                rows = start - start.mean(0) + step / scale
                value = value + settings.pair_weight * ((rows @ spread) * rows).sum(1).mean()
            value.backward()
            return value

        optimiser.step(loss)
    step, shift = (change - change.mean(0)).detach().split(features.shape[1], dim=1)
    new_weight = weight.index_copy(0, present, start + step / scale)
    return new_weight, bias.index_copy(0, present, start_bias + shift[:, 0] - step @ mean / scale)


def fit_logistic(features: Tensor, classes: Tensor, groups: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a new head. Every class must occur, and each of its groups counts the same."""
    weight = torch.zeros(int(classes.max()) + 1, features.shape[1])
    importance, settings = balanced(classes.tolist(), groups.tolist()), RefitSettings(0, 0, penalty)
    return refit(weight, weight[:, 0], features, classes, importance, None, settings)
