"""Finding the input shape of a network whose checkpoint does not state it, by trying the likeliest shapes first."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import TypeVar

import torch
from torch import Tensor, nn

from vitscope.data.preprocess import Preprocess, Size
from vitscope.tracing.calling import Call, library
from vitscope.tracing.forward import WrongShape
from vitscope.tracing.hooks import Hooks, evaluating, stream_in
from vitscope.tracing.parts import Convolution, first_layer, patch_size

T = TypeVar("T")
OTHER_TOKENS = 1, 0, 2, 5  # likely numbers of class and register tokens in a position embedding


def first_that_runs(
    make: Callable[[Preprocess, Call], T],
    module: nn.Module,
    preprocess: Preprocess,
    call: Call,
    size_is_given: bool,
    channels: int | None,
) -> T:
    """Return `make`'s result for the first shape that runs. `make` raises `WrongShape` for one that fails."""
    if channels is None and preprocess.channels in (1, 3) and _turns_colour_grey(module, preprocess, call):
        channels, repeats = 3, 3 // preprocess.channels
        preprocess = replace(preprocess, mean=preprocess.mean * repeats, std=preprocess.std * repeats)
    errors = []
    for candidate in dict.fromkeys(_candidates(module, preprocess, size_is_given, channels)):
        if candidate.frames and candidate.origin.startswith("assumed") and "resize" not in candidate.origin:
            candidate = replace(candidate, fit="squash", resize=candidate.size)  # a scan has no margin to crop
        orders = [True] if library(module) == "transformers" else [False, True]
        for frames_first in orders if candidate.frames else [False]:
            try:
                return make(candidate, replace(call, frames=candidate.frames, frames_first=frames_first))
            except WrongShape as error:
                errors.append(error)
    raise errors[0]


def _turns_colour_grey(module: nn.Module, preprocess: Preprocess, call: Call) -> bool:
    """Whether the user's own code makes one grey image of a colour one. Such code may also run on grey, wrongly.

    Code that hands a grey image on untouched was written for grey as well, so it does not count.
    """
    layer = first_layer(module)
    if library(module) or preprocess.frames or not isinstance(layer, nn.Conv2d) or layer.in_channels != 1:
        return False

    def received(channels: int) -> tuple[list[Tensor], list[Tensor]]:
        """What the module is given for such an image, and what its first layer is."""
        given, inputs = [], []
        with Hooks() as hooks, evaluating(module), torch.no_grad():
            hooks.before(module, lambda args, kwargs: given.append(stream_in(args, kwargs)))
            hooks.before(layer, lambda args, kwargs: inputs.append(stream_in(args, kwargs)))
            with suppress(AssertionError, RuntimeError, ValueError, IndexError, TypeError):  # inspection reports these
                call(module, layer.weight.new_zeros(1, channels, *preprocess.size))
        return given, inputs

    (_, from_colour), (grey, from_grey) = received(3), received(1)
    return [x.shape[:2] for x in from_colour] == [(1, 1)] and not any(x is grey[0] for x in from_grey)


def _candidates(
    module: nn.Module, preprocess: Preprocess, size_is_given: bool, wanted: int | None
) -> Iterator[Preprocess]:
    layer, config = first_layer(module), getattr(module, "config", None)
    stated = layer.in_channels if isinstance(layer, Convolution) else 3
    config_frames = getattr(config, "num_frames", 0) or getattr(config, "frames_per_clip", 0)
    frame_counts = [preprocess.frames] if preprocess.frames else dict.fromkeys([config_frames, 0])
    is_guess = preprocess.origin.startswith("assumed") and library(module) is None and not size_is_given
    if preprocess.channels != 3 or (preprocess.has_user_normalisation and len({*preprocess.mean, *preprocess.std}) > 2):
        wanted = wanted or preprocess.channels
    for channels, frames in product([wanted] if wanted else [stated, 3, 1], frame_counts):
        given = replace(preprocess.with_channels(channels), frames=frames)
        tables = list(_from_positions(module, layer, given))
        # Some networks crop their position embedding to any smaller input, so a guess that runs may still be wrong.
        fits = any((size, count) == (given.size, frames) for size, count in tables)
        guesses = [
            replace(given.overridden(size), frames=frames or count, origin=given.origin)
            for size, count in tables
            if size == given.size or not size_is_given
        ]
        if isinstance(layer, nn.Conv3d) and not frames:
            yield from (*guesses, replace(given, frames=16))
        else:
            yield from (*guesses, given) if is_guess and not fits else (given, *guesses)


def _from_positions(module: nn.Module, layer: nn.Module, given: Preprocess) -> Iterator[tuple[Size, int]]:
    """Yield each (size, frames) for which a position embedding has exactly one row for each patch."""
    if (patch := patch_size(layer, given.channels)) is None:
        return
    depth = layer.stride[0] if isinstance(layer, nn.Conv3d) else 0
    usual = given.size[0] // patch[0], given.size[1] // patch[1]
    for rows, others in product(_position_embedding_lengths(module), OTHER_TOKENS):
        patches = max(rows - others, 1)
        sides = round(patches ** (1 / 3)) if depth else 0, math.isqrt(patches)
        for grid in (usual, *((side, side) for side in sides if side > 1)):
            slabs, rest = divmod(patches, max(math.prod(grid), 1))
            if not rest and (slabs == 1 or depth):
                yield (grid[0] * patch[0], grid[1] * patch[1]), slabs * depth


def _position_embedding_lengths(module: nn.Module) -> list[int]:
    lengths = []
    for path, part in module.named_modules():
        for name, value in (part._parameters | part._buffers | vars(part)).items():
            is_table = "pos" in name.lower() or (isinstance(part, nn.Embedding) and "pos" in path.lower())
            if is_table and "rel" not in name and isinstance(value, Tensor) and value.ndim > 1 and value.numel():
                lengths.append(value.numel() // value.shape[-1])
    return list(dict.fromkeys(lengths))
