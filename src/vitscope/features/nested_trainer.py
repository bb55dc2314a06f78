"""Nested training, our recipe for features that give small circuits: a few features should carry most of an image.

1. All the active features must reconstruct a token, as in plain training.
2. As in Matryoshka autoencoders (Bussmann et al., arXiv 2503.17547), so must a subset by itself. Here the subset is an
   image's strongest 16, 64 or 128 features, because a circuit keeps a few features for a whole image.
3. An image has only one class token, so the autoencoder would memorise them. Each class token is therefore drawn many
   times, and mixed with the class tokens of other images.
4. In the last steps, each autoencoder also follows a gradient from the whole chain of them. See chain.py.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, Coding, KSearch
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Packed
from vitscope.sparse.buffer import TokenGroups
from vitscope.sparse.topk import Codes

SUBSET_SIZES = 16, 64, 128  # used in turn
SUBSET_WEIGHT = 1.0
CHAIN_WEIGHT = 1.0  # the length of the chain's gradient, relative to the block's own
FULL_RATE_WIDTH, RATE_POWER = 384, 1.5  # wider blocks learn more slowly; on ViT-B/16, a third of the rate did better


@lru_cache(maxsize=1)  # every block uses the same, so they are copied to the device once
def _mixing_weights(step: int, count: int, device: torch.device) -> Tensor:
    return torch.randn(count, 1, generator=torch.Generator().manual_seed(step)).to(device)


def by_rank(values: Tensor, indices: Tensor, order: Tensor, count: int) -> Tensor:
    """(images, tokens, count): the activations of the first features in each image's `order`, as (images, features).

    `values` and `indices` are the codes, as (images, tokens, k).
    """
    ranks = order.argsort(1).clamp_max(count).gather(1, indices.flatten(1)).view_as(indices)
    return values.new_zeros(*values.shape[:2], count + 1).scatter_add(2, ranks, values)[..., :count]


class NestedTrainer(AutoencoderTrainer):
    """`has_subsets` is off for the model's last block, of which the head reads too few tokens to need them."""

    def __init__(
        self,
        coder: Autoencoder,
        steps: int,
        search: KSearch | None,
        group: ProcessGroup,
        layer: int,
        groups: TokenGroups,
        has_subsets: bool,
    ) -> None:
        super().__init__(coder, steps, search, group, layer)
        self.peak_rates = [rate * min(FULL_RATE_WIDTH / coder.width, 1) ** RATE_POWER for rate in self.peak_rates]
        self.token_groups, self.has_subsets = groups, has_subsets
        self.subset_sizes = torch.tensor(SUBSET_SIZES, device=self.device)
        self.chain_gradients: Sequence[Tensor] = ()  # for the next step, one for each of the coder's parameters
        self.baseline_codes: Tensor | None = None  # (tokens, features), as the chain last measured them

    @property
    def kind(self) -> Hashable:
        return super().kind, self.has_subsets

    def tokens_of(self, packed: Packed) -> Tensor:
        """(tokens, width): for each image, its mixed class tokens and then its patches."""
        count = self.token_groups.class_tokens
        by_image = super().tokens_of(packed).unflatten(0, (-1, self.token_groups.length))  # (images, length, width)
        others, own, patches = by_image[:, :count], by_image[:, count : 2 * count], by_image[:, 2 * count :]
        weights = _mixing_weights(self.done, count, self.device)
        return torch.cat([standardise(own + weights * others).tokens, patches], dim=1).flatten(0, 1)

    def further_losses(self, coder: Coding, tokens: Tensor, codes: Codes) -> list[Tensor]:
        if not self.has_subsets:
            return []
        return [SUBSET_WEIGHT * (self.from_strongest(coder, codes) - tokens).square().sum() / 2]

    def from_strongest(self, coder: Coding, codes: Codes) -> Tensor:
        """Decode each image from its strongest features alone, ranked by their squared activations over its tokens."""
        groups = self.token_groups
        values = codes.values.unflatten(0, (-1, groups.length - groups.class_tokens))  # (images, tokens, k)
        indices = codes.active.indices.view_as(values)
        energy = values.new_zeros(len(values), coder.features)
        energy.scatter_add_(1, indices.flatten(1), values.detach().flatten(1).square())
        order, count = energy.argsort(1, descending=True), min(max(SUBSET_SIZES), coder.features)
        # An image's subset size follows from its place in its lane, which does not depend on the number of processes.
        turns = self.done * groups.per_lane + torch.arange(len(values), device=self.device) % groups.per_lane
        kept = torch.arange(count, device=self.device) < self.subset_sizes[turns % len(SUBSET_SIZES), None]
        return coder.decode_chosen(by_rank(values, indices, order, count) * kept[:, None], order[:, :count])

    def update(self, fired: Tensor) -> None:
        # A gradient can grow or fade by orders of magnitude on its way through the blocks, so its length is set.
        # One that has overflowed in a half-precision model is left out.
        if self.chain_gradients:
            gradients = [weight.grad for weight in self.coder.parameters() if weight.grad is not None]
            ratio = CHAIN_WEIGHT * get_total_norm(gradients) / get_total_norm(self.chain_gradients)
            scale = ratio.nan_to_num(0, 0, 0)
            for gradient, chained in zip(gradients, self.chain_gradients, strict=True):
                gradient.addcmul_(chained.nan_to_num(0, 0, 0), scale)
        super().update(fired)

    def state(self) -> dict[str, Any]:
        return super().state() | {"baseline_codes": self.baseline_codes}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if state["baseline_codes"] is not None:
            self.baseline_codes = state["baseline_codes"].to(self.device)
