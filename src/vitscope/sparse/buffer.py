"""`ActivationBuffer`: shuffled batches of tokens, from which many coders train in step.

1. The images are taken in a seeded order, as many at a time as fit the buffer.
2. The buffer is cut into lanes. A batch takes the same number of shuffled tokens from each lane.
3. Under torchrun each process holds some of the lanes, so a batch is the same whatever their number.
4. A step's batch follows from the seed alone, so a run that resumes ends exactly as an unbroken one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Activations, Packed
from vitscope.sparse.trainer import BATCH

LANES = 8
BUFFER_BYTES = 2**30


@dataclass(frozen=True)
class Runs:
    """A batch as runs of tokens of one image each, `per_lane` from each lane.

    A run starts with the class tokens of so many other images, then has its own as often, and then its other tokens.
    """

    length: int
    per_lane: int
    class_tokens: int

    @classmethod
    def of(cls, group: ProcessGroup, has_class_token: bool) -> "Runs":
        length = max(BATCH // (2 * math.lcm(LANES, group.size)), 1)
        return cls(length, 2, length // 8 * has_class_token)

    def rows(self, generator: np.random.Generator, images: int, tokens: int, steps: int) -> np.ndarray:
        """(steps, tokens of a lane's runs): rows of that lane."""
        count, first = steps * self.per_lane, min(self.class_tokens, 1)
        starts = tokens * np.resize(generator.permutation(images), (count, 1))
        others = tokens * generator.integers(images, size=(count, self.class_tokens))
        rest = generator.integers(first, tokens, size=(count, self.length - 2 * self.class_tokens))
        return np.concatenate([others, starts.repeat(self.class_tokens, 1), starts + rest], 1).reshape(steps, -1)


@dataclass(frozen=True)
class ActivationBuffer:
    source: Activations
    images: Sequence[int]
    seed: int
    group: ProcessGroup
    class_weight: int = 1  # how many times the class token of each image is served
    batch: int = BATCH
    runs: Runs | None = None  # in place of tokens that are shuffled one by one

    def batches(self, start: int) -> Iterator[dict[int, Packed]]:
        """This process's tokens for each step from `start` on."""
        lanes = math.lcm(LANES, self.group.size)
        fitting = max(BUFFER_BYTES // self.source.image_bytes, 64)
        per_lane, per_step = math.ceil(min(fitting, len(self.images)) / lanes), max(self.batch // lanes, 1)
        longest = max(tokens for tokens, _ in self.source.shapes.values())
        steps = max(per_lane * (longest + self.class_weight - 1) // per_step, 1)
        local_lanes = self.group.share(range(lanes))
        filling, first = divmod(start, steps)
        while True:
            chosen = self._images(filling * lanes * per_lane, lanes * per_lane).reshape(lanes, per_lane)
            buffer = self.source.read(np.sort(chosen[local_lanes]).ravel().tolist())
            orders = {
                tokens: self._order(filling, local_lanes, per_lane, tokens, steps, per_step)
                for tokens, _ in self.source.shapes.values()
            }
            for step in range(first, steps):
                yield {
                    layer: Packed(*(part.flatten(0, 1)[orders[part.shape[1]][step]] for part in packed))
                    for layer, packed in buffer.items()
                }
            del buffer  # before the next is read
            filling, first = filling + 1, 0

    def _images(self, start: int, count: int) -> np.ndarray:
        epoch, skipped = divmod(start, len(self.images))
        epochs = range(epoch, epoch + math.ceil((skipped + count) / len(self.images)))
        order = np.concatenate([np.random.default_rng([self.seed, 0, e]).permutation(self.images) for e in epochs])
        return order[skipped : skipped + count]

    def _order(self, filling: int, lanes: Sequence[int], images: int, tokens: int, steps: int, per_step: int) -> Tensor:
        """(steps, tokens of a batch): rows of the buffer. A layer with few tokens repeats them."""
        count = images * tokens
        served = np.concatenate([np.arange(count), np.arange(0, count, tokens).repeat(self.class_weight - 1)])
        rows = []
        for place, lane in enumerate(lanes):
            generator = np.random.default_rng([self.seed, 1, filling, lane])
            if self.runs:
                rows.append(self.runs.rows(generator, images, tokens, steps) + place * count)
            else:
                rows.append(np.resize(generator.permutation(served), (steps, per_step)) + place * count)
        return torch.from_numpy(np.concatenate(rows, axis=1))
