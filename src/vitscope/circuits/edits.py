"""Editing a model by holding features at their baseline or scaling them, and storing the edit.

    x' = x + s·Σ_u (scale_u − 1)·(z − z̄)[u]·W_dec[u]

x is a block's output, s is each token's standard deviation, z are the features and z̄ is their baseline. The rest of x,
including the autoencoder's error, is untouched. The user's own network does not change: the edited network is a
shallow copy that shares its weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.circuits.nodes import baseline_for, check_tokens
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.features.autoencoder import EPSILON, standardise
from vitscope.features.collection import Features
from vitscope.models.heads import Weights, linear_head, with_weights
from vitscope.models.model import Model
from vitscope.models.passes import collect
from vitscope.models.provenance import Provenance, StoredModel
from vitscope.models.refit import RefitSettings, balanced, refit
from vitscope.runs.artefacts import Artefact, TensorFile
from vitscope.runs.keys import digest
from vitscope.runs.run import Run
from vitscope.runs.stored_json import Json, Stored
from vitscope.sparse import topk
from vitscope.sparse.ids import FeatureId
from vitscope.targets.labels import classes_of
from vitscope.tracing.hooks import stream_out, with_stream_out
from vitscope.tracing.twins import replaced, rewired, twin_of


class EditedLayer(Stored):
    k: int | None
    standardises: bool
    read_tokens: int


class EditIndex(TensorFile):
    model: StoredModel
    layers: dict[int, EditedLayer]
    head: TensorFile | None


def _from_format_1(index: Json) -> Json:
    """Format 1 has no refitted head."""
    return index | {"head": None}


EDIT = Artefact("edit.json", "edit", EditIndex, (_from_format_1,))
REFIT = RefitSettings(kept=1.0, pair_weight=0.0, penalty=0.01)


class Edit(nn.Module):
    """Edits one block's output. It holds the whole encoder, since a feature fires only if it is among the top k.

    Its gradient treats s and the choice of the top k as constants.
    """

    encoder: Tensor
    bias: Tensor
    numbers: Tensor
    directions: Tensor  # the decoder's rows, times scale − 1
    baseline: Tensor
    threshold: Tensor | None  # of a JumpReLU autoencoder

    def __init__(self, tensors: Mapping[str, Tensor], k: int | None, standardises: bool, read_tokens: int) -> None:
        super().__init__()
        for name in ("encoder", "bias", "numbers", "directions", "baseline"):
            self.register_buffer(name, tensors[name].detach().contiguous())
        self.register_buffer("threshold", tensors["threshold"].detach() if "threshold" in tensors else None)
        self.k, self.standardises, self.read_tokens = k, standardises, read_tokens

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(1, -2).to(self.encoder.dtype)
        if rows.shape[1] != self.read_tokens:  # the class gate runs a block on its class token alone
            check_tokens(len(self.baseline), rows.shape[1])
        tokens, std = rows, rows.new_ones(())
        if self.standardises:
            std = standardise(rows.detach()).std
            tokens = (rows - rows.mean(-1, keepdim=True)) / (std + EPSILON)
        z = F.linear(tokens, self.encoder[self.numbers], self.bias[self.numbers]) * self._fires(tokens.detach())
        return x + (std * F.linear(z - self.baseline[: rows.shape[1]], self.directions.T)).to(x.dtype).view(x.shape)

    @torch.no_grad()
    def _fires(self, tokens: Tensor) -> Tensor:
        """Return whether each edited feature is active on each token."""
        bias = self.bias if self.threshold is None else self.bias - self.threshold
        if torch.jit.is_tracing():  # the sparse coder's loop over rows would fix a trace's batch size
            scores = F.linear(tokens, self.encoder, bias)
            edited = scores[..., self.numbers]
            return (edited > 0) & (edited >= scores.topk(self.k).values[..., -1:]) if self.k else edited > 0
        codes = topk.encode(tokens.flatten(0, 1), self.encoder, bias, self.k)
        return codes.dense()[:, self.numbers].view(*tokens.shape[:2], -1) > 0


def make_edits(features: Features, model: Model, scales: Mapping[FeatureId, float]) -> dict[int, Edit]:
    edits = {}
    for layer in sorted({feature.layer for feature in scales}):
        coder = features[layer]
        factors = {feature.number: scale for feature, scale in scales.items() if feature.layer == layer}
        numbers = torch.tensor(list(factors), device=coder.decoder.device)
        tensors = {
            "encoder": coder.encoder,
            "bias": coder.bias,
            "numbers": numbers,
            "baseline": baseline_for(coder).codes[:, numbers],
            "directions": coder.decoder[numbers] * (coder.decoder.new_tensor(list(factors.values()))[:, None] - 1),
        }
        if coder.threshold is not None:
            tensors["threshold"] = coder.threshold
        edits[layer] = Edit(tensors, coder.k, coder.standardises, model.structure.read_tokens)
    return edits


def with_edits(model: Model, edits: Mapping[int, Edit]) -> Model:
    """Return a model whose blocks apply these edits, after any that they already apply."""
    blocks = {}
    for layer, edit in edits.items():
        block: Any = model.blocks[layer]
        earlier = list(getattr(block, "feature_edits", ()))
        edited = twin_of(block) if earlier else rewired(block, _edited_forward)
        edited._modules = {**block._modules, "feature_edits": nn.Sequential(*earlier, edit.to(model.device)).eval()}
        blocks[block] = edited
    changes = (value for layer, e in sorted(edits.items()) for value in (layer, e.directions, e.baseline))
    key, name = digest(model.provenance.change, *changes), f"{model.name} (edited)"
    return model.derive(module=replaced(model.module, blocks), change=key, name=name)


def _edited_forward(forward: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
    output = forward(block, *args, **kwargs)
    return with_stream_out(output, block.feature_edits(stream_out(output)))


def refitted_head(run: Run, edited: Model, examples: Sequence[Example], batch_size: int) -> Weights:
    """Refit the edited model's head on these images, giving every class and group the same weight."""
    head, classes = linear_head(edited), classes_of(edited, examples)
    if len(classes.unique()) < 2:
        raise InputError("All images for the refit have the same label. Give images of at least two classes.")
    features = collect(run, edited, examples, batch_size, "Reading the edited features", head.features)
    importance = balanced(classes.tolist(), [example.group for example in examples])
    return head.named(*refit(head.weight, head.bias, features, classes, importance, None, REFIT))


def with_head_weights(edited: Model, head: Weights | None) -> Model:
    return with_weights(edited, head, edited.name) if head else edited


def save_edit(
    folder: Path, original: Model, edits: Mapping[int, Edit], scales: Mapping[FeatureId, float], head: Weights | None
) -> None:
    tensors = {f"{layer}.{name}": value for layer, edit in edits.items() for name, value in edit.state_dict().items()}
    snapshot = original.snapshot(whole=True)
    if head is not None:  # it takes the place of the original's
        snapshot = replace(snapshot, head_key=None)
    with EDIT.writing(folder) as stored:
        stored.index = {
            "model": snapshot.to_json(folder),
            "scales": {str(feature): scale for feature, scale in scales.items()},
            "file": stored.add_tensors("edit", tensors),
            "head": head and {"file": stored.add_tensors("head", head)},
            "layers": {
                layer: {"k": edit.k, "standardises": edit.standardises, "read_tokens": edit.read_tokens}
                for layer, edit in edits.items()
            },
        }


def read_edit(folder: Path) -> tuple[Provenance, Callable[[Model], Model]]:
    """Return the original model's provenance, and a function that applies the edit to that model."""
    stored = EDIT.read(folder)
    index, edits = stored.index, {}
    tensors = stored.tensors(index)
    for layer, settings in index.layers.items():
        of_layer = {name.split(".")[1]: value for name, value in tensors.items() if name.startswith(f"{layer}.")}
        if not of_layer:
            raise stored.mismatch(index)
        edits[layer] = Edit(of_layer, settings.k, settings.standardises, settings.read_tokens)
    head = stored.tensors(index.head) if index.head else None
    return index.model.provenance(folder), lambda model: with_head_weights(with_edits(model, edits), head)
