"""The chained phase of nested training: autoencoders that are each good alone must also work in a row.

It is our own recipe, after the end-to-end training of Braun et al. (arXiv 2405.12241) and Karvonen (arXiv 2503.17272).
The frozen model runs on random views of the images, with every chosen block's output replaced by its reconstruction.
The loss is the FVU of the model's outputs, plus that of each block's tokens, both against the unchanged model's. It
needs no labels. Most images run as a circuit would: only their most important features are kept in each block, and the
others are held at their baseline.
"""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscope.data.dataset import read_pixels
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_scores import median_baseline
from vitscope.features.nested_trainer import NestedTrainer
from vitscope.models.precision import lowered
from vitscope.rules.variants import LibraGradients
from vitscope.sparse.training_data import TrainingData
from vitscope.sparse.views import random_view
from vitscope.tracing.hooks import Hooks, stream_out, with_stream_out

SHARE = 0.25  # of the steps
IMAGES = 8  # in each step
CIRCUIT_SIZES = None, 16, 64, None, 8, 32  # features in each block, used in turn; None is all of them
TOKENS_WEIGHT, OUTPUTS_WEIGHT = 0.5, 3.0
SAMPLE_IMAGES = 32  # give the baselines, and the outputs' mean and variance
BASELINES_EVERY = 50  # steps


class Unchanged(NamedTuple):
    """The model's own pass over some images.

    Attributes:
        outputs: (images, outputs).
        tokens: By block, (images, tokens, width).
        gradients: On those tokens, of the outputs' distance from their mean.
    """

    outputs: Tensor
    tokens: dict[int, Tensor]
    gradients: dict[int, Tensor]


class Chain:
    """Before each of the last steps, `prepare` gives every trainer its gradient of the chain's loss."""

    def __init__(self, data: TrainingData, trainers: Sequence[NestedTrainer]) -> None:
        self.data, self.model, self.trainers = data, data.model, trainers
        self.coders = {trainer.layer: trainer.coder for trainer in trainers}
        share = SHARE if len(trainers) > 1 else 0  # one block makes no chain
        self.first_step = trainers[0].steps - int(share * trainers[0].steps)

    def prepare(self, step: int) -> None:
        if step < self.first_step:
            return
        if (step - self.first_step) % BASELINES_EVERY == 0:
            self._measure_baselines()
        weights = [weight for coder in self.coders.values() for weight in coder.parameters()]
        totals = list(map(torch.zeros_like, weights))
        places, batch_size = (
            self.data.run.group.share(range(step * IMAGES, (step + 1) * IMAGES)),
            self.data.activations.batch_size,
        )
        for start in range(0, len(places), batch_size):
            batch = places[start : start + batch_size]
            sizes = [CIRCUIT_SIZES[place % len(CIRCUIT_SIZES)] for place in batch]
            loss = self.loss(torch.stack(list(map(self.view, batch))), sizes)
            for total, gradient in zip(totals, torch.autograd.grad(loss, weights), strict=True):
                total += gradient
        self.data.run.group.all_reduce(totals)
        for trainer in self.trainers:
            count = len(list(trainer.coder.parameters()))
            trainer.chain_gradients, totals = totals[:count], totals[count:]

    def loss(self, pixels: Tensor, sizes: Sequence[int | None]) -> Tensor:
        """Return the loss, summed over the images. Each keeps as many features in a block as its size says."""
        unchanged, (first, *rest), errors = self._unchanged(pixels), self.trainers, []

        def replaced(trainer: NestedTrainer, x: Tensor) -> Tensor:
            tokens, mean, std = standardise(x.float())
            assert trainer.baseline_codes is not None
            gradient = unchanged.gradients[trainer.layer] * std.detach()
            decoded = as_circuit(trainer.coder, tokens, trainer.baseline_codes, gradient, sizes)
            wanted = standardise(unchanged.tokens[trainer.layer]).tokens
            errors.append((decoded - wanted).square().sum(2).mean(1).sum() / self.token_variances[trainer.layer])
            return std * decoded + mean

        def replace_output(trainer: NestedTrainer, output: Any) -> Any:
            x = stream_out(output)
            return with_stream_out(output, replaced(trainer, self.model.structure.tokens_of(x)).to(x).view(x.shape))

        with Hooks() as hooks, lowered(self.model.precision.product_dtype):
            for trainer in rest:
                hooks.after(self.model.blocks[trainer.layer], partial(replace_output, trainer), first=True)
            outputs = self.model.read_out(replaced(first, unchanged.tokens[first.layer]), pixels, after=first.layer)
        variance = self.sample_outputs.var(0, correction=0).sum().clamp_min(1e-20)
        outputs_error = (outputs.flatten(1) - unchanged.outputs).square().sum() / variance
        return OUTPUTS_WEIGHT * outputs_error + TOKENS_WEIGHT * torch.stack(errors).sum()

    def _unchanged(self, pixels: Tensor) -> Unchanged:
        model, (first, *rest) = self.model, self.coders
        with lowered(model.precision.product_dtype):
            streams = {first: model.hidden_states(pixels, [first])[first].requires_grad_()}
            with Hooks() as hooks:
                for layer in rest:
                    hooks.after(model.blocks[layer], partial(_keep, streams, layer))
                outputs = model.read_out(streams[first], pixels, LibraGradients(model), after=first).flatten(1)
        distance = (outputs * (outputs.detach() - self.sample_outputs.mean(0))).sum()
        gradients = torch.autograd.grad(distance, list(streams.values()), materialize_grads=True)

        def as_tokens(tensors: Any) -> dict[int, Tensor]:
            return {
                layer: model.structure.tokens_of(x.detach()).float() for layer, x in zip(streams, tensors, strict=True)
            }

        return Unchanged(outputs.detach(), as_tokens(streams.values()), as_tokens(gradients))

    def view(self, place: int) -> Tensor:
        """The pixels at a place in an endless random sequence, which does not depend on the number of processes."""
        generator = np.random.default_rng([self.data.seed, 2, place])
        image = self.data.activations.examples[generator.choice(self.data.train)].read(self.model.preprocess)
        return random_view(image.pixels.to(self.model.device), image.frames, generator)

    @torch.no_grad()
    def _measure_baselines(self) -> None:
        packed = self.data.activations.read(self._sample)
        for trainer in self.trainers:
            trainer.baseline_codes = median_baseline(trainer.coder, packed[trainer.layer])[0].codes

    @property
    def _sample(self) -> list[int]:
        return sorted(self.data.train[:SAMPLE_IMAGES])

    @cached_property
    def sample_outputs(self) -> Tensor:
        examples = [self.data.activations.examples[index] for index in self._sample]
        pixels = read_pixels(examples, self.model.preprocess)
        return self.model.predict(pixels, self.data.activations.batch_size).flatten(1)

    @cached_property
    def token_variances(self) -> dict[int, Tensor]:
        return {
            layer: standardise(x).tokens.var(0).sum().clamp_min(1e-20)
            for layer, x in self.data.initial_tokens().items()
        }


def _keep(streams: dict[int, Tensor], layer: int, output: Any) -> None:
    streams[layer] = stream_out(output)


def as_circuit(
    coder: Autoencoder, tokens: Tensor, baseline: Tensor, gradient: Tensor, sizes: Sequence[int | None]
) -> Tensor:
    """Reconstruct (images, tokens, width) from each image's most important features, and the others' baselines."""
    values, active = codes = coder.codes(tokens.flatten(0, 1))
    images, common = len(tokens), baseline.any(0).nonzero()[:, 0]
    indices, typical, rows = active.indices.view(images, -1), baseline[:, common], coder.decoder[common]
    with torch.no_grad():
        effects = values * active.dots(gradient.flatten(0, 1), coder.decoder)
        importance = effects.new_zeros(images, coder.features).scatter_add_(1, indices, effects.view(images, -1))
        importance[:, common] -= ((gradient @ rows.T) * typical).sum(1)
        ranks = importance.argsort(1, descending=True).argsort(1)
        kept = ranks < ranks.new_tensor([size or coder.features for size in sizes])[:, None]
    decoded = coder.decode(codes._replace(values=values * kept.gather(1, indices).view_as(values)))
    return decoded.view_as(tokens) + (typical * ~kept[:, None, common]) @ rows
