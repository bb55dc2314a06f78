"""`AutoencoderTrainer`: the loss of one plain TopK autoencoder, and the search for its k."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse import topk
from vitscope.sparse.activations import Packed
from vitscope.sparse.base_trainer import Trainer

RATE = 0.1
AUXILIARY_WEIGHT = 1 / 32
AUXILIARY_EVERY = 8  # that loss is on one token in this many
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


class Coding(Protocol):
    """What the loss asks of an `Autoencoder`. A stack of them has the same methods: see stacks.py."""

    features: int

    def codes(self, tokens: Tensor) -> topk.Codes: ...
    def decode(self, codes: topk.Codes) -> Tensor: ...
    def decode_chosen(self, activations: Tensor, chosen: Tensor) -> Tensor: ...
    def from_dead(self, tokens: Tensor, is_dead: Tensor) -> Tensor: ...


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

    @property
    def kind(self) -> Hashable:
        """Trainers of one kind have the same loss, and weights of the same shape."""
        return self.coder.decoder.shape

    def read(self, batch: Mapping[int, Packed]) -> Tensor:
        return self.tokens_of(batch[self.layer])

    def tokens_of(self, packed: Packed) -> Tensor:
        return standardise(packed.unpack(self.device)).tokens

    def further_losses(self, coder: Coding, tokens: Tensor, codes: topk.Codes) -> list[Tensor]:
        """What to minimise besides the squared error. Nested training has such a loss."""
        return []

    def backward(self, tokens: Tensor) -> Tensor:
        return backward_together([self], self.coder, tokens)[0]

    def note_fvu(self, tokens: Tensor, error: Tensor) -> None:
        if (self.done + 1) % self.checks_every == 0:
            self.fvu = (error.square().sum() / (tokens - tokens.mean(0)).square().sum()).item()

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


def backward_together(trainers: Sequence[AutoencoderTrainer], coder: Coding, tokens: Tensor) -> list[Tensor]:
    """`Trainer.backward` for trainers of one kind. `coder` stands for all of theirs, and each has a run of `tokens`."""
    codes, count = coder.codes(tokens), len(trainers)
    reconstruction = coder.decode(codes)
    errors = reconstruction.detach() - tokens  # the gradient of half the squared error
    losses = trainers[0].further_losses(coder, tokens, codes)
    if (is_dead := torch.cat([trainer.dead for trainer in trainers])).any():
        losses.append(auxiliary_loss(coder, tokens, errors, is_dead))
    torch.autograd.backward([reconstruction, *losses], [errors, *map(torch.ones_like, losses)])
    for trainer, block_tokens, block_errors in zip(trainers, tokens.chunk(count), errors.chunk(count), strict=True):
        trainer.note_fvu(block_tokens, block_errors)
    entries = zip(codes.active.indices.chunk(count), codes.values.detach().chunk(count), strict=True)
    return [topk.Active(indices, coder.features).totals(values) for indices, values in entries]


def auxiliary_loss(coder: Coding, tokens: Tensor, errors: Tensor, is_dead: Tensor) -> Tensor:
    """Revive the dead features: the top ones must reconstruct the live ones' error, on a sample of the tokens."""
    blocks = len(is_dead) // coder.features
    tokens, errors = (rows.unflatten(0, (blocks, -1))[:, ::AUXILIARY_EVERY].flatten(0, 1) for rows in (tokens, errors))
    return AUXILIARY_WEIGHT * AUXILIARY_EVERY * (coder.from_dead(tokens, is_dead) + errors).square().sum() / 2
