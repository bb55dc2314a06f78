"""Parsing a user's choice of blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vitscope.errors import InputError
from vitscope.models.model import Model

Layers = str | int | Sequence[int] | None


def choose_layers(model: Model, layers: Layers) -> list[int]:
    """Return sorted block numbers, given a number, a list, or text such as "2,6,10" or "8-11". None means all."""
    count = len(model.blocks)
    if layers is None or layers == "all":
        return list(range(count))
    chosen: list[Any] = []
    for part in layers.split(",") if isinstance(layers, str) else np.ravel(layers).tolist():
        ends = str(part).strip().split("-")
        known = len(ends) < 3 and all(end.isdecimal() and int(end) < count for end in ends)
        if not known or int(ends[0]) > int(ends[-1]):
            raise InputError(
                f"{model.name} has no block {part}. Give layers from 0 to {count - 1}, as in 0,{count - 1}."
            )
        chosen += range(int(ends[0]), int(ends[-1]) + 1)
    if not chosen:
        raise InputError("The list of layers is empty. Name at least one.")
    return sorted(set(chosen))


def choose_window(model: Model, layers: Layers) -> range:
    """Like `choose_layers`, for consecutive blocks. An empty list gives an empty range."""
    if isinstance(layers, Sequence) and not isinstance(layers, str) and not layers:
        return range(0)
    chosen = choose_layers(model, layers)
    if len(chosen) != chosen[-1] + 1 - chosen[0]:
        raise InputError(f"The blocks {chosen} have a gap. Give consecutive blocks, as in {chosen[0]}-{chosen[-1]}.")
    return range(chosen[0], chosen[-1] + 1)
