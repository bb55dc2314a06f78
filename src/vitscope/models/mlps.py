"""Access to the blocks' MLPs: their inputs, their outputs, and how the outputs are added to the residual stream."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.tracing.families import part
from vitscope.tracing.hooks import Finished, Hooks, differentiable, stream_in, stream_out, with_stream_out
from vitscope.tracing.twins import replaced, rewired


def mlps_of(model: Model) -> list[nn.Module]:
    """Return the MLP of each block, or raise if the model cannot have a transcoder."""
    if model.structure.family.windowed:
        raise InputError(
            f"The width and the number of tokens of {model.name} change with depth, so the features of one block "
            "cannot predict a later block's MLP. Give a plain ViT, or use 'vitscope features train'."
        )
    mlps = [mlp for block in model.blocks if (mlp := part(block, model.structure.family.mlp)) is not None]
    if len(mlps) < len(model.blocks):
        raise InputError(f"The Family of {model.name} does not name the MLP of its blocks. Set mlp= in that Family.")
    return mlps


def watch_mlps(model: Model, hooks: Hooks, layers: Sequence[int]) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """Return two dicts, which a forward pass fills with each MLP's input and output, as (images, tokens, width)."""
    inputs: dict[int, Tensor] = {}
    outputs: dict[int, Tensor] = {}
    mlps = mlps_of(model)
    for layer in layers:
        hooks.before(mlps[layer], partial(lambda at, *call: inputs.update({at: stream_in(*call).clone()}), layer))
        hooks.after(mlps[layer], partial(lambda at, output: outputs.update({at: output.clone()}), layer))
    return inputs, outputs


def mlp_inputs(model: Model, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
    """Each MLP's input, as (images, tokens, width)."""
    return {layer: pair.chunk(2, dim=-1)[0] for layer, pair in mlp_pairs(model, pixels, layers).items()}


def mlp_pairs(model: Model, pixels: Tensor, layers: Sequence[int]) -> dict[int, Tensor]:
    """Each MLP's input and output, concatenated as (images, tokens, 2 × width)."""
    with Hooks() as hooks:
        inputs, outputs = watch_mlps(model, hooks, layers)
        model.hidden_states(pixels, [max(layers)])
    return {layer: torch.cat([inputs[layer], outputs[layer]], dim=-1) for layer in layers}


def mlp_gains(model: Model) -> list[Tensor]:
    """For each block, (width,): the factor on its MLP's output in the residual stream. It is LayerScale, or ones."""
    leaves: list[Tensor] = []
    gains: list[Tensor] = []

    def cut(output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    def measure(output: Any) -> Any:
        tokens = stream_out(output)
        signs = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0)).sign().to(tokens)
        gain = (signs * torch.autograd.grad(tokens, leaves[-1], signs)[0]).flatten(0, -2).float()
        if (gain - gain[0]).abs().max() > 1e-2 * gain.abs().max():
            raise InputError(
                f"The blocks of {model.name} do not simply add their MLP's output to the residual stream, as "
                "pre-norm blocks do. Use 'vitscope features train' for this model."
            )
        gains.append(gain[0])
        return with_stream_out(output, tokens.detach())

    with Hooks() as hooks, differentiable():
        for block, mlp in zip(model.blocks, mlps_of(model), strict=True):
            hooks.after(mlp, cut)
            hooks.after(block, measure)
        model(torch.zeros(1, *model.preprocess.shape), all_tokens=True)
    if len({len(gain) for gain in gains}) > 1:
        raise InputError(f"The width of {model.name} changes with depth. Use 'vitscope features train' instead.")
    return gains


def mlp_neurons(model: Model, width: int) -> list[Tensor]:
    """Each MLP's first linear layer, as (neurons, width + 1) with the bias last. It has 0 rows if there is none."""
    neurons = []
    for mlp in mlps_of(model):
        first = next(
            (layer for layer in mlp.modules() if isinstance(layer, nn.Linear) and layer.in_features == width), None
        )
        rows = F.pad(first.weight.detach().float(), (0, 1)) if first else torch.zeros(0, width + 1)
        if first and first.bias is not None:
            rows[:, -1] = first.bias.detach()
        neurons.append(rows.to(model.device))
    return neurons


def ending_at_mlp(model: Model, layer: int) -> Model:
    """Return a model in which this block returns its MLP's input, for an `InnerModel` to read."""
    block = rewired(model.blocks[layer], _up_to_mlp)
    vars(block)["mlp_path"], vars(block)["result_form"] = model.structure.family.mlp, model.structure.block_result
    module = replaced(model.module, {model.blocks[layer]: block})
    return model.derive(module=module, change=f"{model.provenance.change} mlp")


def _up_to_mlp(forward: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
    mlp_input = []

    def keep(*call: Any) -> None:
        mlp_input.append(stream_in(*call))
        raise Finished

    with Hooks() as hooks, suppress(Finished):
        hooks.before(block.get_submodule(block.mlp_path), keep)
        forward(block, *args, **kwargs)
    return with_stream_out(block.result_form, mlp_input[0])
