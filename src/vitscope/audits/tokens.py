"""The patch tokens in which cues are found. A cue belongs to the image, so the tokens may come from any model."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.models.model import Model
from vitscope.models.precision import lowered
from vitscope.tracing.hooks import Hooks, stream_out

CUE_MODEL = "facebook/dinov2-small"
_CUE_MODEL_COST = 22e6 * 256  # weights × tokens
GRID, GRID_SIDES = 16, range(12, 21)  # other grids are resampled, so that a cell always has about the same size
CHUNK = 16  # images
EARLY_BLOCK = 2  # later tokens describe the whole image, and would merge a mark with the subject


class Tokens(NamedTuple):
    """What is known of each cell of some images, on the CPU.

    Attributes:
        early: The standardised tokens of an early block, as (images, rows, columns, width) in float16.
        late: Those of the last block.
        contrast: The deviation of the colours in and around the cell, as (images, rows, columns).
        embedding: The first token and the mean token of a late block, as (images, twice the width) in float16.
    """

    early: Tensor
    late: Tensor
    contrast: Tensor
    embedding: Tensor

    def of(self, images: int | list[int] | slice) -> "Tokens":
        return Tokens(*(part[images] for part in self))

    def chunks(self) -> list["Tokens"]:
        """Return a few images at a time, so that their float32 copies stay small."""
        return [self.of(slice(start, start + CHUNK)) for start in range(0, len(self.early), CHUNK)]


def cost(model: Model) -> float:
    """Estimate the cost of a forward pass, relative to one of `CUE_MODEL`."""
    structure = model.structure
    patch_area = 16**2 if structure.family.windowed else math.prod(structure.patch)
    tokens = math.prod(model.preprocess.size) / patch_area
    return sum(weight.numel() for weight in model.network.backbone.parameters()) * tokens / _CUE_MODEL_COST


def supplies_own_tokens(model: Model) -> bool:
    """Whether to find cues in the audited model's own tokens.

    A full-depth DINO separates objects from backgrounds by itself. For a tiny model, `CUE_MODEL` would cost too much.
    """
    if model.structure.why_not("grid", "order", "modules"):
        return False
    is_full_dino = model.structure.family.name.startswith("dino") and len(model.blocks) >= 12
    return is_full_dino or cost(model) < 0.45


@dataclass(frozen=True)
class TokenReader:
    """Takes pixels preprocessed for the audited `model`, and reads the tokens of `source`, or else of `model`."""

    model: Model
    source: Model | None

    @property
    def token_source(self) -> Model:
        return self.source or self.model

    @property
    def passes(self) -> float:
        """What `with_outputs` costs, in forward passes of the model."""
        return 1 + (cost(self.source) / cost(self.model) if self.source else 0)

    @property
    def key(self) -> str | None:
        """What the tokens depend on, besides the audited model."""
        return self.source.fingerprint() if self.source else None

    def tokens(self, pixels: Tensor) -> Tokens:
        if self.source is None:
            return _outputs_and_tokens(self.model, pixels)[1]
        colours = self.model.preprocess.to_rgb(pixels)
        resized = F.interpolate(colours, self.source.preprocess.size, mode="bilinear", antialias=True)
        with lowered(self.source.precision.product_dtype):
            return _outputs_and_tokens(self.source, self.source.preprocess.from_unit(resized))[1]

    def with_outputs(self, pixels: Tensor) -> tuple[Tensor, Tokens]:
        if self.source is None:
            return _outputs_and_tokens(self.model, pixels)
        tokens = self.tokens(pixels)  # first, so that a hook on a layer that both models share ends on the audited one
        return self.model.predict(pixels, len(pixels)).cpu(), tokens


def _outputs_and_tokens(model: Model, pixels: Tensor) -> tuple[Tensor, Tokens]:
    model.network.require("cues in its own tokens", "grid", "order", "modules")
    if len(pixels) > 1 and not model.structure.takes_batches:
        each_outputs, each_tokens = zip(*(_outputs_and_tokens(model, image) for image in pixels.split(1)), strict=True)
        return torch.cat(each_outputs), Tokens(*map(torch.cat, zip(*each_tokens, strict=True)))
    layers = min(EARLY_BLOCK, (len(model.blocks) - 1) // 2), len(model.blocks) - 1
    rows, columns = (side if side in GRID_SIDES else GRID for side in model.grid(pixels.shape))
    grids: dict[int, Tensor] = {}
    embeddings: list[Tensor] = []

    def keep_embedding(output: Any) -> None:
        states = stream_out(output).flatten(1, -2).float()
        states = F.layer_norm(states, states.shape[-1:])
        embeddings.append(torch.cat([states[:, 0], states.mean(1)], dim=1).cpu().half())

    def keep(layer: int, output: Any) -> None:
        states = stream_out(output).flatten(1, -2).float()
        channels = F.layer_norm(states, states.shape[-1:]).mT
        grid = model.on_grid(channels.flatten(0, 1), pixels.shape).unflatten(0, channels.shape[:2])
        grid = grid.contiguous(memory_format=torch.channels_last).cpu()
        grids[layer] = F.adaptive_avg_pool2d(grid, (rows, columns)).permute(0, 2, 3, 1).half()

    with Hooks() as hooks, torch.no_grad():
        for layer in layers:
            hooks.after(model.blocks[layer], partial(keep, layer))
        hooks.after(model.blocks[_embedding_block(model)], keep_embedding)
        outputs = model(pixels, all_tokens=True)
    contrast = _contrast(model.preprocess.to_rgb(pixels).float().cpu(), (rows, columns))
    return outputs.cpu(), Tokens(grids[layers[0]], grids[layers[1]], contrast, embeddings[-1])


def _embedding_block(model: Model) -> int:
    """A network that was trained as a classifier may hold its training labels in its last blocks, right or wrong."""
    is_backbone = model.labels is None or model.probed is not None
    return len(model.blocks) - 1 if is_backbone else 2 * (len(model.blocks) - 1) // 3


def _contrast(colours: Tensor, grid: tuple[int, int]) -> Tensor:
    cells = (F.adaptive_avg_pool2d(colours**power, grid).permute(0, 2, 3, 1) for power in (1, 2))
    mean, square = (with_neighbours(values, 1) for values in cells)
    return (square - mean.square()).amax(-1).clamp_min(0).sqrt()


def with_neighbours(grid: Tensor, share: float) -> Tensor:
    """Mix each cell of (..., rows, columns, channels) with the mean of the 3×3 around it."""
    planes = grid.reshape(-1, *grid.shape[-3:]).movedim(-1, 1)  # pooling is only fast with a batch, and channels last
    mixed = planes.lerp(F.avg_pool2d(planes, 3, 1, 1, count_include_pad=False), share)
    return mixed.movedim(1, -1).reshape(grid.shape)
