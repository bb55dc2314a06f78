"""Changed copies of a model. They share its weights, and the user's own network stays as it is."""

import copy
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from torch import nn

from vitscope.models.families import find_backbone, part
from vitscope.models.hooks import replaced
from vitscope.models.model import Model

Rewiring = Callable[..., Any]  # (the class's own forward, the module, *args, **kwargs)


def with_parts(model: Model, others: Mapping[nn.Module, nn.Module], key: str, note: str) -> Model:
    """The model with some submodules exchanged. `key` tells its stored results from the original's."""
    twin = copy.copy(model)
    twin.module = replaced(model.module, others)
    twin.backbone = find_backbone(twin.module)[1]
    twin.blocks = model.family.blocks_of(twin.backbone)
    twin.pooler = part(twin.backbone, model.family.pooler)
    twin.key, twin.name = key, f"{model.name} ({note})"
    twin.recipe, twin.arguments, twin.audited, twin.announced = {}, {}, False, False
    return twin


def rewired(module: nn.Module, forward: Rewiring) -> Any:
    """A twin of a subclass that runs `forward`. Unlike a hook, that holds wherever the module is copied or skipped."""
    twin = copy.copy(module)
    twin.__class__ = _subclass(module.__class__, forward)  # type: ignore[arg-type]
    return twin


@cache
def _subclass(base: Any, rewiring: Rewiring) -> Any:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return rewiring(base.forward, self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        return _blank, (base, rewiring), self.__getstate__()  # pickle cannot find this class by its name

    return type(f"Edited{base.__name__}", (base,), {"forward": forward, "__reduce_ex__": reduce})


def _blank(base: Any, rewiring: Rewiring) -> Any:
    return object.__new__(_subclass(base, rewiring))
