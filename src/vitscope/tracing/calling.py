"""Calling a network on pixels and reading its result, which each library does in its own way."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vitscope.errors import InputError, first_line
from vitscope.tracing.hooks import Finished, Hooks, differentiable, stream_in

# The outputs for one image are: (classes,); (classes, h, w); (h, w); (queries, classes); (tokens, width).
Task = Literal["classes", "segmentation", "depth", "detection", "tokens"]

_HEADS: dict[str | None, tuple[str, ...]] = {
    "timm": ("head",),
    "torchvision": ("heads", "head"),
    "transformers": ("classifier",),
}
_SCORES = "logits", "logits_per_image", "pred_logits", "predicted_depth", "out"
_FEATURES = "image_embeds", "pooler_output", "x_norm_clstoken"


class Output(NamedTuple):
    values: Tensor
    is_features: bool
    task: Task = "classes"


@dataclass(frozen=True)
class Call:
    """How a network is called, and which of its results is used.

    Attributes:
        args: Extra positional inputs, which follow the pixels. A tensor with one row is repeated for every image.
        kwargs: Extra keyword inputs, treated in the same way.
        output: The key or index of the result to use, if there are several.
        frames: The frames of a volume or a video. They arrive stacked, as (images, channels, frames × height, width).
        frames_first: Whether the network takes (images, frames, channels, ...) and not (images, channels, frames, ...).
        pooled_after: If the result is tokens, the number of class and register tokens. The output is then the first of
            those, joined to the mean of the patch tokens.
        stop_before: The path of a layer whose input is used as the result.
    """

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    output: int | str | None = None
    frames: int = 0
    frames_first: bool = False
    pooled_after: int | None = None
    stop_before: str | None = None

    @classmethod
    def of(cls, inputs: Any, output: int | str | None = None) -> "Call":
        """`inputs` are a tuple, a dict, one tensor, or the text "row=[[0.5, 1]]" or "row=FILE.npy"."""
        if isinstance(inputs, str):
            inputs = read_inputs(inputs)
        if isinstance(inputs, Mapping):
            return cls(kwargs={name: _as_input(value) for name, value in inputs.items()}, output=output)
        listed = () if inputs is None else inputs if isinstance(inputs, tuple | list) else (inputs,)
        return cls(tuple(map(_as_input, listed)), output=output)

    def inputs_as_json(self) -> Any:
        """Return the extra inputs as JSON that `of` accepts."""
        kwargs = {name: value.tolist() if isinstance(value, Tensor) else value for name, value in self.kwargs.items()}
        return kwargs or [value.tolist() if isinstance(value, Tensor) else value for value in self.args]

    def __call__(self, module: Any, pixels: Tensor) -> Output:
        if self.stop_before is None:
            return self._run(module, pixels)
        read = []

        def stop(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            read.append(stream_in(args, kwargs))
            raise Finished

        with Hooks() as hooks, suppress(Finished):
            hooks.before(module.get_submodule(self.stop_before), stop)
            self._run(module, pixels)
        if not read:  # another hook has stopped the pass earlier
            raise Finished
        return Output(read[0], True)

    def _run(self, module: Any, pixels: Tensor) -> Output:
        source, images = library(module), len(pixels)
        if self.frames:
            pixels = pixels if pixels.ndim == 5 else pixels.unflatten(2, (self.frames, -1))
            pixels = pixels.transpose(1, 2) if self.frames_first else pixels
        args = [_for_batch(value, pixels) for value in self.args]
        kwargs = {name: _for_batch(value, pixels) for name, value in self.kwargs.items()}
        if source == "transformers":
            result = _call_transformers(module, pixels, kwargs, keep_all_outputs=self.output is not None)
        else:
            pixels = pixels if source else pixels.clone()  # a user's own forward may normalise them in place
            result = (getattr(module, "visual", module) if source == "open_clip" else module)(pixels, *args, **kwargs)
        values, is_features, task = _unpack(result if self.output is None else _chosen(result, self.output))
        if values.ndim < 2:  # one value for each image, or a batch of one that was squeezed away
            values = values.reshape(images, -1)
        if self.pooled_after is not None:
            first, patches = values[:, : min(self.pooled_after, 1)], values[:, self.pooled_after :]
            return Output(torch.cat([first.flatten(1), patches.mean(1)], dim=1), True)
        # Fine-tuning recipes swap the head without updating any config, so ask the head itself.
        head = next((getattr(module, name) for name in _HEADS.get(source, ()) if hasattr(module, name)), None)
        has_empty_head = isinstance(head, nn.Module) and not list(head.parameters())
        return Output(values, is_features or has_empty_head or source == "open_clip", task)

    def key(self) -> list[Any]:
        """Return the parts that `digest` needs in order to tell calls apart."""
        inputs = [*self.args, *(part for entry in self.kwargs.items() for part in entry)]
        return [*inputs, self.output, self.pooled_after, self.stop_before]


call_module = Call()


def library(module: nn.Module) -> str | None:
    """Return the library whose `forward` this module runs, or None for a user's own."""
    package = type(module).forward.__module__.split(".")[0]
    return package if package in ("transformers", "timm", "torchvision", "open_clip") else None


class Plain(nn.Module):
    """Any library's network, and an optional head, behind one signature."""

    def __init__(self, network: nn.Module, head: nn.Module | None, call: Call = call_module) -> None:
        super().__init__()
        self.network, self.head, self.call = network, head, call

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.call(self.network, pixels).values
        return outputs if self.head is None else self.head(outputs.to(next(self.head.parameters(), outputs).dtype))


def read_inputs(text: str) -> dict[str, Any]:
    """Parse NAME=VALUE entries separated by semicolons. A value is JSON, or the name of a .npy file."""
    inputs = {}
    for entry in text.split(";"):
        name, _, value = (part.strip() for part in entry.partition("="))
        try:
            inputs[name] = np.load(Path(value).expanduser()) if value.endswith(".npy") else json.loads(value)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot read the input {entry!r}: {first_line(error)}. Write it as row=[[0.5,1]] or row=FILE.npy."
            ) from error
    return inputs


def _as_input(value: Any) -> Any:
    """Arrays, and lists of numbers, become tensors."""
    is_numbers = isinstance(value, np.ndarray | list) and np.asarray(value).dtype.kind in "biuf"
    with differentiable():  # a tensor from inference mode could not take part in a gradient
        return torch.tensor(value) if is_numbers else value.clone() if isinstance(value, Tensor) else value


def _for_batch(value: Any, pixels: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return value
    value = value.detach().to(pixels.device, pixels.dtype if value.is_floating_point() else value.dtype)
    return value.expand(len(pixels), *value.shape[1:]) if value.shape[:1] == (1,) else value


def _call_transformers(module: Any, pixels: Tensor, options: dict[str, Any], keep_all_outputs: bool) -> Any:
    forward = getattr(module, "get_image_features", module)
    config = getattr(module.config, "vision_config", module.config)
    if config.model_type.startswith("siglip2"):
        return forward(**_flat_patches(pixels, config.patch_size), **options)
    if config.model_type == "timm_wrapper":
        return forward(pixel_values=pixels, **options)
    accepted = inspect.signature(getattr(module, "vision_model", module).forward).parameters
    native = getattr(config, "image_size", None)
    is_native = list(pixels.shape[-2:]) == (list(native) if isinstance(native, list | tuple) else [native] * 2)
    if not is_native and "interpolate_pos_encoding" in accepted and not config.model_type.startswith("swin"):
        options = {"interpolate_pos_encoding": True, **options}
    name = next(
        (name for name in ("pixel_values", "pixel_values_videos", "inputs") if name in accepted), "pixel_values"
    )
    result = forward(**{name: pixels}, return_dict=True, **options)
    if config.model_type in ("vit", "deit", "vit_mae", "vit_msn") and "logits" not in result and not keep_all_outputs:
        # Their pooler is a dense layer that most checkpoints leave untrained.
        return {"pooler_output": result.last_hidden_state[:, 0]}
    return result


def _flat_patches(pixels: Tensor, side: int) -> dict[str, Tensor]:
    """The inputs of SigLIP2 NaFlex. A batch has one shape, so nothing is padded."""
    patches = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    images, rows, columns = patches.shape[:3]
    return {
        "pixel_values": patches.reshape(images, rows * columns, -1),
        "pixel_attention_mask": torch.ones(images, rows * columns, dtype=torch.int32, device=pixels.device),
        "spatial_shapes": torch.tensor([[rows, columns]] * images),
    }


def _choices(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping) or hasattr(result, "_asdict"):
        return {str(key): value for key, value in (result if isinstance(result, Mapping) else result._asdict()).items()}
    return {str(index): value for index, value in enumerate(result)} if isinstance(result, tuple | list) else {}


def _chosen(result: Any, output: int | str) -> Any:
    choices = _choices(result)
    by_index = {str(index): value for index, value in enumerate(choices.values())}
    if (chosen := (by_index | choices).get(str(output))) is None:
        remedy = f"Choose one of {', '.join(choices)}." if choices else "It has only one, so leave --output out."
        raise InputError(f"The model has no output {output!r}. {remedy}")
    return chosen


def _unpack(result: Any) -> Output:
    if isinstance(result, Tensor):
        return Output(result, False, "classes" if result.ndim < 3 else "depth" if result.ndim == 3 else "segmentation")
    choices = {name: value for name, value in _choices(result).items() if _may_hold_scores(value)}
    if key := next((key for key in _SCORES if key in choices), None):
        output = _unpack(choices[key])
        return output._replace(task="detection") if "pred_boxes" in choices else output
    if key := next((key for key in _FEATURES if key in choices), None):
        return Output(choices[key], True)
    if "last_hidden_state" in choices:
        states = choices["last_hidden_state"]
        return Output(states.mean(1) if states.ndim == 3 else states.flatten(2).mean(2), True)
    tensors = [name for name, value in choices.items() if isinstance(value, Tensor)]
    rows = [name for name in tensors if choices[name].ndim == 2]
    if not choices:
        raise InputError(f"The model returned a {type(result).__name__} with no logits. Wrap it to return one tensor.")
    # In a tuple, only the first place marks the result. A loss may stand there, and so may one squeezed logit.
    name = (rows + tensors)[0] if isinstance(result, Mapping) and tensors else next(iter(choices))
    is_scalar = name in tensors and not choices[name].ndim
    has_rival = name in tensors and any(other != name for other in rows)
    if (
        has_rival
        or len(rows) > 1
        or (len(choices) > 1 and is_scalar)
        or (len(tensors) > 1 and isinstance(result, Mapping) and not rows)
    ):
        raise InputError(
            f"The model returns several tensors. Choose one with output= or --output: {', '.join(choices)}."
        )
    return _unpack(choices[name])


def _may_hold_scores(value: Any) -> bool:
    """Plain numbers and predicted classes have no gradient, so they cannot be explained."""
    return value.is_floating_point() if isinstance(value, Tensor) else not isinstance(value, int | float | None)
