"""Methods that read relevance off one backward pass under changed rules."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.attribution.base import Attribution, Pass, Request, times_input, token_relevance
from vitscope.errors import InputError
from vitscope.rules.audit import audit, claim_first_audit
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import LRP, RESLRP
from vitscope.rules.variants import Bias, LibraRules
from vitscope.tracing.endings import bypass_final_activation


def ruled_pass(request: Request, rules: Rules, all_tokens: bool = False) -> Pass:
    """A forward pass under `rules`. It raises or warns if parts of the model bypassed them."""
    model = request.model
    run = Pass(request, rules, all_tokens)
    if not rules.residual_count:
        raise InputError(
            f"No residual addition was seen in the blocks of {model.name}. "
            "Turn off checkpointing, compilation and no_grad inside it."
        )
    if model.structure.task == "classes":
        bypass_final_activation(run.outputs)
    if rules.recipe.norm and rules.recipe.attention != "plain" and claim_first_audit(model):
        audit(model.name, run.outputs)
    return run


def lrp(recipe: LRP, request: Request) -> Attribution:
    rules = Rules(request.model, recipe)
    return times_input(request, ruled_pass(request, rules), rules)


def reslrp_plus(request: Request) -> Attribution:
    """The mean over four inputs shifted diagonally by a quarter of a patch, which averages the patch grid away."""
    outputs = request.model.predict(request.pixels)
    request = replace(request, targets=request.targets.bind(outputs))
    down, right = (max(side // 4, 1) for side in request.model.structure.patch)
    maps, coverage = [], []
    for dy, dx in ((down, right), (down, -right), (-down, right), (-down, -right)):
        relevance = lrp(RESLRP, replace(request, pixels=_shift(request.pixels, dy, dx, "replicate"))).relevance
        maps.append(_shift(relevance, -dy, -dx, "constant"))
        coverage.append(_shift(torch.ones_like(relevance), -dy, -dx, "constant"))
    return Attribution(torch.stack(maps).sum(0) / torch.stack(coverage).sum(0), outputs)


def _shift(maps: Tensor, dy: int, dx: int, fill: str) -> Tensor:
    padded = F.pad(maps, (abs(dx), abs(dx), abs(dy), abs(dy)), mode=fill)
    top, left = abs(dy) - dy, abs(dx) - dx
    return padded[..., top : top + maps.shape[-2], left : left + maps.shape[-1]]


def libra_terms(request: Request) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The terms of FullGrad+ under LibraGrad.

    Returns:
        The relevance of each block's input, (blocks, images, tokens); that of the biases on tokens, (images, tokens);
        that of the biases after pooling, (images,); and the model's outputs.
    """
    rules = LibraRules(request.model)
    run = ruled_pass(request, rules, all_tokens=True)
    inputs = rules.inputs
    gradients = run.gradients([*inputs, *(bias.output for bias in rules.biases)])
    blocks = torch.stack([token_relevance(*pair) for pair in zip(inputs, gradients, strict=False)])
    _, images, tokens = blocks.shape
    on_tokens, pooled = torch.zeros_like(blocks[0]), blocks.new_zeros(images)
    for bias, gradient in zip(rules.biases, gradients[len(inputs) :], strict=True):
        relevance = _bias_relevance(bias, gradient, images)
        if relevance.shape[1] in (tokens, tokens - request.model.num_prefix_tokens):
            on_tokens[:, -relevance.shape[1] :] += relevance
        else:
            pooled += relevance.sum(1)
    return blocks, on_tokens, pooled, run.outputs


def libra_fullgrad_plus(request: Request) -> Attribution:
    blocks, biases, _, outputs = libra_terms(request)
    return request.from_tokens(blocks.sum(0) + biases, outputs)


def _bias_relevance(bias: Bias, gradient: Tensor, images: int) -> Tensor:
    relevance = (gradient * bias.value).sum(-1)
    return relevance.reshape(-1, images).T if bias.sequence_first else relevance.reshape(images, -1)
