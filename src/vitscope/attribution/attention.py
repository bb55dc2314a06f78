"""Methods built from attention weights and their gradients.

The papers read the class token's row of the result. Two extensions are ours: with attention pooling the rows are
weighted by the pooler's attention, and with mean pooling they are averaged.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vitscope.attribution.base import Attribution, Pass, Request, gradients, min_max
from vitscope.attribution.gate import pooling_gradients
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.rules.variants import CheferRules
from vitscope.tracing.attention import Attention
from vitscope.tracing.trace import Trace
from vitscope.tracing.twins import in_float32

DISCARDED = 0.9  # the share of entries that gradient rollout zeroes


def rollout(request: Request) -> Attribution:
    """Abnar and Zuidema, arXiv 2005.00928."""
    trace = Trace(request.model.network)
    run = Pass(request, trace)
    maps = [record.weights().mean(1) for record in _records(trace)]
    return request.from_tokens(_roll(request.model, maps, normalise=True), run.outputs)


def grad_rollout(request: Request) -> Attribution:
    run, records, weight_gradients = _with_gradients(request)
    maps = [(g * record.weights()).mean(1).relu() for record, g in zip(records, weight_gradients, strict=True)]
    for index, weights in enumerate(maps):
        flat = weights.flatten(1)
        lowest = flat.topk(int(flat.shape[1] * DISCARDED), largest=False, sorted=False).indices
        maps[index] = flat.scatter(1, lowest, 0.0).view_as(weights)
    return request.from_tokens(_roll(request.model, maps, normalise=True), run.outputs)


def chefer_rollout(request: Request) -> Attribution:
    """Chefer, Gur and Wolf, arXiv 2103.15679, which takes the positive part in each head."""
    run, records, weight_gradients = _with_gradients(request)
    maps = [(g * record.weights()).relu().mean(1) for record, g in zip(records, weight_gradients, strict=True)]
    return request.from_tokens(_roll(request.model, maps, normalise=False), run.outputs)


def chefer_lrp(request: Request) -> Attribution:
    """Chefer, Gur and Wolf, arXiv 2012.09838.

    Its rules divide by sums that nearly cancel, and depend on their signs, so it always runs in float32.
    """
    model = request.model
    with torch.autocast(model.device.type, enabled=False):
        if model.dtype not in (torch.bfloat16, torch.float16):
            return _chefer_lrp(request)
        if not model.structure.copy_runs_own_blocks:
            raise InputError(f"chefer-lrp needs float32, and cannot convert {model.name}. Give --dtype float32.")
        outputs, exact = model.predict(request.pixels), model.derive(module=in_float32(model.module))
        return _chefer_lrp(replace(request, model=exact, targets=request.targets.bind(outputs)))._replace(
            outputs=outputs
        )


def _chefer_lrp(request: Request) -> Attribution:
    run, _, weight_gradients = _with_gradients(request)
    rules = CheferRules(request.model)
    second = Pass(request, rules)
    records = _records(rules)
    from_one = second.scores / second.scores.detach().where(second.scores != 0, 1.0)
    at_outputs = gradients(from_one, [record.output for record in records])
    maps = []
    for record, plain, ruled in zip(records, weight_gradients, at_outputs, strict=True):
        relevance = record.weights() * record.weight_gradient(ruled) / 2  # the values take the other half
        maps.append((plain * relevance).relu().mean(1))
    return request.from_tokens(_roll(request.model, maps, normalise=False), run.outputs)


def legrad(request: Request) -> Attribution:
    """Bousselham et al., arXiv 2404.03214, over all blocks."""
    model, size = request.model, request.pixels.shape
    trace = Trace(model.network)
    run = Pass(request, trace, all_tokens=True)
    if model.pooling == "attention":
        scores = pooling_gradients(model, trace, run.targets, size, range(len(model.blocks))).relu().mean(2).sum(0)
    else:
        by_block = []
        for record, tokens in zip(_records(trace), trace.outputs, strict=True):
            outputs = model.read_out(tokens.mean(1, keepdim=True).expand_as(tokens).contiguous(), size)
            (gradient,) = gradients(run.targets(outputs), [record.output], keep=True)
            by_block.append(record.weight_gradient(gradient).relu().mean((1, 2)))
        scores = torch.stack(by_block).sum(0)
    return request.from_cells(min_max(model.on_grid(scores, size)), run.outputs)


def _records(trace: Trace) -> list[Attention]:
    """Each block's attention, then the pooler's."""
    if len(trace.attention) != len(trace.network.blocks):
        raise InputError(
            f"The attention of {trace.network.name} is not computed by softmax and matmul, or by SDPA, so its weights "
            "cannot be read. Use an LRP method."
        )
    pooling = [trace.pooling] if trace.pooling and trace.network.structure.pooling == "attention" else []
    return [*trace.attention.values(), *pooling]


def _with_gradients(request: Request) -> tuple[Pass, list[Attention], list[Tensor]]:
    trace = Trace(request.model.network)
    run = Pass(request, trace)
    records = _records(trace)
    at_outputs = run.gradients([record.output for record in records])
    return run, records, [record.weight_gradient(g) for record, g in zip(records, at_outputs, strict=True)]


def _roll(model: Model, maps: Sequence[Tensor], normalise: bool) -> Tensor:
    """The read-out's row of the product of (I + map), later blocks on the left."""
    blocks, structure = maps[: len(model.blocks)], model.structure
    row = torch.zeros_like(blocks[0][:, :1])
    if structure.pooling == "attention":
        row[..., -maps[-1].shape[-1] :] = maps[-1].mean(1, keepdim=True)
    else:
        read = structure.read_among(row.shape[-1])
        row[..., read] = 1 / len(read)
    for weights in reversed(blocks):
        if normalise:
            row = row / (weights.sum(-1)[:, None] + 1)
        row = row + row @ weights
    return row[:, 0]
