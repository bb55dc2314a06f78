"""Training for circuits: a few features should hold most of an image, and the last block's the decision. It is ours.

1. As in Matryoshka autoencoders (Bussmann et al., arXiv 2503.17547), a part of the code must reconstruct alone. Here
   the part is an image's strongest 16, 64 or 128 features, since a circuit keeps a few features of a whole image.
2. An image has one class token, so training would learn them by heart. Each is served many times, mixed with others.
3. The last block has no part, and a large k. What its error node holds would pass by the whole circuit.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Packed
from vitscope.sparse.buffer import Runs
from vitscope.sparse.topk import Codes

K = 32
PARTS = 16, 128, 64, None  # None is the whole code


@dataclass(frozen=True)
class Place:
    """A block's place in the model."""

    layer: int
    is_last: bool

    def usual_k(self, width: int, features: int) -> int:
        return max(min(2 * width // 3 if self.is_last else min(K, width // 4), features // 2), 1)


class NestedTrainer(AutoencoderTrainer):
    def __init__(self, coder: Autoencoder, steps: int, group: ProcessGroup, place: Place, runs: Runs) -> None:
        super().__init__(coder, steps, None, group, place.layer)
        self.place, self.runs = place, runs

    def read(self, batch: Mapping[int, Packed]) -> Tensor:
        by_run, count = super().read(batch).unflatten(0, (-1, self.runs.length)), self.runs.class_tokens
        others, class_tokens, patches = by_run[:, :count], by_run[:, count : 2 * count], by_run[:, 2 * count :]
        weights = torch.randn(count, 1, generator=torch.Generator().manual_seed(self.done)).to(class_tokens)
        return torch.cat([standardise(class_tokens + weights * others).tokens, patches], dim=1).flatten(0, 1)

    def used(self, codes: Codes) -> Codes:
        if self.place.is_last:
            return codes
        features, entries = self.coder.features, (self.runs.length - self.runs.class_tokens) * codes.values.shape[1]
        values, indices = codes.values.detach().view(-1, entries), codes.active.indices.view(-1, entries)
        energy = values.new_zeros(len(values), features).scatter_add_(1, indices, values.square())
        ranks = energy.argsort(1, descending=True).argsort(1).gather(1, indices)
        # By the place within a lane, which does not depend on the number of processes.
        turns = [self.done * self.runs.per_lane + run % self.runs.per_lane for run in range(len(values))]
        sizes = ranks.new_tensor([PARTS[turn % len(PARTS)] or features for turn in turns])
        return Codes(codes.values * (ranks < sizes[:, None]).view_as(codes.values), codes.active)
