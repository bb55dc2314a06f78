"""The tokens that coders are trained on, either from the running model or from disk. Both give the same values.

Each token is divided by its largest magnitude and kept in half precision, so that no outlier overflows.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscope.data.dataset import read_batches
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.precision import lowered
from vitscope.models.requirements import check_finite
from vitscope.runs.files import check_disk, make_folder, replacing
from vitscope.runs.processes import ProcessGroup

SHARD = 64  # images
Reader = Callable[[Model, Tensor, Sequence[int]], dict[int, Tensor]]  # for each layer, (images, tokens, width)


class Packed(NamedTuple):
    """Tokens in half precision, each with its own scale."""

    values: Tensor  # (..., width), float16
    scales: Tensor  # (..., 1), float32

    @classmethod
    def of(cls, x: Tensor) -> "Packed":
        scales = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-30)
        return cls((x / scales).half().cpu(), scales.cpu())

    def to(self, device: torch.device | None) -> "Packed":
        return Packed(self.values.to(device), self.scales.to(device))

    def unpack(self, device: torch.device | None = None) -> Tensor:
        values, scales = self.to(device)
        return values.float().mul_(scales)


class Activations:
    """The tokens that `reader` takes from some blocks, for a list of images. The model is run on each request.

    Attributes:
        size: The (channels, height, width) of every image.
        shapes: For each layer, the (tokens, width) of one image.
    """

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        layers: Sequence[int],
        batch_size: int = 8,
        reader: Reader = Model.hidden_states,
    ) -> None:
        self.model, self.examples, self.layers, self.batch_size = model, examples, list(layers), batch_size
        self.reader = reader
        self.size = examples[0].read(model.preprocess).pixels.shape
        self.shapes = {layer: part.values.shape[1:] for layer, part in next(self.compute([0], layers)).items()}

    @property
    def image_bytes(self) -> int:
        """The size of one image's packed tokens, over all layers."""
        return sum(tokens * (2 * width + 4) for tokens, width in self.shapes.values())

    def compute(self, images: Sequence[int], layers: Sequence[int]) -> Iterator[dict[int, Packed]]:
        """Run the model on these images. For each batch, yield (images, tokens, width) by layer."""
        examples = [self.examples[index] for index in images]
        for batch, _, pixels in read_batches(examples, self.model.preprocess, self.batch_size):
            if pixels.shape[1:] != self.size:
                raise InputError(f"{batch[0].name} differs in size from the first image. Use --resize squash.")
            with lowered(self.model.precision.product_dtype):
                states = self.reader(self.model, pixels, layers)
            check_finite(self.model, states, [example.name for example in batch])
            yield {layer: Packed.of(x) for layer, x in states.items()}

    def parts(self, images: Sequence[int], layers: Sequence[int]) -> Iterator[dict[int, Packed]]:
        """Yield (images, tokens, width) by layer, for a few of these images at a time, in order."""
        return self.compute(images, layers)

    def read(self, images: Sequence[int], layers: Sequence[int] | None = None) -> dict[int, Packed]:
        """Return (images, tokens, width) for each layer."""
        layers = self.layers if layers is None else layers
        packed = {
            layer: Packed(
                torch.empty(len(images), *self.shapes[layer], dtype=torch.float16),
                torch.empty(len(images), self.shapes[layer][0], 1),
            )
            for layer in layers
        }
        start = 0
        for part in self.parts(images, layers):
            for layer in layers:
                for target, piece in zip(packed[layer], part[layer], strict=True):
                    target[start : start + len(piece)] = piece
            start += len(part[layers[0]].values)
        return packed


class StoredActivations(Activations):
    """The same tokens in memory-mapped .npy shards. Each shard is written atomically, so collecting can resume."""

    folder: Path

    def collect(self, folder: Path, group: ProcessGroup, advance: Callable[[int], None]) -> None:
        """Write the shards that the folder lacks. The processes share them."""
        self.folder = make_folder(folder)
        shards = [range(len(self.examples))[start : start + SHARD] for start in range(0, len(self.examples), SHARD)]
        missing = group.broadcast(
            [number for number, images in enumerate(shards) if not self._is_complete(number, images)]
        )
        needed = sum(len(shards[number]) for number in missing) * self.image_bytes
        if needed:
            check_disk(folder, needed, "Use --stream, which stores nothing, or fewer --layers, or --limit.")
        group.barrier()
        advance(len(self.examples) - needed // self.image_bytes)
        for number in group.share(missing):
            rows = np.empty(len(shards[number]), self._row())
            done = 0
            for batch in self.compute(shards[number], self.layers):
                count = len(batch[self.layers[0]].values)
                for layer, part in batch.items():
                    for name, tensor in part._asdict().items():
                        rows[f"{name}{layer}"][done : done + count] = tensor.numpy()
                done += count
                advance(count * group.size)
            with replacing(self._path(number)) as temporary, temporary.open("wb") as file:
                np.lib.format.write_array_header_2_0(file, np.lib.format.header_data_from_array_1_0(rows))
                file.write(rows.data)  # not np.save, which hides why a write failed
        group.barrier()

    def parts(self, images: Sequence[int], layers: Sequence[int]) -> Iterator[dict[int, Packed]]:
        for number, in_shard in groupby(images, lambda index: index // SHARD):
            shard, rows = self._open(number), [index % SHARD for index in in_shard]
            yield {
                layer: Packed(*(torch.from_numpy(shard[f"{name}{layer}"][rows]) for name in Packed._fields))
                for layer in layers
            }

    def _row(self) -> np.dtype:
        """The record of one image in a shard."""
        fields = []
        for layer, (tokens, width) in self.shapes.items():
            fields += [(f"values{layer}", "<f2", (tokens, width)), (f"scales{layer}", "<f4", (tokens, 1))]
        return np.dtype(fields)

    def _path(self, number: int) -> Path:
        return self.folder / f"{number:06}.npy"

    def _open(self, number: int) -> np.ndarray:
        shard: np.ndarray = np.load(self._path(number), mmap_mode="r")
        return shard

    def _is_complete(self, number: int, images: range) -> bool:
        try:
            return self._open(number).shape == (len(images),)
        except (OSError, ValueError, EOFError):
            return False
