"""Each library's way to pass pixels to a network and get a result back."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitscope.data.preprocess import Size
from vitscope.errors import InputError

_HEADS: dict[str | None, tuple[str, ...]] = {
    "timm": ("head",),
    "torchvision": ("heads",),
    "transformers": ("classifier",),
}


class Output(NamedTuple):
    values: Tensor
    is_features: bool


def library(module: nn.Module) -> str | None:
    """The library whose `forward` this module runs; None for a user's own."""
    package = type(module).forward.__module__.split(".")[0]
    return package if package in ("transformers", "timm", "torchvision", "open_clip") else None


def patch_embedding(backbone: nn.Module) -> tuple[nn.Module, Size]:
    """The layer that turns pixels into tokens, and the size of a patch."""
    layers = list(backbone.named_modules())
    convolutions = [layer for _, layer in layers if isinstance(layer, nn.Conv2d)]
    if convolutions and convolutions[0].in_channels == 3 and convolutions[0].stride == convolutions[0].kernel_size:
        return convolutions[0], (convolutions[0].stride[0], convolutions[0].stride[1])
    for name, layer in layers:
        if (
            isinstance(layer, nn.Linear)
            and "patch" in name
            and 3 * (side := math.isqrt(layer.in_features // 3)) ** 2 == layer.in_features
        ):
            return layer, (side, side)
    raise InputError(
        f"{type(backbone).__name__} does not start by cutting an RGB image into patches. "
        "Hybrid stems and other channel counts are not supported; use a plain ViT."
    )


def call_module(module: Any, pixels: Tensor) -> Output:
    source = library(module)
    if source == "transformers":
        values, is_features = _call_transformers(module, pixels)
    elif source == "open_clip":
        values, is_features = _unpack(getattr(module, "visual", module)(pixels)).values, True
    else:
        values, is_features = _unpack(module(pixels))
    if values.ndim < 2:  # one value for each image, or a batch of one that was squeezed away
        values = values.reshape(len(pixels), -1)
    # Fine-tuning recipes swap the head without updating any config, so ask the head itself.
    head = next((getattr(module, name) for name in _HEADS.get(source, ()) if hasattr(module, name)), None)
    return Output(values, is_features or (head is not None and not list(head.parameters())))


class Plain(nn.Module):
    """Any library's network, and an optional head, behind one signature."""

    def __init__(self, network: nn.Module, head: nn.Module | None) -> None:
        super().__init__()
        self.network, self.head = network, head

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = call_module(self.network, pixels).values
        return outputs if self.head is None else self.head(outputs.to(next(self.head.parameters(), outputs).dtype))


def _call_transformers(module: Any, pixels: Tensor) -> Output:
    forward = getattr(module, "get_image_features", module)
    config = getattr(module.config, "vision_config", module.config)
    if config.model_type.startswith("siglip2"):
        return _unpack(forward(**_flat_patches(pixels, config.patch_size)))
    if config.model_type == "timm_wrapper":
        return _unpack(forward(pixel_values=pixels))
    options = {}
    native = config.image_size if isinstance(config.image_size, list | tuple) else [config.image_size] * 2
    if list(pixels.shape[2:]) != list(native):
        accepted = inspect.signature(getattr(module, "vision_model", module).forward).parameters
        if "interpolate_pos_encoding" in accepted and not config.model_type.startswith("swin"):
            options["interpolate_pos_encoding"] = True
    result = forward(pixel_values=pixels, return_dict=True, **options)
    if config.model_type in ("vit", "deit") and "logits" not in result:
        # Their pooler is a dense layer that most checkpoints leave untrained.
        return Output(result.last_hidden_state[:, 0], True)
    return _unpack(result)


def _flat_patches(pixels: Tensor, side: int) -> dict[str, Tensor]:
    """The inputs of SigLIP2 NaFlex. A batch has one shape, so nothing is padded."""
    patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    images, rows, columns = patches.shape[:3]
    return {
        "pixel_values": patches.reshape(images, rows * columns, -1),
        "pixel_attention_mask": torch.ones(images, rows * columns, dtype=torch.int32, device=pixels.device),
        "spatial_shapes": torch.tensor([[rows, columns]] * images),
    }


def _unpack(result: Any) -> Output:
    if isinstance(result, Mapping):
        for key in ("logits", "logits_per_image", "image_embeds", "pooler_output"):
            if result.get(key) is not None:
                return Output(result[key], not key.startswith("logits"))
        if result.get("last_hidden_state") is not None:
            return Output(result["last_hidden_state"].mean(1), True)
    if isinstance(result, tuple | list) and result:
        if sum(isinstance(item, Tensor) and item.ndim == 2 for item in result) > 1:
            raise InputError("The model returns several tensors that could be its logits. Wrap it to return one.")
        return _unpack(result[0])
    if isinstance(result, Tensor):
        return Output(result, False)
    raise InputError(f"The model returned a {type(result).__name__} with no logits. Wrap it to return one tensor.")
