"""A transcoder's training: loss = ½ Σ_j ‖ŷ_j − y_j‖² + Σ_j λ_j·R(z_j), with R for JumpReLU alone.

It runs in units of its own. Each input is centred and partly whitened, which conditions the encoder. Each target is
centred and brought to unit variance, or the layers with the largest outputs would take the whole loss. `finished`
folds both into the weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Packed
from vitscope.sparse.topk import Codes
from vitscope.sparse.trainer import Trainer
from vitscope.transcoders.layer import Layer

BATCH = 1024  # tokens
ENCODER_RATE = 0.1  # over the root of the width
DECODER_RATE = 0.05  # over the root of k
CROSS_RATE = 0.15  # of the decoders' rate, for those that cross layers
WHITENING = 0.25  # the power of the covariance that inputs are divided by; 0.5 would whiten them fully
BANDWIDTH = 0.5  # of JumpReLU's straight-through gradient; scores start with unit variance
STEEPNESS = 4.0  # c in R(z) = Σ_u tanh(c·z_u·‖decoders of u‖)


class Units(nn.Module):
    """Fitted to a sample of (layers, tokens, 2 × width)."""

    input_mean: Tensor
    whitening: Tensor
    output_mean: Tensor
    output_scale: Tensor

    def __init__(self, pairs: Tensor) -> None:
        super().__init__()
        means = pairs.mean(1, keepdim=True)
        x, y = (pairs - means).chunk(2, dim=-1)
        spread, axes = torch.linalg.eigh((x.mT @ x).cpu().double())
        spread = spread + 0.01 * spread.mean(1, keepdim=True) + 1e-30
        whitening = ((axes * spread[:, None] ** -WHITENING) @ axes.mT).to(x)
        self.register_buffer("whitening", whitening / _rms(x @ whitening))
        self.register_buffer("output_scale", _rms(y))
        for name, mean in zip(("input_mean", "output_mean"), means.chunk(2, dim=-1), strict=True):
            self.register_buffer(name, mean.clone())

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        x, y = pairs.chunk(2, dim=-1)
        return (x - self.input_mean) @ self.whitening, (y - self.output_mean) / self.output_scale

    def rows(self, layer: int, affine: Tensor) -> Tensor:
        """An affine map of a layer's input in these units. Its last column is the bias."""
        weight, bias = affine[:, :-1], affine[:, -1:] + affine[:, :-1] @ self.input_mean[layer].T
        return torch.cat([torch.linalg.solve(self.whitening[layer], weight.T).T, bias], dim=1)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean((1, 2), keepdim=True).sqrt().clamp_min(1e-12)


class TranscoderTrainer(Trainer[nn.ModuleList]):
    """`sample` is (layers, tokens, 2 × width). `neurons` is from `mlp_neurons`."""

    batch, cool_down = BATCH, 0.6

    def __init__(
        self,
        sample: Tensor,
        features: int,
        k: int,
        activation: str,
        steps: int,
        diagonal: bool = False,
        seed: int = 0,
        group: ProcessGroup | None = None,
        neurons: Sequence[Tensor] | None = None,
    ) -> None:
        self.units, generator = Units(sample), torch.Generator().manual_seed(seed)
        self.layers: list[Layer] = []
        for index, x in enumerate(self.units(sample)[0]):
            neuron_rows = self.units.rows(index, neurons[index]) if neurons else x.new_zeros(0, x.shape[1] + 1)
            rows = _initial_rows(x, neuron_rows, features, generator)
            self.layers.append(_initial(index, x, rows, k, activation, 1 if diagonal else index + 1))
        slower = min(500 / steps, 1) ** 0.5
        encoding, decoding = slower * ENCODER_RATE * self.layers[0].width ** -0.5, slower * DECODER_RATE * k**-0.5
        encoders = [weight for layer in self.layers for weight in (layer.encoder, layer.bias)]
        decoders = [weight for layer in self.layers for weight in (layer.decoder, layer.decoder_bias)]
        crossing = [weight for layer in self.layers for weight in list(layer.decoders)[:-1]]
        thresholds = [layer.thresholds for layer in self.layers if layer.thresholds is not None]
        groups: list[dict[str, Any]] = [
            {"params": encoders, "lr": encoding},
            {"params": decoders, "lr": decoding},
            {"params": crossing, "lr": CROSS_RATE * decoding},
            {"params": thresholds, "lr": 0.01 * slower},
        ]
        coder = nn.ModuleList([*self.layers, self.units])
        super().__init__(coder, groups, len(self.layers) * features, steps, group)
        self.log_penalties = torch.full((len(self.layers), 2), -2.0, device=self.device)  # their drift, and as used
        self._tokens = 1

    def read(self, batch: Mapping[int, Packed]) -> Tensor:
        return torch.stack([packed.unpack(self.device) for packed in batch.values()])

    def backward(self, tokens: Tensor) -> Tensor:
        """A target layer at a time, while its decoders are in the cache; the encoders come last."""
        inputs, targets = self.units(tokens)
        codes = [layer.codes(x, BANDWIDTH) for layer, x in zip(self.layers, inputs, strict=True)]
        held = [Codes(z.values.detach().requires_grad_(), z.active) for z in codes]
        squares = tokens.new_zeros(())
        for layer, y in zip(self.layers, targets, strict=True):
            guess = layer.decode(held)
            error = guess.detach() - y
            guess.backward(error)
            squares += error.square().mean()
            if layer.thresholds is not None:
                self.penalty(layer, held[layer.index]).backward()
        torch.autograd.backward([z.values for z in codes], [z.values.grad for z in held])
        self.fvu += (squares.item() / len(self.layers) - self.fvu) * 0.3
        self._tokens = tokens.shape[1] * self.group.size
        return torch.cat([z.active.totals(z.values.detach().ne(0).float()) for z in codes])

    def penalty(self, layer: Layer, codes: Codes) -> Tensor:
        outgoing = [to.decoders[to.sources.index(layer.index)] for to in self.layers if layer.index in to.sources]
        norms = torch.stack([rows.norm(dim=1) for rows in outgoing]).norm(dim=0)
        count = torch.tanh(STEEPNESS * codes.values * codes.active.pick(norms)).sum()
        return self.log_penalties[layer.index, 1].exp() * count

    def update(self, fired: Tensor) -> None:
        super().update(fired)
        if self.layers[0].activation == "jumprelu":  # steer each λ, so that k features are active on average
            excess = (fired.view(len(self.layers), -1).sum(1) / self._tokens / self.layers[0].k).log().clamp(-0.5, 0.5)
            self.log_penalties[:, 0].add_(0.2 * excess).clamp_(-8, 3)
            self.log_penalties[:, 1] = self.log_penalties[:, 0] + 4 * excess
            for layer in self.layers:
                assert layer.thresholds is not None
                layer.thresholds.clamp_min_(BANDWIDTH / 2)

    def state(self) -> dict[str, Any]:
        return super().state() | {"log_penalties": self.log_penalties}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.log_penalties.copy_(state["log_penalties"])

    @torch.no_grad()
    def finished(self) -> dict[int, Layer]:
        """The layers in the model's units. It changes them in place, so nothing more can be learned."""
        self.optimiser.state.clear()
        units = self.units
        for index, layer in enumerate(self.layers):
            layer.encoder.copy_(layer.encoder @ units.whitening[index].T)
            layer.bias.sub_(layer.encoder @ units.input_mean[index, 0])
            for weight in (*layer.decoders, layer.decoder_bias):
                weight.mul_(units.output_scale[index, 0])
            layer.decoder_bias.add_(units.output_mean[index, 0])
        return {layer.index: layer.requires_grad_(False) for layer in self.layers}


def _initial_rows(x: Tensor, neurons: Tensor, features: int, generator: torch.Generator) -> Tensor:
    """Up to half of the features start as the MLP's own neurons. Each other one leans towards one of the tokens x."""
    neurons = neurons[(x @ neurons[:, :-1].T).square().sum(0).argsort(descending=True, stable=True)[: features // 2]]
    neurons[:, -1] -= neurons[:, -1].mean()  # they keep their odds against each other, and get even ones with the rest
    count = features - len(neurons)
    chosen = torch.randperm(max(len(x), count), generator=generator)[:count] % len(x)
    noise = torch.randn(count, x.shape[1], generator=generator).to(x)
    leaning = F.normalize(3 * F.normalize(x[chosen]) + F.normalize(noise))
    return torch.cat([neurons / neurons[:, :-1].norm(dim=1).mean().clamp_min(1e-12), F.pad(leaning, (0, 1))])


def _initial(index: int, x: Tensor, rows: Tensor, k: int, activation: str, sources: int) -> Layer:
    """A layer whose scores on x have unit variance, and that writes nothing yet."""
    features, encoder, bias = len(rows), rows[:, :-1], rows[:, -1]
    scores = x[:: len(x) // 512 + 1] @ encoder.T + bias
    scale = scores.std(0).mean().clamp_min(1e-6)
    threshold = max((scores.topk(k).values[:, -1].mean() / scale).item(), BANDWIDTH / 2)
    tensors = {"encoder": encoder / scale, "bias": bias / scale, "decoder_bias": x.new_zeros(x.shape[1])}
    tensors |= {f"decoders.{place}": torch.zeros_like(encoder) for place in range(sources)}
    return Layer(index, tensors | {"thresholds": x.new_full((features,), threshold)}, k, activation)
