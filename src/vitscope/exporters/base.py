"""What the formats share: the model to export, the interface of an exporter, and the error for an unsupported model."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor, nn

from vitscope.data.images import UPRIGHT_ON_WHITE
from vitscope.data.levels import NOT_IN_EXPORTS
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError, first_line
from vitscope.models.model import Link, Model
from vitscope.tracing.calling import Call, Plain

Weights = dict[str, Tensor]


class Unsupported(Exception):
    """A format does not support a model. The message is the reason, as a clause in which "it" is the model."""


@dataclass(frozen=True)
class SourceModel:
    """A model to export. Its modules are copies, in float32 on the CPU and in evaluation mode.

    Attributes:
        name: The model's name, for messages.
        network: The user's or the library's module.
        head: A probe's head or a zero-shot head, which reads the network's outputs.
        preprocess: The model's preprocessing.
        labels: The class names, or None if the outputs are features.
        link: The function that turns the outputs into probabilities.
        tokenizer: The tokenizer of a CLIP-like transformers model that has no classes, if one is found.
        call: How the network is called.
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
    def of(cls, model: Model) -> "SourceModel":
        """Weights that are already float32 on the CPU are shared with `model`, not copied."""
        if model.call.frames:
            raise InputError(
                f"{model.name} takes several frames, which no format's preprocessing supports. Use its torch module."
            )
        model.preprocess.check_known()
        module = model.as_module()
        copies: dict[int, Any] = {id(buffer): _on_cpu_in_float32(buffer) for buffer in module.buffers()}
        copies |= {
            id(weight): nn.Parameter(_on_cpu_in_float32(weight), requires_grad=False) for weight in module.parameters()
        }
        try:
            copied: Any = copy.deepcopy(module, copies).eval()
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"{model.name} cannot be copied ({first_line(error)}). Remove that attribute or hook, and export again."
            ) from error
        return cls(
            name=model.name,
            network=copied.network,
            head=copied.head,
            preprocess=model.preprocess,
            labels=model.labels,
            link=model.link,
            tokenizer=_tokenizer(model),
            call=model.call,
        )

    @torch.no_grad()
    def predict(self, pixels: Tensor) -> Tensor:
        outputs: Tensor = Plain(self.network, self.head, self.call)(pixels)
        return outputs

    @property
    def photos(self) -> str | None:
        """What a user of the export must do to a photo first, or None if the model takes none."""
        return UPRIGHT_ON_WHITE if self.preprocess.is_of_photos else None

    @property
    def scale(self) -> str:
        """What a user of the export must do to files of more than 8 bits, since no format reads them itself."""
        if self.preprocess.in_file_units or self.preprocess.channels not in (1, 3):
            return "Divide only 8-bit values by 255. Normalise any others as their file stores them, with no window."
        if levels := self.preprocess.levels:
            return (
                f"In files of more than 8 bits with no window, first map {levels[0]:g} to 0 and {levels[1]:g} to 255."
            )
        return NOT_IN_EXPORTS

    def noise(self) -> Tensor:
        return torch.randn(1, *self.preprocess.shape, generator=torch.Generator().manual_seed(0))


def _on_cpu_in_float32(tensor: Tensor) -> Tensor:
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
    """Exports one model in one format. The constructor writes nothing, and raises `Unsupported` if it cannot work.

    Attributes:
        architecture: The library's name for the exported architecture.
        preprocess: The model's preprocessing, as closely as the library can reproduce it.
        loader: The Python code that opens the export, with {} for the path.
    """

    architecture: str
    preprocess: Preprocess
    loader: str

    def write(self, path: Path) -> None: ...

    def read(self, path: Path) -> Reloaded: ...


def check_weights(weights: Mapping[str, Tensor], wanted: Mapping[str, Tensor], architecture: str) -> None:
    """Raise unless the weights have the names and shapes that the library's own class wants."""
    if extra := weights.keys() - wanted.keys():
        raise Unsupported(f"{architecture} has no weight that corresponds to {min(extra)}")
    mismatched = [name for name in wanted if name not in weights or weights[name].shape != wanted[name].shape]
    if mismatched:
        raise Unsupported(f"it has no {mismatched[0]} of the shape that {architecture} needs")
