"""`Replacement`: a model whose MLPs, in a window of blocks, give the transcoder's ŷ. Errors carry forward.

Blocks before the window keep their MLP, but are still encoded, since their features write into the window.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.errors import InputError, check_choice
from vitscope.models.mlps import mlps_of
from vitscope.models.model import Model
from vitscope.runs.keys import digest
from vitscope.sparse.topk import Active, Codes
from vitscope.tracing.forward import from_tokens
from vitscope.tracing.twins import replaced
from vitscope.transcoders.layer import KINDS, Layer

TOKENS = (*KINDS, "all")


def token_range(model: Model, tokens: str) -> slice:
    check_choice("kind of tokens", tokens, TOKENS)
    if tokens == "class" and not model.num_prefix_tokens:
        raise InputError(f"{model.name} has no class token. Use the tokens 'all'.")
    ranges = {"class": slice(0, 1), "patches": slice(min(model.num_prefix_tokens, 1), None), "all": slice(0, None)}
    return ranges[tokens]


def of_tokens(codes: Codes, images: int, chosen: slice) -> Codes:
    """The codes of some of each image's tokens."""
    values, indices = (
        part.unflatten(0, (images, -1))[:, chosen].flatten(0, 1) for part in (codes.values, codes.active.indices)
    )
    return Codes(values, Active(indices, codes.active.features))


def usual(means: Tensor, tokens: int, has_class: bool) -> Tensor:
    """(tokens, ...) from a mean for each of KINDS."""
    return means[(torch.arange(tokens, device=means.device) >= has_class).long()]


class _Pass(threading.local):
    """Each layer's codes in this thread's latest pass, and the same as a dense tensor where a gradient is needed."""

    def __init__(self) -> None:
        self.codes: dict[int, Codes] = {}
        self.live: dict[int, Tensor] = {}

    def __reduce__(self) -> Any:
        return _Pass, ()


class Transcoded(nn.Module):
    """In the place of an MLP. `state` is shared by all of a model's; without one, it gives the MLP's mean output."""

    def __init__(
        self, mlp: nn.Module, layer: Layer, state: _Pass | None, tokens: slice, replaces: bool, num_prefix_tokens: int
    ) -> None:
        super().__init__()
        self.mlp, self.layer, self.state = mlp, layer, state
        self.tokens, self.replaces, self.num_prefix_tokens = tokens, replaces, num_prefix_tokens

    def forward(self, x: Tensor) -> Tensor:
        if not x[:, self.tokens].numel():
            return self._original(x)
        if self.state is None:
            y = usual(self.layer.usual_outputs, x.shape[1], self.num_prefix_tokens > 0)[self.tokens].expand(
                len(x), -1, -1
            )
        elif (y := self._transcode(x, self.state)) is None:  # type: ignore[assignment]
            return self._original(x)
        before, after = x[:, : self.tokens.start], x[:, self.tokens.start + y.shape[1] :]
        if not before.numel() and not after.numel():
            return y.to(x.dtype)
        return torch.cat([self._original(before), y.to(x.dtype), self._original(after)], dim=1)

    def _original(self, x: Tensor) -> Tensor:
        return self.mlp(x) if x.numel() else x

    def _transcode(self, x: Tensor, state: _Pass) -> Tensor | None:
        layer, chosen = self.layer, x[:, self.tokens].to(self.layer.encoder.dtype)
        images, count = chosen.shape[:2]
        with torch.no_grad():
            codes = state.codes | {layer.index: layer.codes(chosen.detach())}
            fires = codes[layer.index].dense().view(images, count, -1) != 0 if x.requires_grad else None
        live = {source: z for source, z in state.live.items() if source < layer.index}
        if fires is not None:  # plain linear maps and a constant mask, which the backward rules know
            live = live | {layer.index: F.linear(chosen, layer.encoder, layer.bias) * fires}
        # A last block, or a block that is run again, may get its class token alone.
        if x.shape[1] > self.num_prefix_tokens:
            state.codes, state.live = codes, live
        if not self.replaces:
            return None
        y: Tensor = layer.decoder_bias
        if layer.offsets is not None:
            y = y + usual(layer.offsets, x.shape[1], self.num_prefix_tokens > 0)[self.tokens].to(y)
        for source, rows in zip(layer.sources, layer.decoders, strict=True):
            if source in live:
                y = y + F.linear(live[source][:, :count], rows.T)
            else:
                values, active = of_tokens(codes[source], images, slice(count))
                y = y + active.mix(values, rows).view(chosen.shape)
        return y


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Replacement(Model):
    """Made by `Transcoder.replacement`. With `mean`, it is the control in which each MLP gives its mean output."""

    window: range
    tokens: slice
    _state: _Pass | None

    @classmethod
    def of(
        cls, model: Model, layers: Mapping[int, Layer], window: range, tokens: str, key: str, mean: bool = False
    ) -> "Replacement":
        """Derive one from `model`, which stays as it is.

        model:   the one that the layers were trained on.
        layers:  the transcoder's, by block.
        window:  the blocks whose MLPs are replaced.
        tokens:  "class", "patches" or "all".
        key:     what tells these layers from others.
        mean:    give each MLP's mean output, as a control.
        """
        chosen, mlps, state = token_range(model, tokens), mlps_of(model), None if mean else _Pass()
        first = window.start if mean or not window else min(layers[index].sources.start for index in window)
        others: dict[nn.Module, nn.Module] = {
            mlps[i]: Transcoded(mlps[i], layers[i], state, chosen, i in window, model.num_prefix_tokens).eval()
            for i in range(first, window.stop if window else first)
        }
        note = f"MLPs {window.start}-{window.stop - 1} replaced on {tokens}" if window else "nothing replaced"
        return cls.derived_from(
            model,
            module=replaced(model.module, others),
            change=digest(model.provenance.change, key, window, tokens, mean),
            name=f"{model.name} ({note})",
            window=window,
            tokens=chosen,
            _state=state,
            structure=replace(model.structure, looks_back_until=-1 if mean or not window else window[-1]),
        )

    def resume(self, pixels: Tensor, streams: Mapping[int, Tensor], codes: Mapping[int, Codes]) -> Tensor:
        """The outputs, from what the original model computed. Only the window onward is run.

        pixels:   preprocessed images.
        streams:  the original model's hidden states on them, by block.
        codes:    each layer's codes in that same pass.
        """
        if not self.window.start:
            return self(pixels)
        if self._state is not None:
            self._state.live = {}
            self._state.codes = {i: of_tokens(codes[i], len(pixels), self.tokens) for i in range(self.window.start)}
        return from_tokens(self.network, streams[self.window.start - 1], pixels.shape, after=self.window.start - 1)
