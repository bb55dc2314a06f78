"""From a model and images to a `Transcoder`.

1. Check that training fits the memory, and collect each MLP's input and output.
2. Train all layers together, and fold the trainer's units into the weights.
3. Take each layer's means from training images, and its scores from held-out ones.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.mlps import mlp_gains, mlp_neurons, mlp_pairs
from vitscope.models.model import Model
from vitscope.runs.memory import check_memory
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations
from vitscope.sparse.buffer import BUFFER_BYTES
from vitscope.sparse.training_loop import Training, training
from vitscope.tracing.hooks import differentiable
from vitscope.transcoders import contributions
from vitscope.transcoders.layer import Layer
from vitscope.transcoders.trainer import BATCH, TranscoderTrainer
from vitscope.transcoders.transcoder import Transcoder

EXPANSION = 8
CLASS_WEIGHT = 8
PASSES = 1.5
MEASURED_IMAGES = 64

Pairs = dict[int, Sequence[Tensor]]  # each MLP's input and output on one image


@dataclass(frozen=True)
class Settings:
    """As `train_transcoder` documents them."""

    activation: str
    features: int
    k: int
    steps: int | None
    class_weight: int
    diagonal: bool
    from_neurons: bool
    stream: bool
    keep_activations: bool
    batch_size: int
    seed: int


def choose_size(model: Model, features: int | None, k: int | None) -> tuple[int, int]:
    """Each layer's number of features and of active ones, with the defaults filled in."""
    width = len(mlp_gains(model)[0])
    features = features or EXPANSION * width
    k = k or max(min(width // 3, 128, features // 2), 1)
    if k > features:
        raise InputError(f"k is {k}, and there are only {features} features. Give a smaller --k.")
    return features, k


def memory_needed(depth: int, width: int, features: int, k: int, diagonal: bool) -> tuple[int, int]:
    """The number of weights, and the bytes that training them takes besides the model and the shuffle buffer."""
    weights = (depth + (depth if diagonal else depth * (depth + 1) // 2)) * features * width
    # Each weight has a gradient and two moments, and three of those four are copied to write a checkpoint.
    return weights, 4 * 7 * weights + BATCH * (depth * (32 * width + 64 * k) + 8 * features)


def train(run: Run, model: Model, examples: Sequence[Example], settings: Settings) -> Transcoder:
    with differentiable():
        job = training(
            run,
            model,
            examples,
            None,
            stream=settings.stream,
            keep=settings.keep_activations,
            batch_size=settings.batch_size,
            seed=settings.seed,
            reader=mlp_pairs,
            plan=partial(_check_plan, run, settings),
        )
        job, model = replace(job, fitting=job.fitting + job.tuning), job.source.model  # nothing is searched for
        steps = settings.steps or job.usual_steps(PASSES, BATCH)
        class_weight = settings.class_weight if model.num_prefix_tokens else 1
        layers = _fit(job, settings, steps, class_weight)
        scores = _measure(job, layers)
    details = {
        "activation": settings.activation,
        "class_weight": class_weight,
        "diagonal": settings.diagonal,
        "steps": steps,
        "seed": settings.seed,
        "from_neurons": settings.from_neurons,
        "images": len(job.fitting),
        "held_out_images": min(len(job.held_out), MEASURED_IMAGES),
        "r2": fmean(row["r2"] for row in scores),
        "cosine": fmean(row["cosine"] for row in scores),
    }
    return Transcoder(layers, model.snapshot(), dict(enumerate(scores)), details, model=model)


def _check_plan(run: Run, settings: Settings, source: Activations) -> None:
    """Refuse a size that does not fit, and say what one that does will take."""
    gains, device = mlp_gains(source.model), source.model.device
    weights, needed = memory_needed(len(gains), len(gains[0]), settings.features, settings.k, settings.diagonal)
    activation_bytes = len(source.examples) * source.image_bytes
    if device.type == "cpu":
        needed += min(max(BUFFER_BYTES, 64 * source.image_bytes), activation_bytes)
    check_memory(device, needed, "Give fewer --features.")
    disk = "" if settings.stream else f", and {activation_bytes / 1e9:.1f} GB of disk"
    run.say(f"{weights / 1e6:,.1f} million weights. Training needs about {needed / 1e9:.1f} GB of memory{disk}.")


def _fit(job: Training, settings: Settings, steps: int, class_weight: int) -> dict[int, Layer]:
    gains = mlp_gains(job.source.model)
    trainer = TranscoderTrainer(
        torch.stack(list(job.sample(job.fitting[:128]).values())),
        settings.features,
        settings.k,
        settings.activation,
        steps,
        diagonal=settings.diagonal,
        seed=settings.seed,
        group=job.run.group,
        neurons=mlp_neurons(job.source.model, len(gains[0])) if settings.from_neurons else None,
    )
    checkpoint_key = (
        settings.activation,
        settings.features,
        settings.k,
        steps,
        class_weight,
        settings.diagonal,
        settings.from_neurons,
    )
    job.fit([trainer], checkpoint_key, class_weight)
    layers = trainer.finished()
    for layer, gain in zip(layers.values(), gains, strict=True):
        layer.gain.copy_(gain)
    return layers


def _measure(job: Training, layers: Mapping[int, Layer]) -> list[dict[str, float]]:
    """Set each layer's means from training images, and score it on the held-out ones."""
    usual, held_out = job.fitting[: 2 * MEASURED_IMAGES], job.held_out[:MEASURED_IMAGES]
    has_class = job.source.model.num_prefix_tokens > 0
    fired = {index: torch.zeros_like(layer.bias) for index, layer in layers.items()}

    def sums_of(image: Pairs) -> contributions.Sums:
        codes = {index: layers[index].codes(x) for index, (x, _) in image.items()}
        return contributions.measure(layers, codes, {index: y for index, (_, y) in image.items()}, has_class)

    with job.run.bar("Measuring", len(usual) + len(held_out)) as advance:
        for image in _read_pairs(job.source, usual, advance):
            for index, (x, y) in image.items():
                layer, z = layers[index], layers[index].encode(x)
                fired[index] += z[0].abs().amax(0)
                for means, values in ((layer.usual_codes, z[0]), (layer.usual_outputs, y[0])):
                    means += torch.stack([values[0], values[int(has_class) :].mean(0)]) / len(usual)
        sums = contributions.add_up(map(sums_of, _read_pairs(job.source, held_out, advance)))
    fits = zip(contributions.fit_scores(sums), fired.values(), strict=True)
    return [{**fit, "dead": peaks.eq(0).float().mean().item()} for fit, peaks in fits]


def _read_pairs(source: Activations, images: Sequence[int], advance: Callable[[int], None]) -> Iterator[Pairs]:
    for image in sorted(images):
        stored = source.read([image])
        yield {index: packed.unpack(source.model.device).chunk(2, dim=-1) for index, packed in stored.items()}
        advance(1)
