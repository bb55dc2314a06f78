"""Converting between each family's tiles or flattened patches and one picture, the canvas.

`pack` is differentiable, so input × gradient on the canvas is a heatmap of the whole photo, and hiding a part of
the canvas hides it in every tile that shows it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitscope.data.preprocess import Preprocess, Size

QWEN_TOKENS = 256  # Qwen has no tiles, so asking for one tile caps its image tokens instead


@dataclass(frozen=True)
class Canvas:
    pixels: Tensor  # (3, H, W), exactly the processor's values
    cell: int  # the side, in pixels, of the square that one image token of the language model covers
    pack: Callable[[Tensor], Tensor]  # from pixels to the model's `pixel_values`
    order: Tensor | None = None  # the vision tower's token for each patch of a tile, if not in reading order


@dataclass(frozen=True)
class Processed:
    """What a family's layout needs to know about one photo."""

    config: Any
    processor: Any  # the image processor
    photo: Image.Image
    options: dict[str, Any]
    inputs: dict[str, Tensor]


def idefics3_options(processor: Any, tiles: bool) -> dict[str, Any]:
    return {} if tiles else {"do_image_splitting": False}


def idefics3(processed: Processed) -> Canvas:
    """Tiles in reading order, then the whole photo as one more."""
    views = processed.inputs["pixel_values"][0]
    cell = processed.config.vision_config.patch_size * processed.config.scale_factor
    if len(views) == 1:
        canvas = Canvas(views[0], cell, lambda pixels: pixels[None])
    else:
        columns = processed.processor([processed.photo], return_row_col_info=True, **processed.options)["cols"][0][0]
        canvas = _tiled(views[:-1], int(columns), views[-1], cell, overview_first=False)

    def pack(pixels: Tensor) -> Tensor:
        tiles = canvas.pack(pixels)
        # The model drops a tile of zeros as padding, and then has too few image tokens.
        return (tiles + 1e-4 * ~tiles.detach().flatten(1).any(1).view(-1, 1, 1, 1))[None]

    return replace(canvas, pack=pack)


def gemma3_options(processor: Any, tiles: bool) -> dict[str, Any]:
    options = {name: value for name, value in vars(processor).items() if "pan_and_scan" in name and value}
    return options if tiles else {"do_pan_and_scan": False}


def gemma3(processed: Processed) -> Canvas:
    """The whole photo, and with pan-and-scan its crops along the longer side."""
    views = processed.inputs["pixel_values"]
    cell = views.shape[-1] // round(processed.config.mm_tokens_per_image**0.5)
    if len(views) == 1:
        return Canvas(views[0], cell, lambda pixels: pixels[None])
    columns = len(views) - 1 if processed.photo.width >= processed.photo.height else 1
    return _tiled(views[1:], columns, views[0], cell, overview_first=True)


def qwen_options(processor: Any, tiles: bool) -> dict[str, Any]:
    most = min(QWEN_TOKENS * (processor.patch_size * processor.merge_size) ** 2, processor.size["longest_edge"])
    return (
        {} if tiles else {"size": {"shortest_edge": min(processor.size["shortest_edge"], most), "longest_edge": most}}
    )


def qwen(processed: Processed) -> Canvas:
    """A row for each patch, with the patches of a merged token together and each one repeated as a still video.

    Qwen2.5-VL reorders these into windows inside the model, so the gradient comes back in this order.
    """
    processor = processed.processor
    side, merge, frames = processor.patch_size, processor.merge_size, processor.temporal_patch_size
    _, rows, columns = (count // merge for count in processed.inputs["image_grid_thw"][0].tolist())
    patches = processed.inputs["pixel_values"].view(rows, columns, merge, merge, 3, frames, side, side)[..., 0, :, :]

    def pack(pixels: Tensor) -> Tensor:
        cut = pixels.reshape(3, rows, merge, side, columns, merge, side).permute(1, 4, 2, 5, 0, 3, 6)
        return torch.stack([cut] * frames, dim=5).flatten(4).flatten(0, 3)

    cell, merged = merge * side, torch.arange(rows * columns)
    if window := getattr(processed.config.vision_config, "window_size", None):
        from transformers.vision_utils import get_vision_window_index

        merged = get_vision_window_index(processed.inputs["image_grid_thw"], merge, window, side)[0].argsort()
    order = (merged[:, None] * merge**2 + torch.arange(merge**2)).view(rows, columns, merge, merge).transpose(1, 2)
    pixels = patches.permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * cell, columns * cell)
    return Canvas(pixels, cell, pack, order.flatten())


def llava_options(processor: Any, tiles: bool) -> dict[str, Any]:
    return {}


def llava(processed: Processed) -> Canvas:
    return Canvas(
        processed.inputs["pixel_values"][0], processed.config.vision_config.patch_size, lambda pixels: pixels[None]
    )


def geometry(usual: Preprocess, size: Size) -> Preprocess:
    """Where the photo lies on a canvas of `size`. Only LLaVA crops or pads, and it has one size."""
    return usual if size == usual.size else replace(usual, size=size, resize=size, fit="squash")


def _tiled(tiles: Tensor, columns: int, overview: Tensor, cell: int, overview_first: bool) -> Canvas:
    height, width = tiles.shape[2:]
    original = tiles.unflatten(0, (-1, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)

    def pack(pixels: Tensor) -> Tensor:
        cut = pixels.reshape(3, -1, height, columns, width).permute(1, 3, 0, 2, 4).flatten(0, 1)
        # Only the change is scaled down, so that the unchanged photo gives the processor's own overview.
        small = overview.to(pixels) + F.adaptive_avg_pool2d(pixels - original.to(pixels), (height, width))
        return torch.cat([small[None], cut] if overview_first else [cut, small[None]])

    return Canvas(original, cell, pack)
