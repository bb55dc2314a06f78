"""`ActivationBuffer`: shuffled batches of tokens. Several coders can train on the same batches.

1. The images are taken in a seeded order, as many at a time as fit in the buffer.
2. The buffer is divided into equal parts, called lanes. A batch takes the same number of shuffled tokens from each.
3. Under torchrun each process holds some of the lanes, so 1, 2, 4 or 8 processes get the same batches.
4. A step's batch depends on the seed alone, so a resumed run ends exactly like an uninterrupted one.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from vitscope.runs.processes import ProcessGroup
from vitscope.runs.workers import in_workers
from vitscope.sparse.activations import Activations, Packed, StoredActivations
from vitscope.sparse.base_trainer import BATCH

LANES = 8
BUFFER_BYTES = 2**30


def capacity(activations: Activations) -> int:
    """The most images that the buffer holds."""
    return min(max(BUFFER_BYTES // activations.image_bytes, 64), len(activations.examples))


def buffer_bytes(activations: Activations) -> int:
    """The buffer lies on the model's device, so that a step copies nothing to it."""
    return capacity(activations) * activations.image_bytes


@dataclass(frozen=True)
class TokenGroups:
    """The layout of a batch whose tokens are grouped by image, as nested training needs.

    Each group is laid out as:

        [class tokens of random images] [the image's own class token, repeated] [random other tokens of the image]

    Attributes:
        length: The number of tokens in a group.
        per_lane: The number of groups that a batch takes from each lane.
        class_tokens: The length of each of the first two parts. It is 0 for a model without a class token.
    """

    length: int
    per_lane: int
    class_tokens: int

    @classmethod
    def of(cls, group: ProcessGroup, has_class_token: bool) -> "TokenGroups":
        length = max(BATCH // (2 * math.lcm(LANES, group.size)), 1)
        return cls(length, 2, length // 8 * has_class_token)

    def rows(self, generator: np.random.Generator, images: int, tokens: int, steps: int) -> np.ndarray:
        """(steps, per_lane × length): indices into one lane's tokens, flattened as (images × tokens)."""
        count, first = steps * self.per_lane, min(self.class_tokens, 1)
        starts = tokens * np.resize(generator.permutation(images), (count, 1))
        others = tokens * generator.integers(images, size=(count, self.class_tokens))
        rest = generator.integers(first, tokens, size=(count, self.length - 2 * self.class_tokens))
        return np.concatenate([others, starts.repeat(self.class_tokens, 1), starts + rest], 1).reshape(steps, -1)


@dataclass(frozen=True)
class ActivationBuffer:
    activations: Activations
    images: Sequence[int]
    seed: int
    group: ProcessGroup
    class_weight: int = 1  # each image's class token is drawn this many times as often as a patch
    batch: int = BATCH  # tokens, over all processes
    groups: TokenGroups | None = None  # without them, the tokens are shuffled one by one

    def batches(self, start: int) -> Iterator[dict[int, Packed]]:
        """For each step from `start` on, yield this process's (tokens, width) by layer."""
        lanes = math.lcm(LANES, self.group.size)
        held, device = min(capacity(self.activations), len(self.images)), self.activations.model.device
        per_lane, per_step = math.ceil(held / lanes), max(self.batch // lanes, 1)
        lengths = {tokens for tokens, _ in self.activations.shapes.values()}
        steps = max(per_lane * (max(lengths) + self.class_weight - 1) // per_step, 1)
        local_lanes = self.group.share(range(lanes))
        refill, first = divmod(start, steps)

        def read(number: int) -> dict[int, Packed]:
            chosen = self._images(number * lanes * per_lane, lanes * per_lane).reshape(lanes, per_lane)
            return self.activations.read(np.sort(chosen[local_lanes]).ravel().tolist())

        # A GPU would idle while files are read. The buffer is not in main memory then, so the next one has room there.
        if device.type != "cpu" and isinstance(self.activations, StoredActivations):
            readings = map(itemgetter(1), in_workers(read, itertools.count(refill), ahead=1))
            refills = map(Future.result, readings)  # a generator's variable would keep the last one in memory
        else:
            refills = map(read, itertools.count(refill))
        while True:
            buffer = {layer: packed.to(device) for layer, packed in next(refills).items()}
            orders = {
                tokens: self._order(refill, local_lanes, per_lane, tokens, steps, per_step).to(device)
                for tokens in lengths
            }
            for step in range(first, steps):
                yield {
                    layer: Packed(*(part.flatten(0, 1)[orders[part.shape[1]][step]] for part in packed))
                    for layer, packed in buffer.items()
                }
            del buffer  # free its memory before the next one is read
            refill, first = refill + 1, 0

    def _images(self, start: int, count: int) -> np.ndarray:
        """`count` images from position `start` of an endless sequence of shuffled epochs."""
        epoch, skipped = divmod(start, len(self.images))
        epochs = range(epoch, epoch + math.ceil((skipped + count) / len(self.images)))
        order = np.concatenate([np.random.default_rng([self.seed, 0, e]).permutation(self.images) for e in epochs])
        return order[skipped : skipped + count]

    def _order(self, refill: int, lanes: Sequence[int], images: int, tokens: int, steps: int, per_step: int) -> Tensor:
        """(steps, this process's tokens): indices into the flattened buffer. A layer with few tokens repeats them."""
        count = images * tokens
        served = np.concatenate([np.arange(count), np.arange(0, count, tokens).repeat(self.class_weight - 1)])
        rows = []
        for place, lane in enumerate(lanes):
            generator = np.random.default_rng([self.seed, 1, refill, lane])
            if self.groups:
                rows.append(self.groups.rows(generator, images, tokens, steps) + place * count)
            else:
                rows.append(np.resize(generator.permutation(served), (steps, per_step)) + place * count)
        return torch.from_numpy(np.concatenate(rows, axis=1))
