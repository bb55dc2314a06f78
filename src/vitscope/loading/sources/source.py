"""`Source`: what a library is asked to build."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitscope.data.preprocess import Size
from vitscope.errors import InputError
from vitscope.loading.adapters import Adapter
from vitscope.loading.weights import WeightsFile


@dataclass(frozen=True)
class Source:
    """The arguments of `load`, with `name` as the library knows it. `adapter` will be merged into the network."""

    name: str
    weights: Path | None
    size: Size | None
    dtype: torch.dtype
    weights_key: str | None
    model_args: dict[str, Any]
    revision: str | None
    adapter: Adapter | None = None

    @cached_property
    def file(self) -> WeightsFile | None:
        return WeightsFile.read(self.weights, self.weights_key) if self.weights else None

    def refuse_model_args(self, *names: str) -> None:
        """Raise if `model_args` holds any of these options, which choose what is loaded and how.

        A stored folder holds `model_args` too, and must not be able to control that.
        """
        if refused := [name for name in names if name in self.model_args]:
            raise InputError(f"{refused[0]} is not an option of the architecture. Take it out of --model-args.")


def build_on_meta(create: Callable[[], nn.Module]) -> Any:
    """Build the network only for its weights' names and shapes. Where possible, no memory is allocated."""
    try:
        with torch.device("meta"):
            return create()
    except (NotImplementedError, RuntimeError):
        return create()
