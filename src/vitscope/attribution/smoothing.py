"""Cleans a heatmap of attention sinks, the patch grid and faint noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vitscope.data.preprocess import Size
from vitscope.tracing.geometry import patch_sums, to_pixels
from vitscope.tracing.trace import Trace


def find_sinks(trace: Trace, size: Sequence[int], sink_norm: float) -> Tensor:
    """(images, rows, columns), true where a token's norm is `sink_norm` times the median's in a later block.

    A sink gathers evidence from the whole image, so what flows back through it says nothing about its own pixels.
    None are marked in Swin, since its last tokens each cover a large part of the image.
    """
    network, structure = trace.network, trace.network.structure
    if structure.why_not("grid"):
        return torch.zeros(size[0], *structure.grid(size), dtype=torch.bool, device=network.device)
    later = [tokens for tokens in trace.inputs[len(network.blocks) // 2 :] if tokens.shape == trace.inputs[-1].shape]
    token_norms = [structure.by_image(tokens.detach()).float().norm(dim=-1) for tokens in later]
    norms = torch.stack([structure.on_grid(of_block, size) for of_block in token_norms])
    typical = norms.flatten(2).median(2).values[..., None, None]
    return (norms > sink_norm * typical).any(0) & (not structure.family.windowed)


def mend_sinks(relevance: Tensor, sinks: Tensor, patch: Size) -> Tensor:
    """Give the pixels of each sink the mean relevance of the patches around it."""
    if not sinks.any():
        return relevance
    around = from_neighbours(patch_sums(relevance, patch), sinks) / math.prod(patch)
    in_sink = to_pixels(sinks.float(), relevance.shape, patch).bool()
    return torch.where(in_sink, to_pixels(around, relevance.shape, patch), relevance)


def from_neighbours(cells: Tensor, unknown: Tensor) -> Tensor:
    known = (~unknown).float()
    return torch.where(unknown, blurred(cells * known, 1) / blurred(known, 1).clamp_min(1e-6), cells)


def shrunk(maps: Tensor, knee: float) -> Tensor:
    """r·|r| / (|r| + τ), where τ is `knee` times each map's mean magnitude. Signs and order are kept."""
    size = maps.abs()
    return maps * (size / (size + knee * size.mean((1, 2), keepdim=True))).nan_to_num()


def blurred(maps: Tensor, sigma: float, frames: int = 0) -> Tensor:
    """Gaussian blur of (images, rows, columns), with the edge repeated. Two matrix products serve any size.

    Each image may be a stack of `frames`, which are blurred separately.
    """
    if not sigma:
        return maps

    def kernel(length: int) -> Tensor:
        reach = math.ceil(4 * sigma)
        offsets = torch.arange(-reach, reach + 1, device=maps.device)
        weights = (-0.5 * (offsets / sigma) ** 2).softmax(0).expand(length, -1)
        sources = (torch.arange(length, device=maps.device)[:, None] + offsets).clamp(0, length - 1)
        return maps.new_zeros(length, length).scatter_add_(1, sources, weights)

    by_frame = maps.reshape(len(maps) * max(frames, 1), -1, maps.shape[-1])
    with torch.autocast(maps.device.type, enabled=False):
        return (kernel(by_frame.shape[1]) @ by_frame @ kernel(by_frame.shape[2]).T).view(maps.shape)
