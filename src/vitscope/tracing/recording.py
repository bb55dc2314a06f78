"""One pass of an unknown network, as a tree of module calls with its attention operations and residual additions.

- Attention is a fused kernel, a matrix product of two tensors that both depend on the input, or a product with softmax
  weights.
- A residual addition is a + b, where b was computed from a by at least one matrix product or convolution.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node

from vitscope.tracing.hooks import Hooks
from vitscope.tracing.modes import ADDITIONS, MATMULS, MULTIPLICATIONS, Args, Kwargs, Watcher, live, operands

_PRODUCTS = (*MATMULS, torch.einsum, torch.baddbmm)
_MIXING = "Addmm", "Mm", "Mv", "Bmm", "Baddbmm", "Convolution", "ScaledDotProduct"


@dataclass(eq=False)
class ModuleCall:
    """One call of a module.

    Attributes:
        shape: The shape of its first tensor argument.
        is_live: Whether any argument depends on the input.
        start: When it began, on a clock that ticks at every event.
        end: When it returned.
    """

    module: nn.Module
    path: str
    parent: "ModuleCall | None"
    shape: torch.Size | None
    is_live: bool
    start: int
    end: int = 0
    result_shape: torch.Size | None = None
    children: list["ModuleCall"] = field(default_factory=list)

    def spans(self, time: int) -> bool:
        return self.start <= time <= self.end

    def lineage(self) -> Iterator["ModuleCall"]:
        """Yield this call, and then its callers from the inside out."""
        yield self
        if self.parent:
            yield from self.parent.lineage()


class Event(NamedTuple):
    """An addition or an attention. `shape` is that of the sum, or of the attention weights if a softmax made them."""

    call: ModuleCall
    time: int
    shape: torch.Size | None


class Recording(Watcher):
    """Attach it, and run the module under it on pixels that require a gradient."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.calls: list[ModuleCall] = []
        self.attentions: list[Event] = []
        self.additions: list[Event] = []
        self._time, self._depths = 0, Depths()
        # A library may be entered through a method other than `forward`, so a hook cannot record the root.
        self._running = self.root = ModuleCall(module, "", None, None, True, 0, end=2**62)

    def attach(self, hooks: Hooks) -> None:
        for path, module in list(self.module.named_modules())[1:]:
            hooks.before(module, partial(self._enter, module, path))
            hooks.after(module, self._leave)

    def watch(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        tensors = [tensor for tensor in operands(args, kwargs) if live(tensor)]
        if func is F.scaled_dot_product_attention and tensors:
            query, key = operands(args, kwargs)[:2]
            self.attentions.append(self._event(torch.Size([query.shape[-2], key.shape[-2]])))
        elif len(tensors) >= 2 and (func in _PRODUCTS or func in MULTIPLICATIONS):
            weights = next(filter(_is_softmax, tensors), None)
            if weights is not None or func in _PRODUCTS:
                self.attentions.append(self._event(None if weights is None else weights.shape[-2:]))
        elif len(tensors) == 2 and func in ADDITIONS:
            for skip, branch in (tensors, tensors[::-1]):
                if self._depths.is_branch_of(branch, skip):
                    self.additions.append(self._event(torch.broadcast_shapes(skip.shape, branch.shape)))
        return func(*args, **kwargs)

    def _event(self, shape: torch.Size | None) -> Event:
        self._time += 1
        return Event(self._running, self._time, shape)

    def _enter(self, module: nn.Module, path: str, args: Args, kwargs: Kwargs) -> None:
        tensors = operands(args, kwargs)
        self._time += 1
        shape = tensors[0].shape if tensors else None
        call = ModuleCall(module, path, self._running, shape, any(map(live, tensors)), self._time)
        self._running.children.append(call)
        self.calls.append(call)
        self._running = call

    def _leave(self, output: Any) -> None:
        call, tensors = self._running, operands((output,), {})
        self._time += 1
        call.end, call.result_shape = self._time, tensors[0].shape if tensors else None
        self._running = call.parent or self.root


class Depths:
    """For each node of an autograd graph, the most matrix products and convolutions on a path to it from the input."""

    def __init__(self) -> None:
        self._known: dict[Node, int] = {}

    def __call__(self, node: Node | None) -> int:
        waiting = [node] if node else []
        while waiting:
            if unknown := [parent for parent in _parents(waiting[-1]) if parent not in self._known]:
                waiting += unknown
            else:
                last = waiting.pop()
                self._known[last] = _mixes(last) + max((self._known[parent] for parent in _parents(last)), default=0)
        return self._known[node] if node else 0

    def is_branch_of(self, branch: Tensor, skip: Tensor) -> bool:
        """Whether `branch` was computed from `skip`, or from a tensor that `skip` merely rearranges or rescales."""
        if branch.grad_fn is None or skip.grad_fn is None or self(branch.grad_fn) <= self(skip.grad_fn):
            return False
        fork = skip.grad_fn
        while not _mixes(fork) and len(parents := _parents(fork)) == 1:
            fork = parents[0]
        waiting, visited = [branch.grad_fn], set[Node]()
        while waiting and fork not in visited:
            node = waiting.pop()
            if node not in visited and self(node) >= self(fork):
                visited.add(node)
                waiting += _parents(node)
        return fork in visited


def _parents(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def _mixes(node: Node) -> bool:
    return node.name().startswith(_MIXING)


def _is_softmax(tensor: Tensor) -> bool:
    """Whether the tensor is a softmax's result, possibly rearranged, cast or masked."""
    node = tensor.grad_fn
    while node and not _mixes(node):
        if node.name().startswith("Softmax"):
            return True
        node = parents[0] if len(parents := _parents(node)) == 1 else None
    return False
