"""Command lines for pages to show."""

import json
from typing import Any

import torch

from vitscope.data.comma_lists import join_commas
from vitscope.data.preprocess import Preprocess
from vitscope.data.source import flag
from vitscope.loading.placement import pick_device
from vitscope.loading.sources.names import is_code
from vitscope.models.model import Model
from vitscope.models.text import TEMPLATE

UNNAMED = "MODEL"  # stands for a model that no flags can load


def model_flags(model: Model) -> list[str]:
    """The words that load this same model, with its preprocessing and its precision."""
    arguments = dict(model.provenance.arguments)
    if not arguments or arguments.pop("template", TEMPLATE) != TEMPLATE:
        return ["--model", UNNAMED]
    arguments = arguments | _of_base(model) | _overrides(model.preprocess) | _placement(model)
    words = []
    for name, value in arguments.items():
        if value is not None and value is not False:
            words += [flag(name)] if value is True else [flag(name), _as_word(name, value)]
    return words


def _of_base(model: Model) -> dict[str, Any]:
    """No folder may run code, so a probe or an edit of a user's function must name it again."""
    base = model.provenance.base
    while base and base.base:
        base = base.base
    source = base and base.arguments.get("model")
    return {"base_model": source} if source and is_code(source) else {}


def _overrides(preprocess: Preprocess) -> dict[str, Any]:
    yours = preprocess.origin.partition("with your")[2]
    values = {
        "size": preprocess.size,
        "mean": preprocess.mean,
        "std": preprocess.std,
        "resample": preprocess.resample,
    }
    given: dict[str, Any] = {name: value for name, value in values.items() if f" {name}" in yours}
    if "size" in given:
        given["image_size"] = given.pop("size")
    if "resize" in yours:
        given["resize"] = "squash" if preprocess.fit == "squash" else "crop"
    return given


def _placement(model: Model) -> dict[str, str | None]:
    return {
        "dtype": None
        if model.dtype == torch.float32 and model.mixed_precision
        else str(model.dtype).removeprefix("torch."),
        "device": None if model.device.type == pick_device(None).type else str(model.device),
    }


def _as_word(name: str, value: Any) -> str:
    """An argument of `load`, as its flag takes it."""
    if isinstance(value, dict):
        return (";" if name == "inputs" else ",").join(f"{key}={json.dumps(each)}" for key, each in value.items())
    if name == "image_size":
        return "x".join(map(str, value))
    return join_commas(map(str, value)) if isinstance(value, list | tuple) else str(value)
