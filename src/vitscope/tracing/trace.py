"""Watch one forward pass: where in the network each torch call happens, and what flows between the blocks.

1. Hooks on the model's parts keep `place` and `at_junction` current.
2. Every torch call passes through `watch`, which records attention.
3. `call` runs the function. The backward rules override it.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import Node

from vitscope.tracing.attention import Attention, Fused
from vitscope.tracing.hooks import Hooks, result_form, stream_in, stream_out, with_stream_in
from vitscope.tracing.modes import ADDITIONS, MATMULS, SOFTMAXES, Args, Kwargs, Watcher, live, operands
from vitscope.tracing.network import Network

Place = Literal["patch", "attention", "mlp", "head"]


class BlockCall(NamedTuple):
    args: Args
    kwargs: Kwargs


class Trace(Watcher):
    """Use through `model(pixels, trace)`. A trace records one pass."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.place: Place = "patch"
        self.block = -1  # a language model's blocks are numbered after the vision tower's
        self.keeps_attention = not network.language_blocks
        self.images = 0
        self.in_target = False  # see `start_targets`
        self._from_outputs: dict[Node | None, bool] = {}
        self.calls: list[BlockCall] = []
        self.outputs: list[Tensor] = []
        self.attention: dict[int, Attention] = {}
        self.pooling: Attention | None = None
        self.attention_result: Any = None  # the form of what an attention module returns: see `result_form`
        self.block_result: Any = None  # the same for a block
        self.additions_seen = 0  # residual additions only
        self.ignored_runs = 0  # runs of a block on something other than the input, as in a siamese network
        self._running: list[bool] = []  # for each watched module that is running, whether it is a junction
        self._ignoring = self._in_pooler = False
        self._weights: Tensor | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return [stream_in(*call) for call in self.calls]

    @property
    def at_junction(self) -> bool:
        """Whether the innermost running module is one in which a `+` is a residual addition."""
        return bool(self._running) and self._running[-1]

    @property
    def in_language(self) -> bool:
        return self.block >= len(self.network.blocks)

    @property
    def attending(self) -> bool:
        return self.place == "attention" or self._in_pooler

    def attach(self, hooks: Hooks) -> None:
        network = self.network
        attentions = [
            *network.attentions[: len(network.blocks)],
            *(block.get_submodule("self_attn") for block in network.language_blocks),
        ]
        hooks.before(network.embedding, self._enter_embedding)
        for index, (block, attention) in enumerate(
            zip([*network.blocks, *network.language_blocks], attentions, strict=True)
        ):
            hooks.before(block, partial(self._enter_block, index))
            hooks.before(attention, partial(self._move_to, "attention"))
            hooks.after(attention, self._leave_attention)
            hooks.after(block, self._leave_block)
        hooks.after(network.last_branch or network.blocks[-1], partial(self._move_to, "head"))
        if network.pooler:
            hooks.before(network.pooler, partial(self._pool, True))
            hooks.after(network.pooler, partial(self._pool, False))
        junctions = {*network.junctions, *network.language_blocks}
        for module in junctions | {child for junction in junctions for child in _called_children(junction)}:
            hooks.before(module, partial(self._enter_module, module in junctions))
            hooks.after(module, self._leave_module)

    def start_targets(self, outputs: Tensor) -> None:
        """Mark the pass as over. After this, only what is computed from `outputs` counts as depending on the input."""
        self.place, self.in_target, self._running = "head", True, []
        self._from_outputs = {outputs.grad_fn: True}

    def _comes_from_outputs(self, node: Node | None) -> bool:
        waiting, known = [node], self._from_outputs
        while waiting:
            last = waiting[-1]
            parents = [] if last is None or last in known else [parent for parent, _ in last.next_functions]
            if unknown := [parent for parent in parents if parent not in known]:
                waiting += unknown
            else:
                known.setdefault(waiting.pop(), any(known[parent] for parent in parents))
        return known[node]

    def call(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def watch(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        if self.in_target:  # a reference embedding may still carry the graph that made it
            args = tuple(x.detach() if live(x) and not self._comes_from_outputs(x.grad_fn) else x for x in args)
        is_residual = func in ADDITIONS and self.at_junction and sum(map(live, operands(args, kwargs))) == 2
        result = self.call(func, args, kwargs)
        if is_residual:
            self.additions_seen += 1
            # Such blocks return a branch, and the network adds it to the stream.
            if self.network.last_branch and 0 < len(self.outputs) == len(self.calls) and not self.attending:
                self.outputs[-1] = result if result.shape == self.inputs[-1].shape else self.outputs[-1]
        if self.attending and self.keeps_attention:
            self._watch_attention(func, args, kwargs, result)
        return result

    def _watch_attention(self, func: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        if func is F.scaled_dot_product_attention:
            fused = Fused(*args, **kwargs)
            self._record(Attention(fused, fused.value, result, self.images))
        elif func in SOFTMAXES:
            self._weights = result
        elif (func in MATMULS or func is torch.einsum) and self._weights is not None:
            if len(factors := operands(args, kwargs)) == 2:
                self._record(Attention(factors[0], factors[1], result, self.images))
            self._weights = None

    def _record(self, attention: Attention) -> None:
        if not self._in_pooler:
            self.attention[self.block] = attention
        elif not self._ignoring:
            self.pooling = self.pooling or attention

    def _enter_embedding(self, args: Args, kwargs: Kwargs) -> None:
        if any(map(live, operands(args, kwargs))):
            self.place, self._ignoring = "patch", False

    def _enter_block(self, index: int, args: Args, kwargs: Kwargs) -> None:
        self._ignoring = self.network.structure.runs_on_others and not any(map(live, operands(args, kwargs)))
        if self._ignoring:
            self.ignored_runs += 1
        else:
            self.block, self.place = index, "mlp"
            # The arguments are copied, because a block may write its result into the list that it was given.
            self.calls.append(BlockCall(*with_stream_in(args, kwargs, stream_in(args, kwargs))))

    def _leave_block(self, output: Any) -> None:
        if not self._ignoring:
            self.outputs.append(stream_out(output))
            self.block_result = result_form(output)

    def _leave_attention(self, output: Any) -> None:
        self.attention_result = result_form(output)
        self._move_to("mlp")

    def _move_to(self, place: Place, *_: Any) -> None:
        if not self._ignoring:
            self.place = place

    def _pool(self, running: bool, *_: Any) -> None:
        self._in_pooler = running

    def _enter_module(self, is_junction: bool, *_: Any) -> None:
        self._running.append(is_junction)

    def _leave_module(self, _: Any) -> None:
        self._running.pop()


def _called_children(module: nn.Module) -> Iterator[nn.Module]:
    """Its children, and those of containers, whose members it may call itself."""
    for child in module.children():
        yield child
        if isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            yield from _called_children(child)
