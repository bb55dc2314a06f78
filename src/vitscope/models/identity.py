"""Identifying a model by its weights, in three ways that differ in what they overlook.

| Way | What it overlooks | Its use |
|---|---|---|
| `hash_modules` | Nothing | Resuming work, which must continue with the same numbers |
| `weight_keys` | The library's names, order, buffers and config | Recognising that a command is being repeated |
| `Sketch` | Those, and the precision | Using a stored artefact with a model |
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from vitscope.models.text import ZeroShotHead
from vitscope.runs.closeness import is_close_everywhere, is_close_in_norm
from vitscope.runs.keys import digest
from vitscope.tracing.hooks import TRAINING_FLAGS

HeadKey = str | list[float]
_HEAD_TOLERANCE = 0.03  # as a share of the head's norm
PROJECTIONS = 4  # for each tensor
_HALVES = torch.bfloat16, torch.float16
_POSITIONS = re.compile("pos(ition|itional)?_(embed|bias_table)")
_UNTRAINED = "mask_token", "pooler.dense"  # checkpoints may lack these, and no output reads them
_NO_SETTINGS = *TRAINING_FLAGS, "name_or_path"  # these change no output of a pass of ours
_projected = WeakTensorKeyDictionary()  # for each weight, the key that it had and its projections


def hash_modules(*modules: nn.Module) -> str:
    """Hash every byte of every weight and buffer, the layer types, and any config. It runs at memory speed."""
    hashed = xxhash.xxh3_128()
    for module in modules:
        hashed.update(f"{module!r} {getattr(module, 'config', '')}".encode())
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if _is_trained(name):
                hashed.update(_bytes(tensor))
    return hashed.hexdigest()


def layer_settings(network: nn.Module) -> list[tuple[str, object]]:
    """Return the layers' plain attributes, such as timm's `global_pool` and `num_heads`, which no repr shows."""
    return [
        (name, value)
        for layer in network.modules()
        for name, value in sorted(vars(layer).items())
        if isinstance(value, int | float | str) and not name.startswith("_") and name not in _NO_SETTINGS
    ]


def weight_keys(network: nn.Module, head: nn.Module | None) -> list[str]:
    """Return a key of each weight's bytes, sorted."""
    return sorted(map(weight_key, [*_trained(network), *([] if head is None else head.state_dict().values())]))


class Sketch(NamedTuple):
    """A summary of a backbone's weights that recognises it under any name, head and precision.

    Each list is sorted within each block, so the order in which a library lists its weights does not matter.

    Attributes:
        sample: The first and last value of each tensor. Format 1 stores nothing else.
        projections: For each tensor up to the last block, random projections divided by its norm, and the log of that
            norm.
        rest: The same for the tensors after the last block, if the artefact depends on those too.
        positions: The size of the position embeddings, and then their projections. They are kept apart because another
            input size resamples them.
    """

    sample: list[float]
    projections: list[float] | None
    rest: list[float] | None
    positions: list[float] | None

    @classmethod
    def of(
        cls, backbone: nn.Module, embedding: nn.Module, blocks: Sequence[nn.Module], network: nn.Module | None
    ) -> "Sketch":
        """Sketch a backbone. If the `network` around it is given, its other weights are covered too."""
        sample: list[float] = []
        for part in (embedding, *blocks):
            ends = [weight.detach().flatten()[[0, -1]].float() for weight in part.parameters()]
            sample += torch.cat(ends).sort().values.tolist()
        positions = [weight for name, weight in backbone.named_parameters() if _POSITIONS.search(name)]
        by_block = [[weight for weight in block.parameters() if weight not in set(positions)] for block in blocks]
        in_blocks, weights = {weight for group in by_block for weight in group}, _trained(backbone)
        last = max(place for place, weight in enumerate(weights) if weight in in_blocks)
        stem = [weight for weight in weights[:last] if weight not in in_blocks | set(positions)]
        projections = [value for group in (stem, *by_block) for value in _projections(group)]
        covered = in_blocks | {*stem, *positions}
        rest = (
            None if network is None else _projections(weight for weight in _trained(network) if weight not in covered)
        )
        return cls(sample, projections, rest, [sum(map(Tensor.numel, positions)), *_projections(positions)])

    def matches(self, other: "Sketch") -> bool:
        ours, theirs = torch.tensor(self.sample), torch.tensor(other.sample)
        rounded = any(torch.equal(side, side.to(kind).float()) for side in (ours, theirs) for kind in _HALVES)
        if not is_close_in_norm(ours, theirs, 1e-2 if rounded else 1e-6):
            return False
        tolerance = 0.02 if rounded else 1e-4
        pairs = [(self.projections, other.projections), (self.rest, other.rest)]
        if self.positions and other.positions and self.positions[0] == other.positions[0]:
            pairs.append((self.positions, other.positions))
        return all(old is None or new is None or is_close_everywhere(old, new, tolerance) for old, new in pairs)


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def weight_key(weight: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(_bytes(weight))


def _is_trained(name: str) -> bool:
    return not any(part in name for part in _UNTRAINED)


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [weight for name, weight in module.named_parameters() if _is_trained(name)]


@torch.no_grad()
def head_key(head: nn.Module | None) -> HeadKey:
    """Return what identifies an added head in any precision. Compare two keys with `is_same_head`.

    A probe that is fitted again on the same images differs by rounding, so its key is a few projections. A zero-shot
    head is computed in the model's precision, so its key is made from its prompts.
    """
    if isinstance(head, ZeroShotHead):
        return digest(head.prompts)
    if isinstance(head, nn.Linear):
        return _projections([torch.column_stack([weight.detach() for weight in head.parameters()])])
    return digest(*(() if head is None else head.parameters()))


def is_same_head(first: HeadKey, second: HeadKey | None) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return is_close_everywhere(first, second, _HEAD_TOLERANCE)
    return first == second


def _projections(weights: Iterable[Tensor]) -> list[float]:
    return sorted(round(value, 6) for weight in weights for value in _remembered_projections(weight))


def _remembered_projections(weight: Tensor) -> list[float]:
    """Hashing a weight is much faster than projecting it. Its version counter would miss a change through `.data`."""
    on_cpu = weight.detach().cpu()
    key = weight.shape, weight.dtype, weight_key(on_cpu)
    earlier_key, values = _projected.get(weight, (None, []))
    if key != earlier_key:
        values = _project(on_cpu)
        _projected[weight] = key, values
    return values


def _project(weight: Tensor) -> list[float]:
    """It computes in float64 on the CPU, which neither TF32 nor autocast rounds."""
    matrix = weight.double().reshape(len(weight) if weight.ndim else 1, -1)
    along = ((matrix @ _signs(matrix.shape[1], 0).to(matrix)) * _signs(len(matrix), 1).to(matrix)).sum(0)
    norm = matrix.norm(dim=1).norm().clamp_min(1e-6)
    return [*(along / norm).tolist(), norm.log().item()]


@cache
def _signs(count: int, seed: int) -> Tensor:
    """Return (count, PROJECTIONS) of ±1. They come from a hash, since random generators change between versions."""
    hashes = (xxhash.xxh64_intdigest(b"%d" % place, seed) % 2**PROJECTIONS for place in range(count))
    bits = torch.tensor(list(hashes), dtype=torch.long)[:, None] >> torch.arange(PROJECTIONS) & 1
    return 2.0 * bits - 1
