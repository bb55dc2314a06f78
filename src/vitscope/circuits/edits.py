"""A model with some features held at baseline or steered, and its folder.

x' = x + s·Σ_u (scale_u − 1)·(z − z̄)[u]·W_dec[u]

The rest of x, the autoencoder's error included, passes untouched. The user's own network is not changed: the edited
one is a twin that shares its weights.
"""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor, nn

from vitscope.circuits.nodes import baseline_for, check_tokens
from vitscope.data.files import check_version, read_json, read_tensors, remove_other_tensors, write_json, write_tensors
from vitscope.data.journal import digest
from vitscope.errors import InputError
from vitscope.features import sparse
from vitscope.features.autoencoder import EPSILON, standardise
from vitscope.features.collection import Features
from vitscope.features.ids import FeatureId
from vitscope.features.owner import Owner
from vitscope.models.hooks import stream_out, with_stream_out
from vitscope.models.model import Model
from vitscope.models.twins import rewired, with_parts

FORMAT_VERSION = 1
CONFIG = "edit.json"


class Edit(nn.Module):
    """For one block's output. It holds the whole encoder, since a feature fires only if it is among the top k.

    Its gradient holds s and that choice constant.
    """

    encoder: Tensor
    bias: Tensor
    numbers: Tensor
    directions: Tensor  # the decoder's rows, times scale − 1
    baseline: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], k: int | None, standardises: bool, read_tokens: int) -> None:
        super().__init__()
        for name in ("encoder", "bias", "numbers", "directions", "baseline"):
            self.register_buffer(name, tensors[name].detach().contiguous())
        self.k, self.standardises, self.read_tokens = k, standardises, read_tokens

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(1, -2).to(self.encoder.dtype)
        if rows.shape[1] != self.read_tokens:  # the class gate runs a block on its class token alone
            check_tokens(len(self.baseline), rows.shape[1])
        tokens, std = rows, rows.new_ones(())
        if self.standardises:
            std = standardise(rows.detach()).std
            tokens = (rows - rows.mean(-1, keepdim=True)) / (std + EPSILON)
        with torch.no_grad():
            codes = sparse.encode(tokens.detach().flatten(0, 1), self.encoder, self.bias, self.k)
            fires = codes.dense()[:, self.numbers].view(*rows.shape[:2], -1) > 0
        z = F.linear(tokens, self.encoder[self.numbers], self.bias[self.numbers]) * fires
        return x + (std * F.linear(z - self.baseline[: rows.shape[1]], self.directions.T)).to(x.dtype).view(x.shape)


def make_edits(features: Features, model: Model, scales: Mapping[FeatureId, float]) -> dict[int, Edit]:
    edits = {}
    for layer in sorted({feature.layer for feature in scales}):
        coder, own = features[layer], {f.number: scale for f, scale in scales.items() if f.layer == layer}
        numbers = torch.tensor(list(own), device=coder.decoder.device)
        tensors = {
            "encoder": coder.encoder, "bias": coder.bias, "numbers": numbers,
            "baseline": baseline_for(coder).codes[:, numbers],
            "directions": coder.decoder[numbers] * (coder.decoder.new_tensor(list(own.values()))[:, None] - 1),
        }  # fmt: skip
        edits[layer] = Edit(tensors, coder.k, coder.standardises, model.read_tokens)
    return edits


def with_edits(model: Model, edits: Mapping[int, Edit]) -> Model:
    blocks = {}
    for layer, edit in edits.items():
        block: Any = model.blocks[layer]
        earlier = list(getattr(block, "feature_edits", ()))
        twin = copy.copy(block) if earlier else rewired(block, _edited)
        twin._modules = {**block._modules, "feature_edits": nn.Sequential(*earlier, edit.to(model.device)).eval()}
        blocks[block] = twin
    changes = (value for layer, e in sorted(edits.items()) for value in (layer, e.directions, e.baseline))
    return with_parts(model, blocks, digest(model.key, *changes), "edited")


def _edited(forward: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
    output = forward(block, *args, **kwargs)
    return with_stream_out(output, block.feature_edits(stream_out(output)))


def save_edits(folder: Path, owner: Owner, edits: Mapping[int, Edit], scales: Mapping[FeatureId, float]) -> None:
    """The tensors' file is named for its contents and the index is written last, so an older edit stays whole."""
    content = save({f"{layer}.{k}": v.cpu() for layer, edit in edits.items() for k, v in edit.state_dict().items()})
    name = write_tensors(folder, "edit", content)
    layers = {
        layer: {"k": e.k, "standardises": e.standardises, "read_tokens": e.read_tokens} for layer, e in edits.items()
    }
    scaled = {str(feature): scale for feature, scale in scales.items()}
    write_json(
        folder / CONFIG,
        {"format_version": FORMAT_VERSION, "model": owner.to_json(), "scales": scaled, "file": name, "layers": layers},
    )
    remove_other_tensors(folder, "edit", name)


def read_edits(folder: Path) -> tuple[Owner, dict[int, Edit]]:
    index = read_json(folder / CONFIG)
    check_version(index, FORMAT_VERSION, folder / CONFIG)
    try:
        tensors, edits = load(read_tensors(folder, index["file"], "run vitscope edit again")), {}
        for layer, settings in index["layers"].items():
            own = {name.split(".")[1]: tensor for name, tensor in tensors.items() if name.startswith(f"{layer}.")}
            edits[int(layer)] = Edit(own, **settings)
        return Owner.from_json(index["model"]), edits
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{folder / CONFIG} is incomplete ({error!r}). Restore it, or run vitscope edit again."
        ) from error
