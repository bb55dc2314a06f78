"""What the formats share: the model to export, what a format offers, and how it declines."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor, nn

from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError, first_line
from vitscope.models.model import Link, Model
from vitscope.tracing.calling import Call, Plain

Weights = dict[str, Tensor]


class Unsupported(Exception):
    """A format cannot hold a model. The message is the reason, as a clause."""


@dataclass(frozen=True)
class Source:
    """A model to export. Its modules are copies, in float32 on the CPU and in evaluation mode.

    network:    the user's or the library's module.
    head:       a probe's or a zero-shot head, which reads the network's outputs.
    labels:     None if the outputs are features.
    tokenizer:  that of a CLIP-like model of transformers with no classes, where it is found.
    """

    name: str
    network: Any
    head: nn.Module | None
    preprocess: Preprocess
    labels: list[str] | None
    link: Link
    tokenizer: Any
    call: Call

    @classmethod
    def of(cls, model: Model) -> "Source":
        """Weights that are in float32 on the CPU already are shared, and not copied."""
        if model.call.frames:
            raise InputError(f"{model.name} takes frames, which no format's preprocessing holds. Use its own module.")
        module = model.as_module()
        placed: dict[int, Any] = {id(buffer): _placed(buffer) for buffer in module.buffers()}
        placed |= {id(weight): nn.Parameter(_placed(weight), requires_grad=False) for weight in module.parameters()}
        try:
            copied: Any = copy.deepcopy(module, placed).eval()
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"{model.name} cannot be copied ({first_line(error)}). Remove that attribute or hook, and export again."
            ) from error
        described = model.preprocess, model.labels, model.link, _tokenizer(model)
        return cls(model.name, copied.network, copied.head, *described, model.call)

    @torch.no_grad()
    def predict(self, pixels: Tensor) -> Tensor:
        outputs: Tensor = Plain(self.network, self.head, self.call)(pixels)
        return outputs

    def noise(self) -> Tensor:
        return torch.randn(1, *self.preprocess.shape, generator=torch.Generator().manual_seed(0))


def _placed(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else None)


def _tokenizer(model: Model) -> Any:
    folder = getattr(model.module, "name_or_path", "")
    with suppress(InputError):
        if model.text and folder and not model.labels:
            return model.text.tokenizer if hasattr(model.text.tokenizer, "save_pretrained") else None
    return None


class Reloaded(NamedTuple):
    """An export, as its own library opens it."""

    predict: Callable[[Tensor], Tensor]
    preprocess: Callable[[Image.Image], Tensor]
    labels: list[str] | None


class Exporter(Protocol):
    """One model in one format. Making it writes nothing, and raises `Unsupported` if the structure does not fit.

    architecture:  the library's name for what it writes.
    preprocess:    the model's, as nearly as the library can do it.
    loader:        the Python that opens it, with {} for the path.
    """

    architecture: str
    preprocess: Preprocess
    loader: str

    def write(self, path: Path) -> None: ...

    def read(self, path: Path) -> Reloaded: ...


def check_weights(weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], architecture: str) -> None:
    """The names and shapes must be those of the library's own class."""
    if extra := weights.keys() - wanted.keys():
        raise Unsupported(f"{architecture} has no place for its {min(extra)}")
    if unfit := [name for name, weight in wanted.items() if name not in weights or weights[name].shape != weight.shape]:
        raise Unsupported(f"it has no {unfit[0]} of the shape that {architecture} needs")
