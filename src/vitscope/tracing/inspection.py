"""Finding a network's `Structure` by running it on noise. Every assumption is checked."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError, first_line
from vitscope.tracing import forward
from vitscope.tracing.calling import Call, Output, Task, library
from vitscope.tracing.endings import last_operations
from vitscope.tracing.hooks import Finished, Hooks, differentiable, evaluating, stream_in, with_stream_in
from vitscope.tracing.modes import Watcher, live, operands
from vitscope.tracing.network import Network, fixed_noise
from vitscope.tracing.parts import Parts, discovered_parts, patch_size, registered_parts
from vitscope.tracing.recording import Depths, Recording
from vitscope.tracing.structure import Pooling, Structure
from vitscope.tracing.token_layout import with_token_layout
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import with_replaced_forwards

# A model without patches gets cells: about this many along the shorter side, of at most this many pixels.
CELLS, LARGEST_CELL = 14, 32


class _TracedPass(NamedTuple):
    pixels: Tensor
    trace: Trace
    output: Output
    first_attention: Tensor | None  # what the first block's attention module returned


def find_structure(module: nn.Module, call: Call, preprocess: Preprocess, name: str) -> Structure:
    """Take the network's parts from its registered family if that fits, and otherwise from a recorded pass."""
    inspector = _Inspector(module, call, preprocess, name)
    with differentiable(), evaluating(module):
        parts = registered_parts(module)
        structure = (parts and inspector.inspect(parts)) or inspector.inspect(inspector.find_parts())
    if structure is None:
        raise InputError(f"No residual addition was seen in {name}. Turn off gradient checkpointing inside it.")
    return structure


@dataclass(frozen=True)
class _Inspector:
    module: nn.Module
    call: Call
    preprocess: Preprocess
    name: str

    def find_parts(self) -> Parts:
        recording = Recording(self.module)
        pixels = fixed_noise((1, *self.preprocess.shape), next(self.module.parameters()))
        with Hooks() as hooks:
            recording.attach(hooks)
            self._first_call(pixels.requires_grad_(), recording)
        return discovered_parts(recording, self.name)

    def inspect(self, parts: Parts) -> Structure | None:
        """Measure the structure, since a wrapper may use its backbone in any way. Return None if `parts` do not fit."""
        patch = patch_size(self.module.get_submodule(parts.embedding), self.preprocess.channels)
        cell = min(max(round(min(self.preprocess.size) / CELLS), 1), LARGEST_CELL)
        structure = Structure(parts, patch or (cell, cell), runs_on_others=True)
        run = self._traced_pass(structure)
        if not live(run.output.values) or (run.trace.ignored_runs and len(run.trace.calls) < len(parts.blocks)):
            reason = "its forward cuts the gradient, with torch.no_grad() or .detach()"
            structure = replace(structure, runs_on_others=False).with_limit(reason, "gradient")
            run = self._traced_pass(structure, from_last_block=True)
            if not live(run.output.values) and run.trace.outputs:
                raise InputError(
                    f"No gradient reaches the last block of {self.name}. "
                    "Remove torch.no_grad() or .detach() from its forward, and make its head read the last block."
                )
        if len(run.trace.outputs) < len(parts.blocks) or not run.trace.additions_seen:
            return None
        structure = replace(structure, runs_on_others=bool(run.trace.ignored_runs), block_result=run.trace.block_result)
        structure = with_token_layout(self._network(structure), run.trace, run.pixels, has_patches=patch is not None)
        structure = _with_block_limits(self._network(structure), run)
        gradient, pooler_gradient = _head_gradients(run)
        structure = _with_outputs(structure, run, self.preprocess, reads_last_block=gradient is not None)
        structure = _with_pooling(structure, gradient, pooler_gradient)
        if not structure.why_not("read-out"):
            structure = structure.with_limit(_why_no_read_out(self._network(structure), run), "read-out")
        return structure if library(self.module) else _with_wrapper_checks(self._network(structure), run)

    def _network(self, structure: Structure) -> Network:
        return Network(self.module, self.call, structure, self.name, self.preprocess.shape)

    def _traced_pass(self, structure: Structure, from_last_block: bool = False) -> _TracedPass:
        def restart_gradient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return with_stream_in(args, kwargs, stream_in(args, kwargs).detach().requires_grad_().clone())

        network = self._network(structure)
        pixels, trace, attended = network.noise().requires_grad_(), Trace(network), list[Any]()
        trace.images = 1
        with Hooks() as hooks:
            if from_last_block:
                hooks.before(network.blocks[-1], restart_gradient)
            trace.attach(hooks)
            hooks.after(network.attentions[0], attended.append)
            output = self._first_call(pixels, trace)
        return _TracedPass(pixels, trace, output, next(filter(live, operands(tuple(attended), {})), None))

    def _first_call(self, pixels: Tensor, watcher: Watcher) -> Output:
        """While a model is being loaded, a failure most likely means that the input does not suit it."""
        try:
            with watcher:
                return self.call(self.module, pixels)
        except TypeError as error:
            raise InputError(
                f"{self.name} cannot be called on pixels alone ({first_line(error)}). "
                "Give its other arguments with --inputs, or as inputs=."
            ) from error
        except (AssertionError, RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, InputError | torch.OutOfMemoryError):
                raise
            raise forward.WrongShape.of(self.name, self.call, pixels, error) from error


def _with_block_limits(network: Network, run: _TracedPass) -> Structure:
    """Check the assumptions about the order of the tokens, the attention, and the blocks as modules."""
    structure = network.structure
    if structure.token_order is not None:
        structure = structure.with_limit("its tokens do not end with one for each patch, in row order", "order")
    if not structure.why_not("attention"):
        structure = structure.with_limit(_why_no_attention(network, run.trace), "attention")
    if not structure.why_not("attention"):
        structure = structure.with_limit(_why_no_projection(network, run), "projection")
    if structure.tokens_first:
        structure = structure.with_limit("its blocks take (tokens, images, width), as with batch_first=False", "order")
    return structure.with_limit(_why_no_modules(network, run.trace), "modules", "read-out")


def _why_no_attention(network: Network, trace: Trace) -> str | None:
    if network.structure.family.windowed:
        return "it attends in Swin windows, and merges its tokens"
    count = network.structure.tokens_of(trace.inputs[0]).shape[1]
    records = list(trace.attention.values())
    if len(records) < len(network.blocks):
        return "its attention is not a softmax over keys"
    if any(record.values.shape[-2] != count or record.output.shape != record.values.shape for record in records):
        return "its attention does not connect every token to every token"
    first = records[0]
    if isinstance(first.source, Tensor):
        fits = first.source.shape == (*first.values.shape[:-1], count)
        if not (fits and network.agree(first.source @ first.values, first.output)):
            return "its attention weights have an unusual layout"
    return None


def _why_no_projection(network: Network, run: _TracedPass) -> str | None:
    projection = network.projection(0)
    if network.structure.parts.has_record or run.first_attention is None:
        return None if projection else "its Family names no attention projection"
    record = run.trace.attention[0]
    with suppress(RuntimeError, TypeError), torch.no_grad():
        mixed = record.by_head(record.output).transpose(1, 2).flatten(2)
        for layer in projection:
            mixed = layer(mixed)
        all_have_one = all(len(network.projection(block)) == len(projection) for block in range(len(network.blocks)))
        if all_have_one and network.agree(mixed, network.structure.by_image(run.first_attention)):
            return None
    return "its attention does more than project the mixed values"


def _why_no_modules(network: Network, trace: Trace) -> str | None:
    if network.last_branch:
        return "its residual additions lie outside its blocks, so no module returns the residual stream"
    if len(trace.calls) > len(network.blocks) or trace.ignored_runs:
        return "its blocks run more than once"
    return None


def _with_outputs(structure: Structure, run: _TracedPass, preprocess: Preprocess, reads_last_block: bool) -> Structure:
    """Find out what the outputs are: class scores, probabilities, a map, detections, features or tokens."""
    values, last = run.output.values, run.trace.outputs[-1]
    depth = Depths()
    has_no_weights = reads_last_block and depth(values.grad_fn) == depth(last.grad_fn)
    is_stream = has_no_weights and values.shape[-1] % last.shape[-1] == 0
    task: Task = "tokens" if is_stream and values.ndim == 3 else run.output.task
    height, width = preprocess.size
    if task in ("segmentation", "depth") and abs(values.shape[-1] * height / width - values.shape[-2]) > 1:
        task = "classes"  # its last axes do not have the image's shape, so only a function can be a target
    is_unit = values.ndim == 2 and values.min() < 0 and values.shape[1] > 1 and abs(values.float().norm() - 1) < 1e-5
    count = {"segmentation": values.shape[1], "detection": values.shape[-1], "depth": 1}.get(task, values[0].numel())
    ending = set(last_operations(values).values())
    # The logits of a linear layer, which autograd calls Addmm, can look like probabilities by chance.
    is_probability = task == "classes" and "Addmm" not in ending and values.min() >= 0 and values.max() <= 1
    return replace(
        structure,
        task=task,
        num_outputs=count,
        headless=run.output.is_features or bool(is_unit) or (is_stream and values.ndim in (2, 3)),
        ends_in_softmax=bool(is_probability and count > 1 and abs(values.float().sum() - 1) < 1e-2),
        ends_in_sigmoid=bool(is_probability and ending == {"Sigmoid"}),
    )


def _head_gradients(run: _TracedPass) -> tuple[Tensor | None, Tensor | None]:
    """The outputs' gradient at the last block and at the attention pooler. None where the head does not read one.

    A pooler may run and yet go unread, as in SiglipForImageClassification.
    """
    values, trace = run.output.values, run.trace
    watched = [trace.outputs[-1], *([trace.pooling.output] if trace.pooling else [])]
    mixture = fixed_noise(values.shape, values)
    gradients = torch.autograd.grad(values, watched, mixture, retain_graph=True, allow_unused=True)
    return gradients[0], gradients[1] if trace.pooling else None


def _with_pooling(structure: Structure, gradient: Tensor | None, pooler_gradient: Tensor | None) -> Structure:
    """Find out which tokens of the last block the head reads."""
    read = torch.zeros(0, dtype=torch.bool)
    if gradient is None:
        structure = structure.with_limit("its head does not read its last block", "attention", "read-out")
    elif not structure.why_not("grid"):
        read = structure.tokens_of(gradient)[0].ne(0).any(-1).cpu()
    # A head that starts at zero, as torchvision's does, seems to read nothing. Then no token is skipped.
    read_tokens = int(read.nonzero().max()) + 1 if read.any() else len(read)
    order = structure.token_order
    read_patches = read[structure.num_prefix_tokens :] if order is None else read[order]
    pooling: Pooling = "class" if read.any() and not read_patches.any() else "mean"
    if pooler_gradient is not None:
        pooling = "attention"
    reads_leading_tokens = pooling == "class" and read_tokens <= structure.num_prefix_tokens
    if order is not None and pooling != "mean" and not reads_leading_tokens:
        structure = structure.with_limit("its head reads tokens other than the first", "attention")
    skips_tokens = pooling == "class" and structure.parts.has_record and not structure.why_not("order", "modules")
    unread = tuple((~read[: structure.num_prefix_tokens]).nonzero()[:, 0].tolist()) if read.any() else ()
    return replace(structure, pooling=pooling, read_tokens=read_tokens, unread_prefix=unread, skips_tokens=skips_tokens)


def _why_no_read_out(network: Network, run: _TracedPass) -> str | None:
    if reason := network.structure.why_not("grid", "order"):
        return reason
    if any(sum(map(live, operands(*call))) > 1 for call in run.trace.calls):
        return "its blocks pass on more than their tokens"
    with suppress(RuntimeError, ValueError, TypeError, IndexError), torch.no_grad():
        outputs = forward.from_tokens(network, run.trace.outputs[-1].detach(), run.pixels.shape)
        if network.agree(outputs, run.output.values):
            return None
    return "its head reads more than its last block"


@torch.no_grad()
def _with_wrapper_checks(network: Network, run: _TracedPass) -> Structure:
    """A user's own code may keep references to its blocks, reach inside the last one, or take one image at a time."""
    pixels, expected = run.pixels.detach(), run.output.values.detach()
    network = network.with_structure(copy_runs_own_blocks=_copy_runs_own_blocks(network, pixels))
    if network.structure.skips_tokens:
        network = network.with_structure(skips_tokens=network.agree(forward.from_pixels(network, pixels), expected))
    pair = torch.cat([pixels, -pixels])
    try:
        if network.structure.why_not("read-out"):
            outputs = forward.from_pixels(network, pair)
        else:
            tokens = run.trace.outputs[-1]
            outputs = forward.from_tokens(network, torch.cat([tokens, tokens.flip(-1)]), pair.shape)
        takes_batches = len(outputs) == 2 and network.agree(outputs[:1], expected)
    except (RuntimeError, ValueError, AssertionError, IndexError):
        takes_batches = False
    return replace(network.structure, takes_batches=takes_batches)


def _copy_runs_own_blocks(network: Network, pixels: Tensor) -> bool:
    def stop(*_: Any, **__: Any) -> None:
        raise Finished

    twin = replace(network, module=with_replaced_forwards(network.module, {network.blocks[0]: stop}))
    try:
        forward.from_pixels(twin, pixels)
    except Finished:
        return True
    return False
