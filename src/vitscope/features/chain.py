"""The chained phase of nested training: autoencoders that are each good alone must also work together.

It is our own recipe, after the end-to-end training of Braun et al. (arXiv 2405.12241) and Karvonen (arXiv 2503.17272).
The frozen model runs on random views of the images, with every chosen block's output replaced by its reconstruction.
The loss is the FVU of the model's outputs, plus that of each block's tokens, both against the unchanged model's. It
needs no labels. Most images run as a circuit would: only their most important features are kept in each block, and the
others are held at their baseline.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.dataset import read_batches, readers
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_scores import median_baseline
from vitscope.features.nested_trainer import NestedTrainer, by_rank
from vitscope.models.batch_size import spare_images
from vitscope.models.precision import lowered
from vitscope.rules.variants import LibraGradients
from vitscope.sparse.topk import Codes
from vitscope.sparse.training_data import TrainingData
from vitscope.sparse.views import random_view
from vitscope.tracing.hooks import Hooks, stream_out, with_stream_out

SHARE = 0.25  # of the steps
IMAGES = 8  # in each step
CIRCUIT_SIZES = None, 16, 64, None, 8, 32  # features in each block, used in turn; None is all of them
TOKENS_WEIGHT, OUTPUTS_WEIGHT = 0.5, 3.0
SAMPLE_IMAGES = 32  # give the baselines, and the outputs' mean and variance
LEAST_VARIANCE = 1e-4  # of the outputs' mean square
BASELINES_EVERY = 50  # steps


class Unchanged(NamedTuple):
    """The model's own pass over some images.

    Attributes:
        outputs: (images, outputs).
        tokens: By block, (images, tokens, width).
        gradients: On those tokens, of the outputs' distance from their mean, if they were asked for.
    """

    outputs: Tensor
    tokens: dict[int, Tensor]
    gradients: dict[int, Tensor]


class Spread(NamedTuple):
    """How the unchanged model varies over some training images. Each variance is summed over the channels."""

    mean_outputs: Tensor
    outputs_variance: Tensor
    token_variances: dict[int, Tensor]  # by block, of standardised tokens


class Chain:
    """Before each of the last steps, `prepare` gives every trainer its gradient of the chain's loss.

    The chain starts at the first block that gradients reach. With only one block there is no chain.
    """

    title = "Training the blocks together"

    def __init__(self, data: TrainingData, trainers: Sequence[NestedTrainer]) -> None:
        self.data, self.model, steps = data, data.model, trainers[0].steps
        *earlier, last = trainers
        self.trainers = [*dropwhile(lambda trainer: not self._has_gradient(trainer.layer), earlier), last]
        self.first_step = steps - int(SHARE * steps) if len(self.trainers) > 1 else steps
        self.batch_size = data.activations.batch_size if self.model.structure.takes_batches else 1
        self.mixes_sizes = spare_images(self.model) >= IMAGES
        self.sample = sorted(data.train[:SAMPLE_IMAGES])

    def prepare(self, step: int) -> None:
        if (step - self.first_step) % BASELINES_EVERY == 0:
            self._measure_baselines()
        weights = [weight for trainer in self.trainers for weight in trainer.coder.parameters()]
        totals, group = list(map(torch.zeros_like, weights)), self.data.run.group
        for batch in self._batches(group.share(range(step * IMAGES, (step + 1) * IMAGES))):
            loss = self.loss(self.views(batch), list(map(_size_at, batch)))
            for total, gradient in zip(totals, torch.autograd.grad(loss, weights), strict=True):
                total += gradient
        group.all_reduce(totals)
        for trainer in self.trainers:
            count = len(list(trainer.coder.parameters()))
            trainer.chain_gradients, totals = totals[:count], totals[count:]

    def _batches(self, places: Sequence[int]) -> Iterator[list[int]]:
        """Images that keep all their features need no gradient to rank them, so a batch of their own saves arithmetic.

        A GPU with room gains more from having fewer batches.
        """
        circuits = [place for place in places if _size_at(place) is not None]
        whole = [place for place in places if _size_at(place) is None]
        for alike in [list(places)] if self.mixes_sizes else [circuits, whole]:
            yield from (alike[start : start + self.batch_size] for start in range(0, len(alike), self.batch_size))

    def loss(self, pixels: Tensor, sizes: Sequence[int | None]) -> Tensor:
        """Return the loss, summed over the images. Each keeps as many features in a block as its size says."""
        spread, unchanged = self.spread, self._unchanged(pixels, with_gradients=any(sizes))
        (first, *rest), errors = self.trainers, []
        counts = torch.tensor([size or 0 for size in sizes])
        kept = (torch.arange(int(counts.max())) < counts[:, None]).to(pixels.device)

        def decode(trainer: NestedTrainer, tokens: Tensor, std: Tensor) -> Tensor:
            coder = trainer.coder
            codes = coder.codes(tokens.flatten(0, 1))
            if not any(sizes):
                return coder.decode(codes).view_as(tokens)
            assert trainer.baseline_codes is not None
            gradient = unchanged.gradients[trainer.layer] * std.detach()
            circuits = as_circuit(coder, codes, trainer.baseline_codes, gradient, kept)
            if all(sizes):
                return circuits
            return torch.where(kept[:, :1, None], circuits, coder.decode(codes).view_as(tokens))

        def replaced(trainer: NestedTrainer, x: Tensor) -> Tensor:
            tokens, mean, std = standardise(x.float())
            decoded = decode(trainer, tokens, std)
            wanted = standardise(unchanged.tokens[trainer.layer]).tokens
            errors.append((decoded - wanted).square().sum(2).mean(1).sum() / spread.token_variances[trainer.layer])
            return std * decoded + mean

        def replace_output(trainer: NestedTrainer, output: Any) -> Any:
            x = stream_out(output)
            return with_stream_out(output, replaced(trainer, self.model.structure.tokens_of(x)).to(x).view(x.shape))

        with Hooks() as hooks, lowered(self.model.precision.product_dtype):
            for trainer in rest:
                hooks.after(self.model.blocks[trainer.layer], partial(replace_output, trainer), first=True)
            outputs = self.model.read_out(replaced(first, unchanged.tokens[first.layer]), pixels, after=first.layer)
        outputs_error = (outputs.flatten(1) - unchanged.outputs).square().sum() / spread.outputs_variance
        return OUTPUTS_WEIGHT * outputs_error + TOKENS_WEIGHT * torch.stack(errors).sum()

    def _unchanged(self, pixels: Tensor, with_gradients: bool) -> Unchanged:
        model, layers = self.model, [trainer.layer for trainer in self.trainers]
        with lowered(model.precision.product_dtype), Hooks() as hooks:
            start = model.hidden_states(pixels, layers[:1])[layers[0]].requires_grad_(with_gradients)
            streams = {layers[0]: start}

            def keep(layer: int, output: Any) -> Any:
                streams[layer] = stream_out(output)
                return with_stream_out(output, streams[layer].clone())  # the model may change it in place

            for layer in layers[1:]:
                hooks.after(model.blocks[layer], partial(keep, layer))
            outputs = model.read_out(start.clone(), pixels, LibraGradients(model), after=layers[0]).flatten(1)

        def as_tokens(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
            by_layer = zip(streams, tensors, strict=True)
            return {layer: model.structure.tokens_of(x.detach()).float() for layer, x in by_layer}

        gradients = {}
        if with_gradients:
            distance = (outputs * (outputs.detach() - self.spread.mean_outputs)).sum()
            gradients = as_tokens(torch.autograd.grad(distance, list(streams.values()), materialize_grads=True))
        return Unchanged(outputs.detach(), as_tokens(streams.values()), gradients)

    def _has_gradient(self, layer: int) -> bool:
        """A model may run its early blocks under no_grad."""
        pixels = self.views([0])
        x = self.model.hidden_states(pixels, [layer])[layer].requires_grad_()
        total = self.model.read_out(x.clone(), pixels, after=layer).sum()
        return total.requires_grad and torch.autograd.grad(total, x, allow_unused=True)[0] is not None

    def views(self, places: Sequence[int]) -> Tensor:
        """The pixels at some places in an endless random sequence, which does not depend on the number of processes."""
        generators = [np.random.default_rng([self.data.seed, 2, place]) for place in places]
        examples = [self.data.activations.examples[generator.choice(self.data.train)] for generator in generators]
        images = [read() for read in readers(examples, self.model.preprocess, len(examples))]
        pixels = torch.stack([image.pixels for image in images]).to(self.model.device)
        return torch.stack(list(map(random_view, pixels, (image.frames for image in images), generators)))

    @torch.no_grad()
    def _measure_baselines(self) -> None:
        packed = self.data.activations.read(self.sample)
        for trainer in self.trainers:
            trainer.baseline_codes = median_baseline(trainer.coder, packed[trainer.layer])[0].codes

    @cached_property
    def spread(self) -> Spread:
        examples = [self.data.activations.examples[index] for index in self.sample]
        batches = read_batches(examples, self.model.preprocess, self.batch_size)
        total = squares = torch.zeros((), dtype=torch.float64)
        for _, _, pixels in batches:
            outputs = self.model.predict(pixels, len(pixels)).flatten(1).cpu().double()
            total, squares = total + outputs.sum(0), squares + outputs.square().sum()
        mean, mean_square = total / len(examples), squares / len(examples)
        variance = (mean_square - mean.square().sum()).clamp_min(LEAST_VARIANCE * mean_square)
        tokens = {layer: standardise(x).tokens.var(0).sum() for layer, x in self.data.initial_tokens().items()}
        return Spread(mean.float().to(self.model.device), variance.float().to(self.model.device), tokens)


def _size_at(place: int) -> int | None:
    return CIRCUIT_SIZES[place % len(CIRCUIT_SIZES)]


def as_circuit(coder: Autoencoder, codes: Codes, baseline: Tensor, gradient: Tensor, kept: Tensor) -> Tensor:
    """Reconstruct (images, tokens, width) from each image's most important features, and the others' baselines.

    `kept` is (images, ranks), and says whether an image keeps the feature that has this rank in it.
    """
    kept = kept[:, : coder.features]
    values, indices = (part.unflatten(0, gradient.shape[:2]) for part in (codes.values, codes.active.indices))
    with torch.no_grad():
        slopes = F.linear(gradient, coder.decoder)  # (images, tokens, features)
        gains = (slopes.gather(2, indices) * values).flatten(1)
        importance = slopes.mul_(baseline).sum(1).neg_().scatter_add_(1, indices.flatten(1), gains)
    order = importance.argsort(1, descending=True)
    best = order[:, : kept.shape[1]]
    changes = (by_rank(values, indices, order, kept.shape[1]) - baseline.T[best].mT) * kept[:, None]
    return changes @ F.embedding(best, coder.decoder) + baseline @ coder.decoder + coder.decoder_bias
