"""Moving between pixels, patches and tokens."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from vitscope.data.preprocess import Size


def patch_grid(size: tuple[int, ...], patch: Size) -> Size:
    """Rows and columns of patches. Pixels beyond the last whole patch belong to none."""
    return size[-2] // patch[0], size[-1] // patch[1]


def patch_sums(maps: Tensor, patch: Size) -> Tensor:
    """Sum (..., H, W) over each patch, giving (..., rows, columns)."""
    rows, columns = patch_grid(maps.shape, patch)
    covered = maps[..., : rows * patch[0], : columns * patch[1]]
    return covered.reshape(*maps.shape[:-2], rows, patch[0], columns, patch[1]).sum((-3, -1))


def to_pixels(cells: Tensor, size: tuple[int, ...], patch: Size, smooth: bool = False) -> Tensor:
    """Give each pixel of an input of `size` the value of its cell in (images, rows, columns)."""
    rows, columns = patch_grid(size, patch)
    height, width = rows * patch[0], columns * patch[1]
    covered = F.interpolate(cells[:, None], (height, width), mode="bilinear" if smooth else "nearest-exact")[:, 0]
    return F.pad(covered, (0, size[-1] - width, 0, size[-2] - height))


def spread(cells: Tensor, size: tuple[int, ...], patch: Size) -> Tensor:
    """Share each cell's score evenly among its pixels."""
    pixels = math.prod(patch_grid(size, patch)) * math.prod(patch)
    return to_pixels(cells, size, patch) * (cells[0].numel() / pixels)


def token_grid(scores: Tensor, size: Sequence[int], patch: Size, prefix: int, windowed: bool) -> Tensor:
    """Lay out (images, tokens) scores as (images, rows, columns), without the `prefix` of class and register tokens."""
    scores = scores.flatten(1)
    rows, columns = patch_grid(tuple(size), patch)
    padded = -(-size[-2] // patch[0]), -(-size[-1] // patch[1])
    if scores.shape[1] - prefix == math.prod(padded):  # the network pads the image to whole patches, if it has to
        return scores[:, prefix:].unflatten(1, padded)[:, :rows, :columns]
    while windowed and rows * columns > scores.shape[1]:
        rows, columns = (rows + 1) // 2, (columns + 1) // 2
    return scores[:, -rows * columns :].reshape(-1, rows, columns)
