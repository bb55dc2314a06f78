"""`AutoencoderTrainer`: the loss of one plain TopK autoencoder, and the search for its k."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse import topk
from vitscope.sparse.activations import Packed
from vitscope.sparse.base_trainer import Trainer

RATE = 0.1
AUXILIARY_WEIGHT = 1 / 32
SMALLEST_K = 4
MARGIN = 0.95  # the search aims at this fraction of the FVU limit, so that the limit also holds on unseen images


def largest_k(width: int, features: int) -> int:
    """The upper bound of the search, 160 at a width of 384. Beyond it, the activations are hardly sparse."""
    return max(min(5 * width // 12, features // 2), 1)


@dataclass(frozen=True)
class KSearch:
    """Adjust k during training, so that the FVU on these standardised (tokens, width) ends just under `max_fvu`."""

    tokens: Tensor
    max_fvu: float
    largest: int


def unexplained(coder: Autoencoder, tokens: Tensor) -> float:
    """The fraction of variance unexplained (FVU) on standardised (tokens, width)."""
    with torch.no_grad():
        error = (coder.decode(coder.codes(tokens)) - tokens).square().sum()
        return (error / (tokens - tokens.mean(0)).square().sum()).item()


class AutoencoderTrainer(Trainer[Autoencoder]):
    """Minimises the squared error on standardised (tokens, width), and keeps each decoder row at unit length."""

    def __init__(
        self,
        coder: Autoencoder,
        steps: int,
        search: KSearch | None = None,
        group: ProcessGroup | None = None,
        layer: int = 0,
    ) -> None:
        # Adam moves each weight by about its rate, so wider rows and longer runs take a smaller one.
        rate = RATE * coder.width**-0.5 * min(1000 / steps, 1) ** 0.5
        super().__init__(coder, [{"params": list(coder.parameters()), "lr": rate}], coder.features, steps, group)
        self.search, self.layer, self.checks_every = search, layer, max(min(steps // 30, 20), 1)

    def read(self, batch: Mapping[int, Packed]) -> Tensor:
        return standardise(batch[self.layer].unpack(self.device)).tokens

    def further_losses(self, tokens: Tensor, codes: topk.Codes) -> list[Tensor]:
        """What to minimise besides the squared error. Nested training has such a loss."""
        return []

    def backward(self, tokens: Tensor) -> Tensor:
        codes = self.coder.codes(tokens)
        reconstruction = self.coder.decode(codes)
        error = reconstruction.detach() - tokens  # the gradient of half the squared error
        losses = self.further_losses(tokens, codes)
        if len(dead := self.dead.nonzero()[:, 0]):
            losses.append(self.auxiliary_loss(tokens, error, dead))
        torch.autograd.backward([reconstruction, *losses], [error, *map(torch.ones_like, losses)])
        if (self.done + 1) % self.checks_every == 0:
            self.fvu = (error.square().sum() / (tokens - tokens.mean(0)).square().sum()).item()
        return codes.active.totals(codes.values.detach())

    def auxiliary_loss(self, tokens: Tensor, error: Tensor, dead: Tensor, every: int = 8) -> Tensor:
        """Revive the `dead` features: the top ones must reconstruct the live ones' error, on a sample of the tokens."""
        coder = self.coder
        centred = tokens[::every] - coder.decoder_bias.detach()
        scores = torch.addmm(coder.encoder_bias[dead], centred, coder.encoder.index_select(0, dead).T)
        values, indices = scores.topk(min(coder.width // 2, len(dead)), sorted=False)
        # No ReLU: a feature that is negative everywhere would get no gradient through it.
        codes = topk.Codes(values, topk.Active(indices, len(dead)))
        reconstruction = topk.decode(codes, coder.decoder.index_select(0, dead))
        return AUXILIARY_WEIGHT * every * (reconstruction + error[::every]).square().sum() / 2

    def update(self, fired: Tensor) -> None:
        rows = self.coder.decoder
        assert rows.grad is not None
        # The rows keep unit length, so drop the part of each gradient that is parallel to its row.
        rows.grad.addcmul_(rows, torch.linalg.vecdot(rows.grad, rows)[:, None], value=-1)
        super().update(fired)
        rows.div_(rows.norm(dim=1, keepdim=True))
        if self.search and self.done % self.checks_every == 0 and self.done > 0.1 * self.steps:
            self._adjust_k(self.search)

    def _adjust_k(self, search: KSearch) -> None:
        coder, remaining = self.coder, 1 - self.done / self.steps
        assert coder.k is not None
        goal = MARGIN * search.max_fvu * (1 + 0.4 * remaining**2)  # further training will close this gap
        ratio = self.group.broadcast(unexplained(coder, search.tokens)) / goal
        # Late in the run the coder can no longer adapt to a smaller k.
        factor = min(max(ratio, 0.8 if remaining > 0.15 else 1), 1.2)
        wanted = math.ceil(coder.k * factor)
        coder.k = min(max(wanted, SMALLEST_K), search.largest)

    def state(self) -> dict[str, Any]:
        return super().state() | {"k": self.coder.k}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.coder.k = state["k"]
