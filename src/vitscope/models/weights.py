"""A user's own checkpoint file."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vitscope.errors import InputError

_CONTAINERS = ("state_dict", "model_state_dict", "model", "net", "module")


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors in a state dict or a training checkpoint, without the prefixes that wrappers add."""
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Check the path.")
    try:
        stored = load_file(path) if path.suffix == ".safetensors" else _load_pickle(path)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"{path} is damaged, or holds Python objects that are unsafe to load. "
            "Save it with torch.save(model.state_dict())."
        ) from error
    while isinstance(stored, Mapping) and (
        key := next((k for k in _CONTAINERS if isinstance(stored.get(k), Mapping)), None)
    ):
        stored = stored[key]
    state = {k: v for k, v in stored.items() if isinstance(v, Tensor)} if isinstance(stored, Mapping) else {}
    if not state:
        raise InputError(f"{path} holds no state dict. Save it with torch.save(model.state_dict()).")
    while len(prefixes := {key.partition(".")[0] for key in state}) == 1 and all("." in key for key in state):
        state = {key.removeprefix(f"{min(prefixes)}."): value for key, value in state.items()}
    return state


def class_count(state: Mapping[str, Tensor], head_keys: Sequence[str]) -> int:
    return next((len(state[key]) for key in head_keys if key in state), 0)


def fill(module: nn.Module, state: Mapping[str, Tensor], path: Path, name: str) -> None:
    """Load every weight, or none: a half-loaded model would be explained without complaint."""
    wanted = module.state_dict()
    for key in [key for key in wanted if key in state and wanted[key].shape != state[key].shape][:1]:
        remedy = (
            "Give the --image-size it was trained at." if "pos" in key else "Name the architecture it was trained as."
        )
        raise InputError(
            f"In {path}, {key} is {tuple(state[key].shape)} and {name} needs {tuple(wanted[key].shape)}. {remedy}"
        )
    buffers = dict(module.named_buffers())
    missing = [key for key in wanted if key not in state]
    extra = [key for key in state if key not in wanted and key not in buffers]
    if missing or extra:
        problem = f"it lacks {missing[0]}" if missing else f"{extra[0]} is left over"
        raise InputError(
            f"{path} does not fit {name}: {problem} ({len(missing)} missing, {len(extra)} extra). "
            "Name the architecture it was trained as, or pass the live module to vitscope.load."
        )
    module.load_state_dict({key: state[key] for key in wanted})


def _load_pickle(path: Path) -> object:
    # Training scripts store their arguments and NumPy scores beside the weights.
    numbers = [type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64, np.bool_)]
    scalar: Any = np.float64().__reduce__()[0]
    harmless = [Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar"), *numbers]
    with torch.serialization.safe_globals(harmless):
        return torch.load(path, map_location="cpu", weights_only=True)
