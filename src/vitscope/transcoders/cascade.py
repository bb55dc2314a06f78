"""`Replacement`: a model in which the MLPs of a window of consecutive blocks return the transcoder's prediction ŷ.

Each block reads the stream that the replaced blocks before it produced, so their errors carry forward. Blocks before
the window keep their MLP, but are still encoded, because their features feed the decoders within the window.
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
    """The slice of the token axis for "class", "patches" or "all". Register tokens count as patches."""
    check_choice("kind of tokens", tokens, TOKENS)
    if tokens == "class" and not model.num_prefix_tokens:
        raise InputError(f"{model.name} has no class token. Use --tokens all.")
    ranges = {"class": slice(0, 1), "patches": slice(min(model.num_prefix_tokens, 1), None), "all": slice(0, None)}
    return ranges[tokens]


def of_tokens(codes: Codes, images: int, chosen: slice) -> Codes:
    """Keep the chosen tokens of each image, in codes that are laid out as (images × tokens, k)."""
    values, indices = (
        part.unflatten(0, (images, -1))[:, chosen].flatten(0, 1) for part in (codes.values, codes.active.indices)
    )
    return Codes(values, Active(indices, codes.active.features))


def usual(means: Tensor, tokens: int, has_class: bool) -> Tensor:
    """Expand (2, ...), the means for the class token and for the patches, to (tokens, ...)."""
    return means[(torch.arange(tokens, device=means.device) >= has_class).long()]


class _PassState(threading.local):
    """Each block's codes in this thread's latest pass. Where a gradient is needed, they are also kept dense."""

    def __init__(self) -> None:
        self.codes: dict[int, Codes] = {}  # (images × tokens, k)
        self.differentiable: dict[int, Tensor] = {}  # (images, tokens, features)

    def __reduce__(self) -> Any:
        return _PassState, ()


class Transcoded(nn.Module):
    """Takes the place of an MLP, from (images, tokens, width) to the same shape.

    All of a model's share one `state`. Without a state, it returns the MLP's mean output. If `replaces` is false, it
    only records its codes, and runs the original MLP.
    """

    def __init__(
        self,
        mlp: nn.Module,
        layer: Layer,
        state: _PassState | None,
        tokens: slice,
        replaces: bool,
        num_prefix_tokens: int,
    ) -> None:
        super().__init__()
        self.mlp, self.layer, self.state = mlp, layer, state
        self.tokens, self.replaces, self.num_prefix_tokens = tokens, replaces, num_prefix_tokens

    def forward(self, x: Tensor) -> Tensor:
        if not x[:, self.tokens].numel():
            return self._original(x)
        if self.state is None:
            means = usual(self.layer.usual_outputs, x.shape[1], self.num_prefix_tokens > 0)
            y: Tensor | None = means[self.tokens].expand(len(x), -1, -1)
        else:
            y = self._transcode(x, self.state)
        if y is None:
            return self._original(x)
        before, after = x[:, : self.tokens.start], x[:, self.tokens.start + y.shape[1] :]
        if not before.numel() and not after.numel():
            return y.to(x.dtype)
        return torch.cat([self._original(before), y.to(x.dtype), self._original(after)], dim=1)

    def _original(self, x: Tensor) -> Tensor:
        return self.mlp(x) if x.numel() else x

    def _transcode(self, x: Tensor, state: _PassState) -> Tensor | None:
        layer, chosen = self.layer, x[:, self.tokens].to(self.layer.encoder.dtype)
        images, count = chosen.shape[:2]
        with torch.no_grad():
            codes = state.codes | {layer.index: layer.codes(chosen.detach())}
            fires = codes[layer.index].dense().view(images, count, -1) != 0 if x.requires_grad else None
        differentiable = {source: z for source, z in state.differentiable.items() if source < layer.index}
        if fires is not None:  # a linear map times a constant mask, because LRP has rules for those operations
            differentiable = differentiable | {layer.index: F.linear(chosen, layer.encoder, layer.bias) * fires}
        # The last block, or one that is run again, may get only the class token. That must not overwrite the state.
        if x.shape[1] > self.num_prefix_tokens:
            state.codes, state.differentiable = codes, differentiable
        if not self.replaces:
            return None
        y: Tensor = layer.decoder_bias
        if layer.offsets is not None:
            y = y + usual(layer.offsets, x.shape[1], self.num_prefix_tokens > 0)[self.tokens].to(y)
        for source, rows in zip(layer.sources, layer.decoders, strict=True):
            if source in differentiable:
                y = y + F.linear(differentiable[source][:, :count], rows.T)
            else:
                values, active = of_tokens(codes[source], images, slice(count))
                y = y + active.mix(values, rows).view(chosen.shape)
        return y


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Replacement(Model):
    """A model with a transcoder in place of some MLPs. `Transcoder.replacement` makes one."""

    window: range
    tokens: slice
    _state: _PassState | None

    @classmethod
    def of(
        cls, model: Model, layers: Mapping[int, Layer], window: range, tokens: str, key: str, mean: bool = False
    ) -> "Replacement":
        """Return a replacement model that shares the weights of `model`.

        Args:
            model: The model that the layers were trained on. It is not changed.
            layers: The transcoder's layers, by block.
            window: The blocks whose MLPs are replaced.
            tokens: "class", "patches" or "all".
            key: A hash that identifies the layers.
            mean: Make the control in which each of these MLPs returns its mean output.
        """
        chosen, mlps, state = token_range(model, tokens), mlps_of(model), None if mean else _PassState()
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
        """Return the outputs, reusing a pass of the original model for the blocks before the window.

        Args:
            pixels: Preprocessed images, as (images, channels, height, width).
            streams: The output of each block in that pass, as (images, tokens, width).
            codes: The codes of each block in that pass.
        """
        if not self.window.start:
            return self(pixels)
        if self._state is not None:
            self._state.differentiable = {}
            self._state.codes = {i: of_tokens(codes[i], len(pixels), self.tokens) for i in range(self.window.start)}
        return from_tokens(self.network, streams[self.window.start - 1], pixels.shape, after=self.window.start - 1)
