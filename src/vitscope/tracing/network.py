"""`Network`: a module, the way to call it, and its parts as submodules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.tracing.calling import Call
from vitscope.tracing.families import part
from vitscope.tracing.structure import Need, Structure


def fixed_noise(shape: Sequence[int], like: Tensor) -> Tensor:
    """Normal noise that is the same on every call, with the device and dtype of `like`."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(like.device, like.dtype)


@dataclass(frozen=True, eq=False)
class Network:
    """Everything that `tracing.forward` needs to run a module, and that a `Trace` needs to watch it.

    Attributes:
        name: What error messages call it.
        input_shape: The (channels, height, width) at which `structure` was measured.
        head: A further module that is applied to the outputs, such as a probe's linear layer.
        token_head: If given, a pass stops after the last block, and this maps that block's tokens to the outputs.
    """

    module: nn.Module
    call: Call
    structure: Structure
    name: str
    input_shape: tuple[int, ...]
    head: nn.Module | None = None
    token_head: Callable[[Tensor], Tensor] | None = None

    @cached_property
    def backbone(self) -> nn.Module:
        return self._submodule(self.structure.parts.backbone)

    @cached_property
    def embedding(self) -> nn.Module:
        return self._submodule(self.structure.parts.embedding)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return self._submodules(self.structure.parts.blocks)

    @cached_property
    def language_blocks(self) -> list[nn.Module]:
        return self._submodules(self.structure.parts.language_blocks)

    @cached_property
    def attentions(self) -> list[nn.Module]:
        return self._submodules(self.structure.parts.attentions)

    @cached_property
    def junctions(self) -> list[nn.Module]:
        return self._submodules(self.structure.parts.junctions)

    @cached_property
    def pooler(self) -> nn.Module | None:
        return part(self.module, self.structure.parts.pooler)

    @cached_property
    def last_branch(self) -> nn.Module | None:
        return part(self.module, self.structure.parts.last_branch)

    @property
    def device(self) -> torch.device:
        return self._first_weight().device

    @property
    def dtype(self) -> torch.dtype:
        return self._first_weight().dtype

    def with_structure(self, **changes: Any) -> Self:
        return replace(self, structure=replace(self.structure, **changes))

    def projection(self, block: int) -> list[nn.Module]:
        """The layers that this block's attention applies to its mixed values."""
        layers = (part(self.attentions[block], name) for name in self.structure.family.projection)
        return [layer for layer in layers if layer is not None]

    def noise(self, images: int = 1) -> Tensor:
        """An input that is the same on every call."""
        return fixed_noise((images, *self.input_shape), self._first_weight())

    def agree(self, first: Tensor, second: Tensor) -> bool:
        """Whether two results are the same, up to the rounding of the network's precision."""
        rounding = max(1e-4, 8 * max(torch.finfo(dtype).eps for dtype in (self.dtype, first.dtype, second.dtype)))
        error = (first.float() - second.float()).abs().max() if first.shape == second.shape else torch.inf
        return not bool(error > rounding * second.float().abs().max())

    def require(self, purpose: str, *needs: Need) -> None:
        """Raise unless the model meets these `needs`. `purpose` names what requires them, such as "features"."""
        if reason := self.structure.why_not(*needs):
            raise InputError(
                f"Cannot get {purpose} for {self.name}: {reason}. Run 'vitscope methods' to see what it supports."
            )

    def check_resumable(self, after: int) -> None:
        """Raise unless the later blocks can be run from the output of block `after` alone."""
        if after < min(self.structure.looks_back_until, len(self.blocks) - 1):
            raise InputError(
                f"{self.name} cannot be run from the output of block {after} alone, since later blocks read the "
                "feature activations of earlier ones. Use the original model for features and circuits."
            )

    def _submodules(self, paths: Sequence[str]) -> list[nn.Module]:
        return list(map(self._submodule, paths))

    def _submodule(self, path: str) -> nn.Module:
        try:
            return self.module.get_submodule(path)
        except AttributeError as error:
            raise InputError(f"{self.name} has lost its layer {path} since it was loaded. Load it again.") from error

    def _first_weight(self) -> Tensor:
        return next(self.embedding.parameters())
