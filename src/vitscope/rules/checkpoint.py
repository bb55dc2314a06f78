"""Gradient checkpointing under the rules, for several targets at once.

1. The forward pass cuts the graph after every block, so only the blocks' inputs stay in memory.
2. Going backwards, each block runs once more under a fresh trace, and serves every target before it is dropped.

torch's own checkpointing would run each block again for each target, and outside the rules.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vitscope.tracing.hooks import Hooks, evaluating, stream_out, with_stream_in, with_stream_out
from vitscope.tracing.trace import Trace


class Checkpoints:
    """Attach it during the pass that `trace` records. `fresh` makes another trace of the same kind."""

    def __init__(self, trace: Trace, fresh: Callable[[], Trace], inspect: Callable[[Tensor], None]) -> None:
        self.trace, self.fresh, self.inspect = trace, fresh, inspect
        self.blocks = [*trace.network.blocks, *trace.network.language_blocks]
        self.cuts: list[Tensor] = []

    def attach(self, hooks: Hooks) -> None:
        for block in self.blocks:
            hooks.after(block, self._cut, first=True)

    def gradients(self, scores: Sequence[Tensor], source: Tensor, watched: Sequence[int]) -> list[list[Tensor]]:
        """For each score: its gradient at `source`, then at the input of each watched block."""
        leaves = [source, *self.cuts]
        waiting: list[dict[int, Tensor]] = [{} for _ in scores]
        at_blocks: list[dict[int, Tensor]] = [{} for _ in scores]

        def push(root: Tensor, gradient: Tensor | None, pending: dict[int, Tensor]) -> None:
            # Not only the previous block: Qwen3-VL and LLaVA read the tower at several depths.
            parts = torch.autograd.grad(root, leaves, gradient, retain_graph=True, allow_unused=True)
            for position, part in enumerate(parts):
                if part is not None:
                    pending[position] = pending[position] + part if position in pending else part

        for score, pending in zip(scores, waiting, strict=True):
            push(score, None, pending)
        inputs = self.trace.inputs
        for index in reversed(range(len(self.blocks))):
            if index + 1 not in waiting[0]:
                continue  # a block whose output is never read
            tokens = inputs[index].detach().requires_grad_()
            output = self._again(index, tokens)
            for pending, kept in zip(waiting, at_blocks, strict=True):
                (gradient,) = torch.autograd.grad(output, tokens, pending.pop(index + 1), retain_graph=True)
                push(inputs[index], gradient, pending)
                if index in watched:
                    kept[index] = gradient
            del output
        return [
            [pending[0], *(kept[index] for index in watched)] for pending, kept in zip(waiting, at_blocks, strict=True)
        ]

    def _cut(self, output: Any) -> Any:
        tokens = stream_out(output)
        self.inspect(tokens)
        self.cuts.append(tokens.new_zeros(()).expand_as(tokens).requires_grad_())  # it takes no memory
        return with_stream_out(output, tokens.detach() + self.cuts[-1])

    def _again(self, index: int, tokens: Tensor) -> Tensor:
        args, kwargs = with_stream_in(*self.trace.calls[index], tokens)
        trace = self.fresh()
        with Hooks() as hooks, evaluating(self.blocks[index]):
            trace.attach(hooks)
            with trace:
                return stream_out(self.blocks[index](*args, **kwargs))
