"""Choosing between heatmaps by measurement, which is our own. Each candidate costs at most one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.targets.resolving import Target, Targets


class Choice(NamedTuple):
    """The candidate heatmaps for one image and target.

    Attributes:
        hider: Hides patches of the image.
        target: The score that the test reads.
        candidates: The relevance of each patch, as (candidates, rows, columns), on the CPU.
        alone: Whether to show the most relevant patches alone, instead of hiding them.
    """

    hider: Hider
    target: Target
    candidates: Tensor
    alone: bool = False

    def masks(self, share: float) -> Tensor:
        """The patches that each candidate's test hides."""
        ranks = torch.stack([self.hider.ranks(patches) for patches in self.candidates])
        top = ranks < max(round(share * ranks[0].numel()), 1)
        return ~top if self.alone else top

    def scores(self, outputs: Tensor) -> Tensor:
        """The target's score for each candidate's outputs. Probabilities become log-odds, since `lead` is in logits."""
        if self.hider.model.link == "identity" and self.target.is_plain:
            outputs = outputs.float().clamp(1e-30, 1 - 1e-7).logit()
        return Targets([self.target])(outputs)

    def winner(self, scores: Tensor, lead: float) -> int:
        merits = (scores if self.alone else -scores).nan_to_num(-torch.inf)
        return int(merits.argmax()) if merits.max() > merits[0] + lead else 0


def best_candidates(choices: Sequence[Choice], share: float, lead: float) -> list[int]:
    """Return the position of each choice's best candidate. The first is kept unless another beats it by over `lead`.

    Each one's top `share` of the patches is hidden, and a lower score is better. With `alone`, a higher one is. The
    check under a picture hides halves, so it repeats no such pass. The choices are for one model, and share batches.
    """
    masks = [choice.masks(share) for choice in choices]
    tested = [row for row, hidden in enumerate(masks) if (hidden != hidden[0]).any()]
    if not tested:
        return [0] * len(choices)
    model, batch_size = choices[0].hider.model, choices[0].hider.batch_size
    at_once, outputs = max(batch_size // len(masks[0]), 1), list[Tensor]()
    for start in range(0, len(tested), at_once):
        images = [choices[row].hider.hidden_images(masks[row]) for row in tested[start : start + at_once]]
        outputs += model.predict(torch.cat(images), batch_size).split(len(masks[0]))
    outputs_by_row = zip(tested, outputs, strict=True)
    on_device = torch.stack([choices[row].scores(by_candidate) for row, by_candidate in outputs_by_row])
    scores = dict(zip(tested, on_device.cpu(), strict=True))
    return [choice.winner(scores[row], lead) if row in scores else 0 for row, choice in enumerate(choices)]
