"""Running a `Network`: from the pixels, from one block's tokens, or only as far as some blocks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError, first_line
from vitscope.tracing.calling import Call
from vitscope.tracing.families import part
from vitscope.tracing.geometry import patch_grid
from vitscope.tracing.hooks import Finished, Hooks, evaluating, stream_in, stream_out, with_stream_in, with_stream_out
from vitscope.tracing.network import Network
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import with_replaced_forwards


class WrongShape(InputError):
    """The network does not run on pixels of this shape."""

    @classmethod
    def of(cls, name: str, call: Call, pixels: Tensor, error: Exception) -> "WrongShape":
        frames = [call.frames] if call.frames else []
        sides = "×".join(map(str, [*frames, pixels.shape[-2] // max(call.frames, 1), pixels.shape[-1]]))
        return cls(
            f"{name} does not run on a {sides} input ({first_line(error)}). "
            "Use the size it was built for (--image-size), and its --in-channels or --frames."
        )


def from_pixels(network: Network, pixels: Tensor, trace: Trace | None = None, all_tokens: bool = False) -> Tensor:
    """The outputs. Unless `all_tokens` is set, the last block skips the tokens that the head never reads."""
    if len(pixels) > 1 and not network.structure.takes_batches:
        return torch.cat([from_pixels(network, image, trace, all_tokens) for image in pixels.split(1)])
    with Hooks() as hooks:
        if network.structure.skips_tokens and not all_tokens:
            skip_unread_tokens(network, hooks)
        return _run(network, network.module, pixels, trace, hooks)


def from_tokens(
    network: Network, tokens: Tensor, size: Sequence[int] | Tensor, trace: Trace | None = None, after: int = -1
) -> Tensor:
    """The outputs if block `after` had returned `tokens` for an input of `size`. Only the later blocks are run.

    If the head also reads earlier blocks, give the image in place of its size, and the whole network is run.
    """
    if len(tokens) > 1 and not network.structure.takes_batches:
        return torch.cat([from_tokens(network, row, size, trace, after) for row in tokens.split(1)])
    structure, embedding = network.structure, network.embedding

    def skip(*args: Any, **kwargs: Any) -> Any:
        return with_stream_out(structure.block_result, stream_in(args, kwargs))

    def put_tokens(output: Any) -> Any:
        return with_stream_out(output, tokens.to(network.dtype).reshape(stream_out(output).shape))

    earlier_blocks = network.blocks[: after % len(network.blocks) + 1]
    stubs: dict[nn.Module, Callable[..., Any]] = dict.fromkeys(earlier_blocks, skip)
    sides = (size.shape if isinstance(size, Tensor) else size)[-2:]
    pixels = torch.zeros((), dtype=network.dtype, device=network.device)
    if isinstance(size, Tensor) and "read-out" in structure.limits:
        pixels, stubs = size, {}
    elif isinstance(embedding, nn.Conv2d) and not structure.family.windowed:
        stubs[embedding] = partial(_blank_patches, embedding)
    pixels = pixels.expand(len(tokens), network.input_shape[0], *sides)
    with Hooks() as hooks:
        # Unlike a stub, a hook also reaches a block that a wrapper calls through a saved reference.
        # It comes first, so that hooks which collect hidden states see these tokens.
        hooks.after(network.blocks[after], put_tokens, first=True)
        return _run(network, with_replaced_forwards(network.module, stubs), pixels, trace, hooks)


def hidden_states(network: Network, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
    """The output of each of these blocks, as (images, tokens, width). No later block is run."""
    states: dict[int, Tensor] = {}

    def keep(layer: int, output: Any) -> None:
        states[layer] = network.structure.tokens_of(stream_out(output)).clone()  # it may change in place later
        if layer == max(layers):
            raise Finished

    with Hooks() as hooks, torch.no_grad(), suppress(Finished):
        for layer in layers:
            hooks.after(network.blocks[layer], partial(keep, layer))
        _call(network, network.module, pixels, None)
    return states


def apply_token_head(head: Callable[[Tensor], Tensor], tokens: Tensor, trace: Trace | None) -> Tensor:
    """Apply a head to the last block's tokens, under the same trace as the blocks."""
    if trace:
        trace.place = "head"
    with trace or nullcontext():
        return head(tokens)


def _run(network: Network, module: nn.Module, pixels: Tensor, trace: Trace | None, hooks: Hooks) -> Tensor:
    """`module` is the network's own, or a shallow copy of it in which some parts are skipped."""
    if trace:
        trace.attach(hooks)
    if network.token_head is None:
        return _call(network, module, pixels, trace)
    last_tokens = []

    def finish(output: Any) -> None:
        last_tokens.append(stream_out(output))
        raise Finished

    hooks.after(network.blocks[-1], finish)  # after the trace's own hook
    try:
        _call(network, module, pixels, trace)
    except Finished:
        if not last_tokens:  # another hook has stopped the pass earlier
            raise
    return apply_token_head(network.token_head, last_tokens[0], trace)


def _call(network: Network, module: nn.Module, pixels: Tensor, trace: Trace | None) -> Tensor:
    pixels = pixels.to(network.device, network.dtype)
    if trace:
        trace.images = len(pixels)
    try:
        with evaluating(network.module), trace or nullcontext():
            outputs = network.call(module, pixels).values.float()
            return outputs if network.head is None else network.head(outputs)
    except (AssertionError, RuntimeError, ValueError) as error:
        if isinstance(error, InputError | torch.OutOfMemoryError) or pixels.shape[1:] == network.input_shape:
            raise
        raise WrongShape.of(network.name, network.call, pixels, error) from error


def _blank_patches(embedding: nn.Conv2d, pixels: Tensor) -> Tensor:
    grid = patch_grid(pixels.shape, (embedding.stride[0], embedding.stride[1]))
    return pixels.new_zeros(len(pixels), embedding.out_channels, *grid)


def skip_unread_tokens(network: Network, hooks: Hooks) -> None:
    """Run the last block's projection and MLP only on the tokens that the head reads."""
    block, family, read_tokens = network.blocks[-1], network.structure.family, network.structure.read_tokens
    paths = [family.mlp, *(f"{family.attention}.{name}" for name in family.projection[-1:])]
    dropped = 0

    def cut(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal dropped
        tokens = stream_in(args, kwargs)
        dropped = tokens.shape[1] - read_tokens
        return with_stream_in(args, kwargs, tokens[:, :read_tokens])

    for module in [layer for path in paths if (layer := part(block, path)) is not None]:
        hooks.before(module, cut)
        hooks.after(module, lambda output: F.pad(output, (0, 0, 0, dropped)))
