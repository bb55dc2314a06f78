"""Learning a model's features: one autoencoder for each block, trained in step and then measured."""

import warnings
from dataclasses import dataclass

import torch

from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, Search, most_k
from vitscope.features.collection import Features
from vitscope.features.measures import measure
from vitscope.features.nested import NestedTrainer, Place
from vitscope.runs.memory import check_memory
from vitscope.sparse.activations import Activations
from vitscope.sparse.buffer import Runs
from vitscope.sparse.training_loop import Training

EXPANSION = 4
START_IMAGES = 128  # the first features lean towards their tokens


@dataclass(frozen=True)
class AutoencoderConfig:
    """As `train_features` takes them. Each None is chosen from the data."""

    features: int | None
    k: int | None
    steps: int | None
    max_fvu: float
    nested: bool | None


def check_size(source: Activations, features: int) -> None:
    """Each layer's encoder and decoder must fit in memory, with their gradients and Adam's two moments."""
    weights = sum(2 * features * width for _, width in source.shapes.values())
    check_memory(source.model.device, 4 * weights * torch.float32.itemsize, "Give fewer --features.")


def learn_features(training: Training, config: AutoencoderConfig) -> Features:
    k, model = config.k, training.source.model
    steps = config.steps or training.usual_steps()
    settings, nested = (config.features, k, steps, config.max_fvu), config.nested
    if nested is None:  # a run that the first release began stays what it was
        nested = not training.has_begun(settings)
    starts = training.sample(training.fitting[:START_IMAGES])
    tuning = {} if k or nested else training.sample(training.tuning, 8192)
    runs = Runs.of(training.run.group, model.num_prefix_tokens > 0) if nested else None
    trainers: list[AutoencoderTrainer] = []
    for layer, (tokens, width) in training.source.shapes.items():
        most_for_data = len(training.fitting) * tokens // 512 * 16
        count = config.features or max(min(EXPANSION * width, most_for_data), 2 * (k or 8))
        place = Place(layer, is_last=layer == len(model.blocks) - 1)
        first_k = k or (place.usual_k(width, count) if nested else max(most_k(width, count) // 2, 1))
        coder = Autoencoder.initial(standardise(starts[layer]).tokens, count, first_k, training.seed)
        if runs:
            trainers.append(NestedTrainer(coder, steps, training.run.group, place, runs))
        else:
            search = None if k else Search(standardise(tuning[layer]).tokens, config.max_fvu)
            trainers.append(AutoencoderTrainer(coder, steps, search, training.run.group, layer))
    training.fit(trainers, (*settings, "nested") if nested else settings, runs=runs)

    details = {
        "images": len(training.fitting),
        "held_out_images": len(training.held_out),
        "steps": steps,
        "seed": training.seed,
        "nested": nested,
    }
    coders = {trainer.layer: trainer.coder for trainer in trainers}
    features = Features(coders, model.snapshot(), details=details, model=model)
    measure(training.run, features, training.source, training.fitting, training.held_out)
    return features


def warn_of_misses(features: Features, max_fvu: float) -> None:
    """Name the blocks for which the search found no k that is good enough."""
    if missed := {layer: scores for layer, scores in sorted(features.scores.items()) if scores["fvu"] >= max_fvu}:
        worst = max(missed.values(), key=lambda scores: scores["fvu"])
        overfitted = worst["fvu"] > 1.1 * worst["train_fvu"]
        images = features.details["images"]
        remedy = f"{images} images are too few; give more." if overfitted else "Raise --steps or --features."
        warnings.warn(
            f"The held-out FVU is not under {max_fvu} for blocks {list(missed)}: up to {worst['fvu']:.3f}, against "
            f"{worst['train_fvu']:.3f} in training. {remedy}",
            stacklevel=3,
        )
