"""`LoadOptions`: the arguments of `vitscope.load`, on their way to the model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from vitscope.data.preprocess import Size
from vitscope.errors import InputError
from vitscope.tracing.calling import Call


@dataclass(frozen=True)
class LoadOptions:
    """Those that shape the network and its input. `load` documents each."""

    weights: str | os.PathLike[str] | None = None
    size: Size | None = None
    mean: Any = None
    std: Any = None
    resize: str | None = None
    resample: str | None = None
    device: str | torch.device | None = None
    dtype: str | torch.dtype | None = None
    tokenizer: Callable[..., Any] | None = None
    processor: Any = None
    base_model: str | os.PathLike[str] | None = None
    weights_key: str | None = None
    model_args: dict[str, Any] | None = None
    revision: str | None = None
    in_channels: Any = None
    frames: Any = None
    inputs: Any = None
    output: int | str | None = None

    def __post_init__(self) -> None:
        for name in ("in_channels", "frames"):  # the command line gives text
            if (value := getattr(self, name)) is not None:
                if not (str(value).isdecimal() and int(value) > 0):
                    raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give a whole number above 0.")
                object.__setattr__(self, name, int(value))

    @property
    def of_call(self) -> dict[str, Any]:
        """Those that were given, of the ones that say how the network is called, as JSON."""
        given = {name: getattr(self, name) for name in ("in_channels", "frames", "output")}
        given["inputs"] = None if self.inputs is None else Call.of(self.inputs).inputs_as_json()
        return {name: value for name, value in given.items() if value is not None}

    @property
    def of_source(self) -> dict[str, Any]:
        """Those that were given, of the ones that only a model built from its name takes."""
        names = "weights_key", "model_args", "revision"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def of_input(self) -> tuple[Size | None, Any, Any, str | None, str | None]:
        return self.size, self.mean, self.std, self.resize, self.resample
