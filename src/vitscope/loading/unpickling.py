"""Reading a file of tensors without running anything in it."""

import re
from argparse import Namespace
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

_MAPPINGS = re.compile(r"dict$|CfgNode$", re.IGNORECASE)


class _Skipped:
    """A placeholder for an object whose class is never imported, such as a training config beside the weights."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _AnyMapping:
    """A placeholder for a subclass of dict. Its items are kept."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_tensors(path: Path) -> object:
    """Read a safetensors file or a torch pickle. From a pickle, only tensors, numbers and containers are rebuilt."""
    if path.suffix == ".safetensors":
        return load_file(path)
    # Training scripts store their arguments and NumPy scores beside the weights.
    numbers = [type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64, np.bool_)]
    scalar: Any = np.float64().__reduce__()[0]
    allowed: list[Any] = [Namespace, np.dtype, scalar, (scalar, "numpy.core.multiarray.scalar"), *numbers]
    with suppress(ValueError):  # torch's format from before 1.6 cannot be listed
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        allowed = [(_AnyMapping if _MAPPINGS.search(name) else _Skipped, name) for name in names]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)
