"""Building a network from a name: parse the name, look its library up, and build.

| Name | Built by |
|---|---|
| a hub id, or a folder from `save_pretrained` | transformers |
| timm/NAME, hf-hub:ID, a folder of timm's | timm |
| torchvision/NAME, torchvision/NAME/WEIGHTS | torchvision |
| open_clip/NAME/TAG, open_clip/hf-hub:ID, a folder of open_clip's | open_clip |
| FILE.py:FUNCTION | that function |
| a folder or hub id of a PEFT adapter | its base model's library, and then peft |
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitscope.data.preprocess import Size
from vitscope.errors import InputError
from vitscope.loading.adapters import Adapter
from vitscope.loading.sources import from_code, from_open_clip, from_timm, from_torchvision, from_transformers
from vitscope.loading.sources.names import is_code, parse
from vitscope.loading.sources.source import Source

_BUILDERS: dict[str, Callable[[Source], nn.Module]] = {
    "transformers": from_transformers.build,
    "timm": from_timm.build,
    "torchvision": from_torchvision.build,
    "open_clip": from_open_clip.build,
    "code": from_code.build,
}


def build(
    name: str,
    weights: Path | None = None,
    size: Size | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    weights_key: str | None = None,
    model_args: Mapping[str, Any] | None = None,
    revision: str | None = None,
    base_model: str | None = None,
) -> nn.Module:
    """Return the network, on the CPU. The arguments are those of `load`."""
    if weights_key is not None and weights is None:
        raise InputError("--weights-key names a part of a checkpoint. Give that file as --weights.")
    library, identifier = parse(name, revision)
    source = Source(identifier, weights, size, dtype, weights_key, dict(model_args or {}), revision)
    if library == "peft":
        return _adapted(source, base_model)
    if base_model is not None:
        raise InputError(f"{name} is not based on another model. Leave out --base-model.")
    return _BUILDERS[library](source)


def _adapted(source: Source, base_model: str | None) -> nn.Module:
    """An adapter's base model, with the adapter merged into it."""
    adapter = Adapter.read(source.name, source.revision)
    base = base_model or adapter.base_model()
    if is_code(base) and not base_model:
        raise InputError(
            f"The adapter {source.name} names the code {base} as its base model. "
            "To run that code, give it as --base-model."
        )
    revision = None if base_model or Path(base).is_dir() else adapter.config.revision
    library, identifier = parse(base, revision)
    if library == "peft":
        raise InputError(
            f"The base model {base} is also an adapter. "
            "Merge it into its own base model, and give the result as --base-model."
        )
    source = replace(source, name=identifier, revision=revision, adapter=adapter)
    return adapter.merged_into(_BUILDERS[library](source))
