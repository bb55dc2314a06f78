"""Nested training, our recipe for features that give small circuits: a few features should carry most of an image.

1. As in Matryoshka autoencoders (Bussmann et al., arXiv 2503.17547), a subset of the features must reconstruct the
   tokens by itself. Here the subset is an image's strongest 16, 64 or 128 features, because a circuit keeps a few
   features for a whole image.
2. An image has only one class token, so the autoencoder would memorise them. Each class token is therefore drawn many
   times, and mixed with the class tokens of other images.
3. The model's last block has no subsets, and a large k, because whatever its error node holds bypasses the circuit.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer
from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Packed
from vitscope.sparse.buffer import TokenGroups
from vitscope.sparse.topk import Codes

K = 32
SUBSET_SIZES = 16, 128, 64, None  # used in turn; None is all features


def nested_k(width: int, features: int, is_last: bool) -> int:
    """The default k. `is_last` is for the model's last block."""
    wanted = 2 * width // 3 if is_last else min(K, width // 4)
    return max(min(wanted, features // 2), 1)


class NestedTrainer(AutoencoderTrainer):
    def __init__(
        self, coder: Autoencoder, steps: int, group: ProcessGroup, layer: int, is_last: bool, groups: TokenGroups
    ) -> None:
        super().__init__(coder, steps, None, group, layer)
        self.is_last, self.token_groups = is_last, groups

    def read(self, batch: Mapping[int, Packed]) -> Tensor:
        """(tokens, width): for each image, its mixed class tokens and then its patches."""
        count = self.token_groups.class_tokens
        by_image = super().read(batch).unflatten(0, (-1, self.token_groups.length))  # (images, length, width)
        others, own, patches = by_image[:, :count], by_image[:, count : 2 * count], by_image[:, 2 * count :]
        weights = torch.randn(count, 1, generator=torch.Generator().manual_seed(self.done)).to(own)
        return torch.cat([standardise(own + weights * others).tokens, patches], dim=1).flatten(0, 1)

    def used(self, codes: Codes) -> Codes:
        """Zero all but each image's strongest features, ranked by their squared activations over its tokens."""
        if self.is_last:
            return codes
        groups, features = self.token_groups, self.coder.features
        entries = (groups.length - groups.class_tokens) * codes.values.shape[1]
        values, indices = codes.values.detach().view(-1, entries), codes.active.indices.view(-1, entries)
        energy = values.new_zeros(len(values), features).scatter_add_(1, indices, values.square())  # (images, features)
        ranks = energy.argsort(1, descending=True).argsort(1).gather(1, indices)  # (images, entries)
        # An image's subset size follows from its place in its lane, which does not depend on the number of processes.
        turns = [self.done * groups.per_lane + image % groups.per_lane for image in range(len(values))]
        sizes = ranks.new_tensor([SUBSET_SIZES[turn % len(SUBSET_SIZES)] or features for turn in turns])
        return Codes(codes.values * (ranks < sizes[:, None]).view_as(codes.values), codes.active)
