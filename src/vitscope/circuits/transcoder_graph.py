"""Circuits through a cross-layer transcoder's features, after Ameisen et al. (Circuit Tracing, 2025).

A feature of block i writes into the output of every MLP from i on, and block j's error e_j is the part of its MLP's
output that the features miss. With c_j a gradient at the output of MLP j, and z̄ the mean code of the class token or of
the patches,

    P(c)[i, u] = Σ_{j ≥ i} Σ_t ⟨c_j[t], W_{i→j}[u]⟩·(z_i − z̄_i)[t, u]          P(c)[j, error] = Σ_t ⟨c_j[t], e_j[t]⟩

A node's importance is P of the real model's gradient. An edge is P of a gradient that passes no MLP: it follows only
the residual stream and attention, and may join any two blocks.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vitscope.circuits.nodes import share_lost
from vitscope.circuits.objective import Objective, gradient_rules
from vitscope.circuits.runner import Effects, Kept
from vitscope.models.mlps import mlp_pairs, mlps_of, watch_mlps
from vitscope.models.requirements import check_finite
from vitscope.rules.batched import gradients_of_each
from vitscope.sparse.topk import Codes
from vitscope.tracing.hooks import Hooks, differentiable, stream_in
from vitscope.transcoders.cascade import usual
from vitscope.transcoders.transcoder import Transcoder

ByBlock = dict[int, Tensor]
BACKWARD_BATCH = 8  # backward passes that run together


class TranscoderGraph:
    """The transcoder's features on one image.

    Attributes:
        layers: The blocks whose features are nodes.
        blocks: All blocks that the transcoder covers.
        written: Those of them that the nodes write into.
        value: The target's value m on the unchanged image.
    """

    def __init__(self, objective: Objective, transcoder: Transcoder, layers: Sequence[int], pixels: Tensor) -> None:
        self.objective, self.model, self.transcoder = objective, objective.model, transcoder
        self.layers, self.pixels = list(layers), pixels
        self.counts = {layer: transcoder[layer].features for layer in layers}
        self.blocks = [block for block in transcoder if block < len(self.model.blocks)]
        self.written = [block for block in self.blocks if block >= self.layers[0]]
        pairs = mlp_pairs(self.model, pixels[None], self.blocks)
        check_finite(self.model, pairs, ["the image"])
        self.codes: dict[int, Codes] = {}
        self.errors: ByBlock = {}
        for block, pair in pairs.items():
            x, y = pair[0].float().chunk(2, dim=-1)
            self.codes[block] = transcoder[block].codes(x)
            self.errors[block] = y - transcoder[block].decode(self.codes)
        self.value = objective(self.model.predict(pixels[None])).item()
        self._known_gradients: dict[bool, ByBlock] = {}

    def change(self, layer: int) -> Tensor:
        """Return z − z̄, as (tokens, features)."""
        return self.codes[layer].dense() - self._by_token(self.transcoder[layer].usual_codes)

    def fires(self, layer: int) -> Tensor:
        """Return where z is beyond z̄ in its own direction, as (tokens, features). An Abs-TopK code can be negative."""
        return self.change(layer) * self.codes[layer].dense().sign() > 0

    def importance(self, plain_gradients: bool) -> ByBlock:
        """Return the importance of each layer's features, followed by that of its error node."""
        gradients = self._gradients(plain_gradients)
        return {layer: self._scores(gradients, layer, slice(None)) for layer in self.layers}

    def gradients(self, kept: Kept, plain_gradients: bool) -> ByBlock:
        """Return the gradient on each layer's `kept` features, as (tokens, features)."""
        gradients = self._gradients(plain_gradients)
        return {layer: self._on_features(gradients, layer, numbers) for layer, numbers in kept.items()}

    def edges(
        self, kept: Mapping[int, Tensor], plain_gradients: bool
    ) -> Iterator[tuple[tuple[int, int] | None, ByBlock]]:
        """Yield the target (None) and each kept (layer, feature), with its edges from each earlier layer's nodes."""
        total = self._gradients(plain_gradients)
        value, inputs, outputs = self._pass(plain_gradients, through_mlps=False)
        yield None, self._from_kept(_gradients_at(value, outputs), kept, before=len(self.model.blocks))
        for layer in self.layers[1:]:
            numbers, earlier = kept[layer], {block: y for block, y in outputs.items() if block < layer}
            weights = self._on_features(total, layer, numbers) * (self.codes[layer].dense()[:, numbers] != 0)
            with differentiable():
                received = (weights * (inputs[layer][0].float() @ self.transcoder[layer].encoder[numbers].T)).sum(0)
                by_receiver = gradients_of_each(list(received), list(earlier.values()), BACKWARD_BATCH)
            for number, gradients in zip(numbers.tolist(), by_receiver, strict=True):
                at_outputs = {block: g[0].float() for block, g in zip(earlier, gradients, strict=True)}
                yield (layer, number), self._from_kept(at_outputs, kept, before=layer)

    @torch.no_grad()
    def run(self, kept: Mapping[int, Tensor], errors: bool) -> float:
        """Return m with the transcoder in place of the MLPs, only the `kept` features, and with or without errors."""
        codes, inputs, mlps = dict(self.codes), dict[int, Tensor](), mlps_of(self.model)

        def replace(block: int, output: Tensor) -> Tensor:
            layer = self.transcoder[block]
            values, active = layer.codes(inputs[block])
            codes[block] = Codes(values * kept[block][active.indices] if block in kept else values, active)
            y = layer.decode(codes) + self.errors[block] * (errors or block not in kept)
            for source in kept.keys() & layer.sources:
                y += self._by_token((self.transcoder[source].usual_codes * ~kept[source]) @ self._rows(source, block))
            return y.to(output).view(output.shape)

        with Hooks() as hooks:
            for block in self.written:
                hooks.before(mlps[block], partial(lambda at, *call: inputs.update({at: stream_in(*call)}), block))
                hooks.after(mlps[block], partial(replace, block))
            return self.objective(self.model(self._input(1), all_tokens=True)).item()

    @torch.no_grad()
    def measured_effects(self, layer: int, kept: Kept, batch_size: int = 8) -> Effects:
        """Remove each of the layer's `kept` features from the real model, and last the error. Watch later layers."""
        watched = {later: numbers for later, numbers in kept.items() if later > layer}

        def effects(writes: ByBlock) -> Effects:
            with Hooks() as hooks:
                inputs, _ = watch_mlps(self.model, hooks, list(watched))
                drops = self.value - self.objective(self._outputs_less(writes, len(writes[layer])))
            return Effects(drops, {later: self._losses(later, watched[later], inputs[later]) for later in watched})

        parts = [effects(self._writes(layer, part)) for part in kept[layer].split(batch_size)]
        return Effects.joined([*parts, effects({layer: self.errors[layer][None]})])

    @torch.no_grad()
    def outputs_without(self, removed: Kept) -> Tensor:
        """Return the real model's outputs with these features at their mean. Each layer encodes what reaches it."""
        changes: ByBlock = {}

        def less_removed(block: int, output: Tensor) -> Tensor:
            if block in removed:
                changes[block] = self._change_of(block, inputs[block][0])[:, removed[block]]
            sources = changes.keys() & self.transcoder[block].sources
            return output - sum((changes[at] @ self._rows(at, block)[removed[at]]).to(output) for at in sources)

        with Hooks() as hooks:
            inputs, _ = watch_mlps(self.model, hooks, list(removed))
            for block in self.written:
                hooks.after(mlps_of(self.model)[block], partial(less_removed, block))
            return self.model(self._input(1), all_tokens=True)

    def _writes(self, layer: int, numbers: Tensor) -> ByBlock:
        """Return what each feature adds to each MLP's output, as (features, tokens, width)."""
        change = self.change(layer)[:, numbers].T[..., None]
        return {
            block: change * self._rows(layer, block)[numbers][:, None] for block in self._reached(layer, self.written)
        }

    def _losses(self, layer: int, numbers: Tensor, inputs: Tensor) -> Tensor:
        before = self.change(layer)[:, numbers]
        return torch.stack([share_lost(before, self._change_of(layer, x)[:, numbers]) for x in inputs])

    def _change_of(self, layer: int, x: Tensor) -> Tensor:
        """Like `change`, for any input of the layer's MLP."""
        coder = self.transcoder[layer]
        return coder.codes(x.float()).dense() - self._by_token(coder.usual_codes)

    def _outputs_less(self, writes: ByBlock, copies: int) -> Tensor:
        mlps = mlps_of(self.model)
        with Hooks() as hooks:
            for block, written in writes.items():
                hooks.after(mlps[block], partial(lambda less, y: y - less.to(y), written))
            return self.model(self._input(copies), all_tokens=True)

    def _input(self, copies: int) -> Tensor:
        return self.pixels.to(self.model.device, self.model.dtype).repeat(copies, 1, 1, 1)

    def _pass(self, plain_gradients: bool, through_mlps: bool) -> tuple[Tensor, ByBlock, ByBlock]:
        """Return m, the MLPs' inputs and their outputs, all in one autograd graph."""
        outputs: ByBlock = {}

        def keep(block: int, output: Any) -> Tensor:
            outputs[block] = output if through_mlps else output.detach().requires_grad_()
            return outputs[block].clone()

        with differentiable(), Hooks() as hooks:
            inputs, _ = watch_mlps(self.model, hooks, self.layers)
            for block in self.written:
                hooks.after(mlps_of(self.model)[block], partial(keep, block))
            trace = gradient_rules(self.model, plain_gradients)
            return self.objective(self.model(self._input(1).requires_grad_(), trace, all_tokens=True)), inputs, outputs

    def _gradients(self, plain_gradients: bool) -> ByBlock:
        if plain_gradients not in self._known_gradients:
            value, _, outputs = self._pass(plain_gradients, through_mlps=True)
            self._known_gradients[plain_gradients] = _gradients_at(value, outputs)
        return self._known_gradients[plain_gradients]

    def _from_kept(self, gradients: ByBlock, kept: Mapping[int, Tensor], before: int) -> ByBlock:
        return {layer: self._scores(gradients, layer, kept[layer]) for layer in self.layers if layer < before}

    def _scores(self, gradients: ByBlock, layer: int, numbers: Tensor | slice) -> Tensor:
        features = (self._on_features(gradients, layer, numbers) * self.change(layer)[:, numbers]).sum(0)
        return torch.cat([features, (gradients[layer] * self.errors[layer]).sum()[None]])

    def _on_features(self, gradients: ByBlock, layer: int, numbers: Tensor | slice) -> Tensor:
        """Return the gradient on a layer's codes, as (tokens, features), from those on the MLPs' outputs."""
        blocks = self._reached(layer, list(gradients))
        return torch.stack([gradients[block] @ self._rows(layer, block)[numbers].T for block in blocks]).sum(0)

    def _reached(self, source: int, blocks: Sequence[int]) -> list[int]:
        return [block for block in blocks if source in self.transcoder[block].sources]

    def _rows(self, source: int, block: int) -> Tensor:
        layer = self.transcoder[block]
        rows: Tensor = layer.decoders[layer.sources.index(source)]
        return rows

    def _by_token(self, means: Tensor) -> Tensor:
        return usual(means, len(self.errors[0]), self.model.num_prefix_tokens > 0)


def _gradients_at(value: Tensor, outputs: ByBlock) -> ByBlock:
    gradients = torch.autograd.grad(value, list(outputs.values()), retain_graph=True, materialize_grads=True)
    return {block: gradient[0].float() for block, gradient in zip(outputs, gradients, strict=True)}
