"""Training the autoencoders of several blocks in shared operations.

An H100 finished a small autoencoder's step sooner than Python could start its hundred operations. So on a GPU,
autoencoders of one size are stacked, and each product runs once for all of them, in float32. Each still gets its own
gradient, and keeps its own optimiser.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.features.autoencoder import Autoencoder
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, backward_together
from vitscope.runs.memory import free_memory
from vitscope.sparse.activations import Packed
from vitscope.sparse.topk import Active, Codes, takes_dense_products
from vitscope.sparse.training_loop import Learner

MOST_SCORES = 2**26  # tokens × features, over a stack. So many give a GPU enough to do.
ROOM = 64  # free bytes for each of those. A step takes about 16.


class StackedCoders:
    """Several autoencoders as one. Tokens, images and features come in equal runs, one for each block in turn."""

    def __init__(self, coders: Sequence[Autoencoder]) -> None:
        self.blocks, self.features = len(coders), coders[0].features
        self.ks = tuple(coder.k or coder.features for coder in coders)
        self.encoders = torch.stack([coder.encoder for coder in coders])
        self.decoders = torch.stack([coder.decoder for coder in coders])
        self.encoder_biases = torch.stack([coder.encoder_bias for coder in coders])[:, None]
        self.decoder_biases = torch.stack([coder.decoder_bias for coder in coders])[:, None]

    def codes(self, tokens: Tensor) -> Codes:
        """Every token gets as many entries as the largest k. Those beyond its own block's k are 0."""
        biases = self.encoder_biases - self.decoder_biases @ self.encoders.mT
        values, indices = biases.baddbmm(self._by_block(tokens), self.encoders.mT).topk(max(self.ks))
        values = values.relu() * _is_within_k(self.ks, tokens.device)
        return Codes(values.flatten(0, 1), Active(indices.flatten(0, 1), self.features))

    def decode(self, codes: Codes) -> Tensor:
        return self.decoder_biases.baddbmm(self._by_block(codes.dense()), self.decoders).flatten(0, 1)

    def decode_chosen(self, activations: Tensor, chosen: Tensor) -> Tensor:
        starts = torch.arange(0, self.blocks * self.features, self.features, device=chosen.device)
        rows = F.embedding(self._by_block(chosen) + starts[:, None, None], self.decoders.flatten(0, 1))
        return ((self._by_block(activations) @ rows).flatten(1, 2) + self.decoder_biases).flatten(0, 1)

    def from_dead(self, tokens: Tensor, is_dead: Tensor) -> Tensor:
        """Blocks differ in their number of dead features, so the live ones are scored too, and then left out."""
        centred, is_dead = self._by_block(tokens) - self.decoder_biases.detach(), is_dead.view(self.blocks, 1, -1)
        scores = self.encoder_biases.baddbmm(centred, self.encoders.mT)
        top = scores.masked_fill(~is_dead, -torch.inf).topk(min(tokens.shape[1] // 2, self.features), sorted=False)
        is_taken = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, top.indices, True) & is_dead
        return ((scores * is_taken) @ self.decoders).flatten(0, 1)

    def _by_block(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.blocks, -1))


@lru_cache(maxsize=16)  # k seldom changes, so this is seldom copied to the device
def _is_within_k(ks: tuple[int, ...], device: torch.device) -> Tensor:
    """(blocks, 1, the largest k)."""
    return (torch.arange(max(ks)) < torch.tensor(ks)[:, None, None]).to(device)


@dataclass(frozen=True)
class TrainerStack:
    """Trainers of one `kind`, which take their steps together."""

    trainers: Sequence[AutoencoderTrainer]

    def train_on(self, batch: Mapping[int, Packed]) -> None:
        parts = zip(*(batch[trainer.layer] for trainer in self.trainers), strict=True)
        tokens = self.trainers[0].tokens_of(Packed(*map(torch.cat, parts)))
        with torch.enable_grad():
            coders = StackedCoders([trainer.coder for trainer in self.trainers])
            fired_by_block = backward_together(self.trainers, coders, tokens)
        for trainer, fired in zip(self.trainers, fired_by_block, strict=True):
            trainer.finish_step(fired)


def in_stacks(trainers: Sequence[AutoencoderTrainer]) -> list[Learner]:
    """Stack neighbours where that pays. They keep their order, in which the processes sum their gradients."""
    learners: list[Learner] = []
    for _, same_kind in groupby(trainers, lambda trainer: trainer.kind):
        alike = list(same_kind)
        size = _stack_size(alike[0])
        for start in range(0, len(alike), size):
            stack = alike[start : start + size]
            learners.append(TrainerStack(stack) if len(stack) > 1 else stack[0])
    return learners


def _stack_size(trainer: AutoencoderTrainer) -> int:
    """How many trainers like this one to stack. A stack's products are dense, so sparser autoencoders stay apart."""
    features, device = trainer.coder.features, trainer.device
    if device.type == "cpu" or not takes_dense_products(features, trainer.coder.k or features, device):
        return 1
    return max(min(free_memory(device) // ROOM, MOST_SCORES) // (trainer.batch * features), 1)
