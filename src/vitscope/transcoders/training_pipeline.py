"""From a model and images to a `Transcoder`.

1. Check that training fits in memory, and collect each MLP's input and output.
2. Train all layers together, and fold the normalisation into the weights.
3. Take each layer's means from training images, and its scores from held-out ones.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from vitscope.data.example import Example
from vitscope.models.mlps import mlp_gains, mlp_neurons, mlp_pairs
from vitscope.models.model import Model
from vitscope.runs.memory import check_memory
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations
from vitscope.sparse.buffer import buffer_bytes
from vitscope.sparse.config import check_k_fits
from vitscope.sparse.topk import takes_dense_products
from vitscope.sparse.training_data import TrainingData, prepare_training_data
from vitscope.sparse.training_loop import run_trainers
from vitscope.tracing.hooks import differentiable
from vitscope.transcoders import contributions
from vitscope.transcoders.config import TranscoderTrainingConfig
from vitscope.transcoders.layer import Layer
from vitscope.transcoders.transcoder import Transcoder
from vitscope.transcoders.transcoder_trainer import BATCH, TranscoderTrainer

EXPANSION = 8  # features for each channel
PASSES = 1.5
MEASURED_IMAGES = 64

Pairs = dict[int, Sequence[Tensor]]  # each MLP's input and output on one image, as (1, tokens, width)


def with_default_size(config: TranscoderTrainingConfig, model: Model) -> TranscoderTrainingConfig:
    """Fill in `features` and `k` from the model's width. It raises for a model that cannot have a transcoder."""
    width = len(mlp_gains(model)[0])
    features = config.features or EXPANSION * width
    k = config.k or max(min(width // 3, 128, features // 2), 1)
    check_k_fits(k, features)
    return replace(config, features=features, k=k)


def memory_needed(
    depth: int, width: int, features: int, k: int, diagonal: bool, device: torch.device
) -> tuple[int, int]:
    """The number of weights, and the bytes that training needs besides the model and the shuffle buffer."""
    weights = (depth + (depth if diagonal else depth * (depth + 1) // 2)) * features * width
    # Cross-layer decoders share any dense codes of all blocks, and their gradients.
    dense_codes = 1 + depth if takes_dense_products(features, k, device) and not diagonal else 1
    # Each weight has a gradient and two moments, and three of those four are copied to write a checkpoint.
    return weights, 4 * 7 * weights + BATCH * (depth * (32 * width + 64 * k) + 8 * features * dense_codes)


def train_layers(run: Run, model: Model, examples: Sequence[Example], config: TranscoderTrainingConfig) -> Transcoder:
    """`config` comes from `with_default_size`."""
    with differentiable():
        check = partial(_check_and_state_size, run, config)
        data = prepare_training_data(run, model, examples, config, layers=None, check=check, reader=mlp_pairs)
        data = replace(data, train=data.train + data.tuning)  # nothing is tuned, so train on those images too
        config = replace(
            config,
            steps=config.steps or data.default_steps(PASSES, BATCH),
            class_weight=config.class_weight if data.model.num_prefix_tokens else 1,
        )
        layers = _fit(data, config)
        scores = _measure(data, layers)
    details = {
        "activation": config.activation,
        "class_weight": config.class_weight,
        "diagonal": config.diagonal,
        "steps": config.steps,
        "seed": config.seed,
        "from_neurons": config.from_neurons,
        "images": len(data.train),
        "held_out_images": min(len(data.held_out), MEASURED_IMAGES),
        "r2": fmean(row["r2"] for row in scores),
        "cosine": fmean(row["cosine"] for row in scores),
    }
    return Transcoder(layers, data.model.snapshot(), dict(enumerate(scores)), details, model=data.model)


def _check_and_state_size(run: Run, config: TranscoderTrainingConfig, activations: Activations) -> None:
    """Raise if training does not fit in memory. Otherwise say how much memory and disk it needs."""
    assert config.features is not None and config.k is not None
    gains, device = mlp_gains(activations.model), activations.model.device
    weights, needed = memory_needed(len(gains), len(gains[0]), config.features, config.k, config.diagonal, device)
    activation_bytes = len(activations.examples) * activations.image_bytes
    needed += buffer_bytes(activations)
    check_memory(device, needed, "Give fewer --features.")
    disk = "" if config.stream else f" and {activation_bytes / 1e9:.1f} GB of disk"
    run.say(
        f"The transcoder has {weights / 1e6:,.1f} million weights. "
        f"Training needs about {needed / 1e9:.1f} GB of memory{disk}."
    )


def _fit(data: TrainingData, config: TranscoderTrainingConfig) -> dict[int, Layer]:
    gains = mlp_gains(data.model)
    sample = torch.stack(list(data.initial_tokens().values()))
    neurons = mlp_neurons(data.model, len(gains[0])) if config.from_neurons else None
    trainer = TranscoderTrainer(sample, config, data.run.group, neurons)
    del sample, neurons  # free their memory before training
    checkpoint_key = (
        config.activation,
        config.features,
        config.k,
        config.steps,
        config.class_weight,
        config.diagonal,
        config.from_neurons,
    )
    run_trainers(data, [trainer], checkpoint_key, config.class_weight)
    layers = trainer.finished()
    for layer, gain in zip(layers.values(), gains, strict=True):
        layer.gain.copy_(gain)
    return layers


def _measure(data: TrainingData, layers: Mapping[int, Layer]) -> list[dict[str, float]]:
    """Set each layer's means from training images, and score it on the held-out ones."""
    train, held_out = data.train[: 2 * MEASURED_IMAGES], data.held_out[:MEASURED_IMAGES]
    has_class = data.model.num_prefix_tokens > 0
    fired = {index: torch.zeros_like(layer.bias) for index, layer in layers.items()}

    def sums_of(image: Pairs) -> contributions.Sums:
        codes = {index: layers[index].codes(x) for index, (x, _) in image.items()}
        return contributions.batch_sums(layers, codes, {index: y for index, (_, y) in image.items()}, has_class)

    with data.run.bar("Measuring", len(train) + len(held_out)) as advance:
        for image in _read_pairs(data.activations, train, advance):
            for index, (x, y) in image.items():
                layer, z = layers[index], layers[index].encode(x)
                fired[index] += z[0].abs().amax(0)
                for means, values in ((layer.usual_codes, z[0]), (layer.usual_outputs, y[0])):
                    means += torch.stack([values[0], values[int(has_class) :].mean(0)]) / len(train)
        sums = contributions.add_up(map(sums_of, _read_pairs(data.activations, held_out, advance)))
    fits = zip(contributions.fit_scores(sums), fired.values(), strict=True)
    return [{**fit, "dead": peaks.eq(0).float().mean().item()} for fit, peaks in fits]


def _read_pairs(activations: Activations, images: Sequence[int], advance: Callable[[int], None]) -> Iterator[Pairs]:
    for image in sorted(images):
        stored = activations.read([image])
        yield {index: packed.unpack(activations.model.device).chunk(2, dim=-1) for index, packed in stored.items()}
        advance(1)
