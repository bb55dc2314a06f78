"""Circuits through a cross-layer transcoder's features, after Ameisen et al. (Circuit Tracing, 2025).

A feature of block i writes into the output of every MLP from i on, and block j's error is what its MLP gives beyond
them. With c_j a gradient at the output of MLP j, and z̄ the mean code of the class token or of the patches,

    P(c)[i, u] = Σ_{j ≥ i} Σ_t ⟨c_j[t], W_{i→j}[u]⟩·(z_i − z̄_i)[t, u]          P(c)[j, error] = Σ_t ⟨c_j[t], e_j[t]⟩

A node's importance is P of the real model's gradient. An edge is P of a gradient that passes no MLP: it follows the
stream and attention alone, and may join any two blocks.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vitscope.circuits.objective import Objective
from vitscope.models.mlps import mlp_pairs, mlps_of, watch_mlps
from vitscope.models.requirements import check_finite
from vitscope.rules.batched import gradients_of_each
from vitscope.rules.variants import LibraGradients
from vitscope.sparse.topk import Codes
from vitscope.tracing.hooks import Hooks, differentiable, stream_in
from vitscope.tracing.trace import Trace
from vitscope.transcoders.cascade import usual
from vitscope.transcoders.transcoder import Transcoder

ByBlock = dict[int, Tensor]
AT_ONCE = 8  # backward passes


class TranscodedGraph:
    """One image. `layers` are the blocks whose features are nodes, and `value` is the clean run's m."""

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

    def change(self, layer: int) -> Tensor:
        """z − z̄, as (tokens, features)."""
        return self.codes[layer].dense() - self._by_token(self.transcoder[layer].usual_codes)

    def importance(self, corrected: bool) -> ByBlock:
        """By layer, with the error's last."""
        gradients = self._gradients(corrected)
        return {layer: self._scores(gradients, layer, slice(None)) for layer in self.layers}

    def edges(self, kept: Mapping[int, Tensor], corrected: bool) -> Iterator[tuple[tuple[int, int] | None, ByBlock]]:
        """For the target (None) and each kept (layer, feature): the weights from each earlier layer's nodes."""
        total = self._gradients(corrected)
        value, inputs, outputs = self._pass(corrected, through_mlps=False)
        yield None, self._from_kept(_gradients_at(value, outputs), kept, before=len(self.model.blocks))
        for layer in self.layers[1:]:
            numbers, earlier = kept[layer], {block: y for block, y in outputs.items() if block < layer}
            weights = self._on_features(total, layer, numbers) * (self.codes[layer].dense()[:, numbers] != 0)
            with differentiable():
                received = (weights * (inputs[layer][0].float() @ self.transcoder[layer].encoder[numbers].T)).sum(0)
                by_receiver = gradients_of_each(list(received), list(earlier.values()), AT_ONCE)
            for number, gradients in zip(numbers.tolist(), by_receiver, strict=True):
                at_outputs = {block: g[0].float() for block, g in zip(earlier, gradients, strict=True)}
                yield (layer, number), self._from_kept(at_outputs, kept, before=layer)

    @torch.no_grad()
    def run(self, kept: Mapping[int, Tensor], errors: bool) -> float:
        """m with the transcoder in place of the MLPs, only the `kept` features, and the clean run's errors or none."""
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
    def measured_effects(self, layer: int, numbers: Tensor, batch_size: int = 8) -> Tensor:
        """How far the real model's m falls without all that each of these features writes, and last the error."""
        change, falls = self.change(layer), []
        for part in numbers.split(batch_size):
            writes = {
                block: change[:, part].T[..., None] * self._rows(layer, block)[part][:, None]
                for block in self._reached(layer, self.written)
            }
            falls.append(self._fall_without(writes))
        return torch.cat([*falls, self._fall_without({layer: self.errors[layer][None]})])

    def _fall_without(self, writes: ByBlock) -> Tensor:
        mlps, count = mlps_of(self.model), len(next(iter(writes.values())))
        with Hooks() as hooks:
            for block, written in writes.items():
                hooks.after(mlps[block], partial(lambda less, y: y - less.to(y), written))
            return self.value - self.objective(self.model(self._input(count), all_tokens=True))

    def _input(self, copies: int) -> Tensor:
        return self.pixels.to(self.model.device, self.model.dtype).repeat(copies, 1, 1, 1)

    def _pass(self, corrected: bool, through_mlps: bool) -> tuple[Tensor, ByBlock, ByBlock]:
        """m, the MLPs' inputs and their outputs, all in one graph."""
        outputs: ByBlock = {}

        def keep(block: int, output: Any) -> Tensor:
            outputs[block] = output if through_mlps else output.detach().requires_grad_()
            return outputs[block].clone()

        with differentiable(), Hooks() as hooks:
            inputs, _ = watch_mlps(self.model, hooks, self.layers)
            for block in self.written:
                hooks.after(mlps_of(self.model)[block], partial(keep, block))
            trace = LibraGradients(self.model) if corrected else Trace(self.model.network)
            return self.objective(self.model(self._input(1).requires_grad_(), trace, all_tokens=True)), inputs, outputs

    def _gradients(self, corrected: bool) -> ByBlock:
        value, _, outputs = self._pass(corrected, through_mlps=True)
        return _gradients_at(value, outputs)

    def _from_kept(self, gradients: ByBlock, kept: Mapping[int, Tensor], before: int) -> ByBlock:
        return {layer: self._scores(gradients, layer, kept[layer]) for layer in self.layers if layer < before}

    def _scores(self, gradients: ByBlock, layer: int, numbers: Tensor | slice) -> Tensor:
        features = (self._on_features(gradients, layer, numbers) * self.change(layer)[:, numbers]).sum(0)
        return torch.cat([features, (gradients[layer] * self.errors[layer]).sum()[None]])

    def _on_features(self, gradients: ByBlock, layer: int, numbers: Tensor | slice) -> Tensor:
        """(tokens, features): the gradient on a layer's codes, from those on the MLPs' outputs."""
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
