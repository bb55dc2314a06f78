"""Checks that a model suits a command. Each raises an `InputError` that says what to do instead."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vitscope.errors import InputError
from vitscope.models.model import Model


def require_plain_vit(model: Model) -> Model:
    """Return the model, or raise if it is a vision-language or a compact one."""
    if model.kind != "plain":
        raise InputError(
            f"{model.name} is a {model.kind} model, which only explain, evaluate and diagnose accept. Give a plain ViT."
        )
    return model


def require_token_access(model: Model) -> Model:
    """Return the model, or raise unless its blocks' tokens can be read and replaced."""
    require_plain_vit(model).network.require("features or transcoders", "grid", "order", "modules")
    return model


def check_finite(model: Model, streams: Mapping[int, Tensor], names: Sequence[str]) -> None:
    """Raise if a block gave NaN or infinity. `streams` holds the blocks' outputs for the images called `names`."""
    by_layer = torch.stack([stream.flatten(1).isfinite().all(1).to(model.device) for stream in streams.values()])
    for layer, finite in zip(streams, by_layer.cpu(), strict=True):
        if not finite.all():
            raise InputError(
                f"Block {layer} gave NaN or infinity on {names[int(finite.int().argmin())]} in {model.dtype}. "
                "Try --dtype float32, and check the model's weights."
            )
