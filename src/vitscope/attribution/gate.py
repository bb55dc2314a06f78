"""The class gate: how much would the target gain, at each depth, if the read-out attended more to a patch?

Let s_l be the target, read out by the model's own head from the tokens after block l. The gate of patch j at that
depth is the derivative of s_l with respect to the weight with which j is pooled. That weight is

    class token:        the class token's attention to j in block l;
    attention pooling:  the pooler's attention to j;
    mean pooling:       j's share of the mean.

None of the three needs an attention matrix, or a backward pass over all tokens of a block.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vitscope.attribution.base import Pass, Request, gradients, min_max, token_relevance
from vitscope.models.model import Model
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import CP_LRP
from vitscope.targets.resolving import Targets
from vitscope.tracing.hooks import evaluating, stream_out, with_stream_in, with_stream_out
from vitscope.tracing.structure import Need
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import with_replaced_forwards


def why_no_gate(model: Model) -> str | None:
    needs: list[Need] = ["attention", "projection"] if model.pooling == "class" else []
    return model.structure.why_not("grid", "order", "read-out", *needs)


def readable_blocks(trace: Trace) -> list[int]:
    """The blocks whose output the head can read: all of them, or Swin's last stage."""
    return [index for index, tokens in enumerate(trace.outputs) if tokens.shape == trace.outputs[-1].shape]


def pooling_gradients(
    model: Model, trace: Trace, targets: Targets, size: Sequence[int], blocks: Sequence[int]
) -> Tensor:
    """∂s_l/∂(pooling weight) from a finished pass, as (blocks, images, heads, tokens)."""
    if model.pooling == "class":
        return _class_token(model, trace, targets, size, blocks)
    if len(blocks) > 1 and not model.structure.takes_batches:
        return torch.cat([pooling_gradients(model, trace, targets, size, [index]) for index in blocks])
    tokens = torch.cat([trace.outputs[index].detach() for index in blocks]).requires_grad_()
    if model.pooling == "attention":
        head = Trace(model.network)
        scores = targets(model.read_out(tokens, size, head))
        assert head.pooling is not None
        (gradient,) = gradients(scores, [head.pooling.output])
        result = head.pooling.weight_gradient(gradient).mean(2)
    else:
        # With norms held constant, a token's relevance is the derivative for its weight, whether the head
        # normalises before the mean or after it.
        (gradient,) = gradients(targets(model.read_out(tokens, size, Rules(model, CP_LRP))), [tokens])
        result = token_relevance(tokens, gradient)[:, None]
    return result.unflatten(0, (len(blocks), -1))


def class_gate(request: Request) -> Tensor:
    """The plain gate, (images, rows, columns): positive parts, averaged over heads, summed over depth, in [0, 1]."""
    trace = Trace(request.model.network)
    run = Pass(request, trace)
    by_head = pooling_gradients(request.model, trace, run.targets, request.pixels.shape, readable_blocks(trace))
    return min_max(request.model.on_grid(by_head.relu().mean(2).sum(0), request.pixels.shape))


def _class_token(model: Model, trace: Trace, targets: Targets, size: Sequence[int], blocks: Sequence[int]) -> Tensor:
    records = [trace.attention[index] for index in blocks]
    read_tokens = model.structure.read_tokens
    mixed = [record.by_head(record.output.detach())[:, :, :read_tokens].clone().requires_grad_() for record in records]
    with evaluating(model.module):
        read = torch.cat([_finish_block(trace, index, heads) for index, heads in zip(blocks, mixed, strict=True)])
    unread = read.new_zeros(len(read), trace.outputs[-1].shape[1] - read_tokens, read.shape[2])
    at_heads = gradients(targets(model.read_out(torch.cat([read, unread], dim=1), size)), mixed)
    return torch.stack([record.weight_gradient(g).mean(2) for record, g in zip(records, at_heads, strict=True)])


def _finish_block(trace: Trace, index: int, heads: Tensor) -> Tensor:
    """Run a block on its class token alone, from the point where attention has mixed the values."""
    network = trace.network
    block = network.blocks[index]

    def project(*_: Any, **__: Any) -> Any:
        merged = heads.transpose(1, 2).flatten(2)
        for layer in network.projection(index):
            merged = layer(merged)
        return with_stream_out(trace.attention_result, merged)

    args, kwargs = with_stream_in(*trace.calls[index], trace.inputs[index].detach()[:, : network.structure.read_tokens])
    return stream_out(with_replaced_forwards(block, {network.attentions[index]: project})(*args, **kwargs))
