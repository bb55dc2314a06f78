"""`TranscoderTrainer`: loss = ½ Σ_j ‖ŷ_j − y_j‖² + Σ_j λ_j·R(z_j). Only JumpReLU has the sparsity penalty R.

Training works on normalised values. Each input is centred and partly whitened, which conditions the encoder. Each
target is centred and scaled to unit variance, so that the blocks with the largest outputs do not dominate the loss.
`finished` folds both steps into the weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Packed
from vitscope.sparse.base_trainer import Trainer
from vitscope.sparse.topk import Codes
from vitscope.transcoders.config import TranscoderTrainingConfig
from vitscope.transcoders.layer import Layer

BATCH = 1024  # tokens
ENCODER_RATE = 0.1  # divided by the square root of the width
DECODER_RATE = 0.05  # divided by the square root of k
CROSS_RATE = 0.15  # the cross-layer decoders' learning rate, as a fraction of the other decoders'
WHITENING = 0.25  # the power of the covariance that inputs are divided by; 0.5 would whiten them fully
BANDWIDTH = 0.5  # of JumpReLU's straight-through gradient; scores start with unit variance
STEEPNESS = 4.0  # c in R(z) = Σ_u tanh(c·z_u·‖decoders of u‖)


class Normalisation(nn.Module):
    """Normalises the MLPs' inputs and outputs. It is fitted to a sample of both, as (blocks, tokens, 2 × width)."""

    input_mean: Tensor  # (blocks, 1, width)
    whitening: Tensor  # (blocks, width, width)
    output_mean: Tensor  # (blocks, 1, width)
    output_scale: Tensor  # (blocks, 1, 1)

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
        """Return the normalised inputs and outputs, each as (blocks, tokens, width)."""
        x, y = pairs.chunk(2, dim=-1)
        return (x - self.input_mean) @ self.whitening, (y - self.output_mean) / self.output_scale

    def rows(self, layer: int, affine: Tensor) -> Tensor:
        """Convert (neurons, width + 1) weights, with the bias last, so that they read a block's normalised input."""
        weight, bias = affine[:, :-1], affine[:, -1:] + affine[:, :-1] @ self.input_mean[layer].T
        return torch.cat([torch.linalg.solve(self.whitening[layer], weight.T).T, bias], dim=1)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean((1, 2), keepdim=True).sqrt().clamp_min(1e-12)


class TranscoderTrainer(Trainer[nn.ModuleList]):
    """Trains the layers of all blocks together, on batches of (blocks, tokens, 2 × width) MLP inputs and outputs.

    Args:
        sample: Such a batch, from which the normalisation and the first weights are taken.
        config: The options, with `features`, `k` and `steps` filled in.
        group: The processes that share each batch.
        neurons: The result of `mlp_neurons`, to initialise features from.
    """

    batch, cool_down = BATCH, 0.6

    def __init__(
        self,
        sample: Tensor,
        config: TranscoderTrainingConfig,
        group: ProcessGroup | None = None,
        neurons: Sequence[Tensor] | None = None,
    ) -> None:
        features, k, steps = config.features, config.k, config.steps
        assert features is not None and k is not None and steps is not None
        self.normalisation, generator = Normalisation(sample), torch.Generator().manual_seed(config.seed)
        self.layers: list[Layer] = []
        for index, x in enumerate(self.normalisation(sample)[0]):
            neuron_rows = self.normalisation.rows(index, neurons[index]) if neurons else x.new_zeros(0, x.shape[1] + 1)
            rows = _initial_rows(x, neuron_rows, features, generator)
            sources = 1 if config.diagonal else index + 1
            self.layers.append(_initial_layer(index, x, rows, k, config.activation, sources))
        coder = nn.ModuleList([*self.layers, self.normalisation])
        super().__init__(coder, _param_groups(self.layers, steps), len(self.layers) * features, steps, group)
        # For each block, ln λ in two columns: its slowly moving part, and the value in use.
        self.log_penalties = torch.full((len(self.layers), 2), -2.0, device=self.device)
        self._tokens = 1  # in the latest batch, over all processes

    def read(self, batch: Mapping[int, Packed]) -> Tensor:
        return torch.stack([packed.unpack(self.device) for packed in batch.values()])

    def backward(self, tokens: Tensor) -> Tensor:
        """Go through one target block at a time, while its decoders are in the cache. The encoders come last."""
        inputs, targets = self.normalisation(tokens)
        codes = [layer.codes(x, BANDWIDTH) for layer, x in zip(self.layers, inputs, strict=True)]
        detached = [Codes(z.values.detach().requires_grad_(), z.active) for z in codes]
        is_shared = len(self.layers[-1].decoders) > 1  # then dense codes are spread once, for all their decoders
        sources = [z.dense() if is_shared and z.active.is_dense else z for z in detached]
        squares = tokens.new_zeros(())
        for layer, y in zip(self.layers, targets, strict=True):
            prediction = layer.decode(sources)
            error = prediction.detach() - y
            prediction.backward(error, retain_graph=True)
            squares += error.square().mean()
            if layer.thresholds is not None:
                self.penalty(layer, detached[layer.index]).backward()
        torch.autograd.backward([z.values for z in codes], [z.values.grad for z in detached])
        self.fvu += (squares.item() / len(self.layers) - self.fvu) * 0.3
        self._tokens = tokens.shape[1] * self.group.size
        return torch.cat([z.active.totals(z.values.detach().ne(0).float()) for z in codes])

    def penalty(self, layer: Layer, codes: Codes) -> Tensor:
        """λ·R(z) for one block's codes."""
        outgoing = [to.decoders[to.sources.index(layer.index)] for to in self.layers if layer.index in to.sources]
        norms = torch.stack([rows.norm(dim=1) for rows in outgoing]).norm(dim=0)
        count = torch.tanh(STEEPNESS * codes.values * codes.active.pick(norms)).sum()
        return self.log_penalties[layer.index, 1].exp() * count

    def update(self, fired: Tensor) -> None:
        super().update(fired)
        if self.layers[0].activation == "jumprelu":  # adjust each λ, so that k features are active on average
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
        """Fold the normalisation into the layers, and return them. They change in place, so training cannot go on."""
        self.optimiser.state.clear()
        normalisation = self.normalisation
        for index, layer in enumerate(self.layers):
            layer.encoder.copy_(layer.encoder @ normalisation.whitening[index].T)
            layer.bias.sub_(layer.encoder @ normalisation.input_mean[index, 0])
            for weight in (*layer.decoders, layer.decoder_bias):
                weight.mul_(normalisation.output_scale[index, 0])
            layer.decoder_bias.add_(normalisation.output_mean[index, 0])
        return {layer.index: layer.requires_grad_(False) for layer in self.layers}


def _param_groups(layers: Sequence[Layer], steps: int) -> list[dict[str, Any]]:
    slower = min(500 / steps, 1) ** 0.5  # a long run takes smaller learning rates
    encoder_rate = slower * ENCODER_RATE * layers[0].width ** -0.5
    decoder_rate = slower * DECODER_RATE * layers[0].k ** -0.5
    encoders = [weight for layer in layers for weight in (layer.encoder, layer.bias)]
    decoders = [weight for layer in layers for weight in (layer.decoder, layer.decoder_bias)]
    cross_layer = [weight for layer in layers for weight in list(layer.decoders)[:-1]]
    thresholds = [layer.thresholds for layer in layers if layer.thresholds is not None]
    return [
        {"params": encoders, "lr": encoder_rate},
        {"params": decoders, "lr": decoder_rate},
        {"params": cross_layer, "lr": CROSS_RATE * decoder_rate},
        {"params": thresholds, "lr": 0.01 * slower},
    ]


def _initial_rows(x: Tensor, neurons: Tensor, features: int, generator: torch.Generator) -> Tensor:
    """The first encoder weights, as (features, width + 1) with the bias last.

    Up to half of the features are the MLP's own neurons. Each other one points roughly towards one of the tokens x.
    """
    neurons = neurons[(x @ neurons[:, :-1].T).square().sum(0).argsort(descending=True, stable=True)[: features // 2]]
    # Centred biases keep the neurons' order among themselves, and let them compete evenly with the other features.
    neurons[:, -1] -= neurons[:, -1].mean()
    count = features - len(neurons)
    chosen = torch.randperm(max(len(x), count), generator=generator)[:count] % len(x)
    noise = torch.randn(count, x.shape[1], generator=generator).to(x)
    from_tokens = F.normalize(3 * F.normalize(x[chosen]) + F.normalize(noise))
    return torch.cat([neurons / neurons[:, :-1].norm(dim=1).mean().clamp_min(1e-12), F.pad(from_tokens, (0, 1))])


def _initial_layer(index: int, x: Tensor, rows: Tensor, k: int, activation: str, sources: int) -> Layer:
    """A layer whose scores on the (tokens, width) x have unit variance, and whose decoders are zero."""
    features, encoder, bias = len(rows), rows[:, :-1], rows[:, -1]
    scores = x[:: len(x) // 512 + 1] @ encoder.T + bias
    scale = scores.std(0).mean().clamp_min(1e-6)
    threshold = max((scores.topk(k).values[:, -1].mean() / scale).item(), BANDWIDTH / 2)
    tensors = {"encoder": encoder / scale, "bias": bias / scale, "decoder_bias": x.new_zeros(x.shape[1])}
    tensors |= {f"decoders.{place}": torch.zeros_like(encoder) for place in range(sources)}
    return Layer(index, tensors | {"thresholds": x.new_full((features,), threshold)}, k, activation)
