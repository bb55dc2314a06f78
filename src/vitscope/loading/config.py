"""The options of `load`. Those declared with `option` are also flags of every command that takes a model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from vitscope.data.source import flag
from vitscope.errors import InputError
from vitscope.models.config import TEMPLATE
from vitscope.runs.config import Config, option

if TYPE_CHECKING:
    import torch

# The options that may be given for a model that is already loaded.
_CHANGEABLE = "labels", "template", "sigmoid", "processor", "inputs"


@dataclass(frozen=True, kw_only=True)
class LoadConfig(Config):
    """`vitscope.load` documents each option. Where one is None, the checkpoint's own setting is used."""

    weights: str | os.PathLike[str] | None = option(None, "Your own state dict or checkpoint for that architecture.")
    weights_key: str | None = option(
        None, "Which model to use if the checkpoint holds several, such as student or model_ema."
    )
    model_args: Any = option(None, "Options for the architecture, as in global_pool=avg,fc_norm=false.")
    revision: str | None = option(None, "The branch, tag or commit of a hub model.")
    base_model: str | os.PathLike[str] | None = option(
        None,
        "The model that a probe, an edit, features or an adapter are based on. "
        "Give it if that model has moved, or is built by FILE.py:FUNCTION. Separate several with commas.",
    )
    labels: Any = option(None, "The class names, as cat,dog or a file. For CLIP and SigLIP, the zero-shot classes.")
    image_size: Any = option(None, "The input size: 384, or 224x320 for height and width.")
    mean: Any = option(None, "The mean for normalisation: 0.5, or 0.485,0.456,0.406.")
    std: Any = option(None, "The standard deviation for normalisation, in the same form as --mean.")
    resize: str | None = option(
        None, "squash shows the model the whole photo, and crop shows it the centre. Default: as the checkpoint says."
    )
    resample: str | None = option(None, "The resize filter: bilinear, bicubic, lanczos, nearest or torch-nearest.")
    device: "str | torch.device | None" = option(None, "cpu, cuda, cuda:1 or mps. Default: the GPU, if there is one.")
    dtype: "str | torch.dtype | None" = option(
        None,
        "float32, bfloat16 or float16. Default: predictions use float32, while heatmaps, metrics and training may use "
        "faster, approximate arithmetic such as bfloat16.",
    )
    sigmoid: bool | None = option(
        None, "Treat each output as a separate yes or no, as in a multi-label head.", flag_type=bool | None
    )
    in_channels: Any = option(None, "The number of input channels, if it differs from that of the first layer.")
    frames: Any = option(None, "The number of slices or frames that the model takes, for a volume or a video.")
    inputs: Any = option(
        None, "Extra arguments for the model, as row=[[0.5,1]] or row=FILE.npy. Separate several with semicolons."
    )
    output: int | str | None = option(None, "The key or index of the output to use, if the model returns several.")

    template: str = TEMPLATE
    tokenizer: Callable[..., Any] | None = None
    processor: Any = None

    def __post_init__(self) -> None:
        for name, value in self.given("in_channels", "frames").items():  # the command line gives text
            if not (str(value).isdecimal() and int(value) > 0):
                raise InputError(f"{flag(name)} is {value!r}. Give a whole number above 0.")
            object.__setattr__(self, name, int(value))

    def given(self, *names: str) -> dict[str, Any]:
        """Return those of the named options that are not None."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def needs_fresh_load(self) -> bool:
        """Whether an option was given that cannot be applied to a loaded `Model`."""
        return bool(self.given(*(entry.name for entry in fields(self) if entry.name not in _CHANGEABLE)))

    @property
    def source_options(self) -> dict[str, Any]:
        """The given options that apply only when a network is built from its name."""
        return self.given("weights_key", "model_args", "revision")

    @property
    def preprocess_overrides(self) -> tuple[Any, Any, Any, str | None, str | None]:
        """The arguments for `Preprocess.overridden`."""
        return self.image_size, self.mean, self.std, self.resize, self.resample
