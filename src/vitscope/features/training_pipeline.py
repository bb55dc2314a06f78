"""From a model and images to `Features`: collect activations, train an autoencoder for each block, and score them."""

import warnings
from collections.abc import Sequence

import torch

from vitscope.data.example import Example
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_scores import measure_features
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, KSearch, largest_k
from vitscope.features.collection import Features
from vitscope.features.config import FeatureTrainingConfig
from vitscope.features.nested_trainer import NestedTrainer, nested_k
from vitscope.models.model import Model
from vitscope.runs.memory import check_memory
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations
from vitscope.sparse.buffer import TokenGroups
from vitscope.sparse.training_data import TrainingData, prepare_training_data
from vitscope.sparse.training_loop import run_trainers
from vitscope.tracing.hooks import differentiable

EXPANSION = 4  # features for each channel
TUNING_TOKENS = 8192


def train_autoencoders(run: Run, model: Model, examples: Sequence[Example], config: FeatureTrainingConfig) -> Features:
    def check(activations: Activations) -> None:
        activations.model.network.check_resumable(activations.layers[0])
        check_size(activations, config.features or 0)

    with differentiable():
        data = prepare_training_data(run, model, examples, config, layers=config.layers, check=check)
        steps = config.steps or data.default_steps()
        plain_key = config.features, config.k, steps, config.fvu_limit
        nested = config.nested
        if nested is None:
            nested = config.k is None and config.max_fvu is None
        groups = TokenGroups.of(run.group, data.model.num_prefix_tokens > 0) if nested else None
        trainers = _make_trainers(data, config, steps, groups)
        run_trainers(data, trainers, (*plain_key, "nested") if nested else plain_key, groups=groups)

        details = {
            "images": len(data.train),
            "held_out_images": len(data.held_out),
            "steps": steps,
            "seed": data.seed,
            "nested": nested,
        }
        coders = {trainer.layer: trainer.coder for trainer in trainers}
        features = Features(coders, data.model.snapshot(), details=details, model=data.model)
        measure_features(run, features, data.activations, data.train, data.held_out)
    return features


def check_size(activations: Activations, features: int) -> None:
    """Raise unless each block's encoder and decoder fit in memory, with their gradients and Adam's two moments."""
    weights = sum(2 * features * width for _, width in activations.shapes.values())
    check_memory(activations.model.device, 4 * weights * torch.float32.itemsize, "Give fewer --features.")


def warn_if_fvu_is_missed(features: Features, config: FeatureTrainingConfig) -> None:
    """If k was searched for, name the blocks in which no k brought the FVU under the limit."""
    if config.k is not None or features.details["nested"]:
        return
    missed = {layer: scores for layer, scores in sorted(features.scores.items()) if scores["fvu"] >= config.fvu_limit}
    if not missed:
        return
    worst = max(missed.values(), key=lambda scores: scores["fvu"])
    overfitted = worst["fvu"] > 1.1 * worst["train_fvu"]
    images = features.details["images"]
    remedy = f"{images} images are too few, so give more." if overfitted else "Raise --steps or --features."
    warnings.warn(
        f"The held-out FVU is not under {config.fvu_limit} in blocks {list(missed)}. It is up to {worst['fvu']:.3f}, "
        f"against {worst['train_fvu']:.3f} on training images. {remedy}",
        stacklevel=3,
    )


def _make_trainers(
    data: TrainingData, config: FeatureTrainingConfig, steps: int, groups: TokenGroups | None
) -> list[AutoencoderTrainer]:
    """A trainer for each block. With `groups` they are nested."""
    initial = data.initial_tokens()
    tuning = {} if config.k or groups else data.sample_tokens(data.tuning, TUNING_TOKENS)
    trainers: list[AutoencoderTrainer] = []
    for layer, (tokens, width) in data.activations.shapes.items():
        most_for_data = len(data.train) * tokens // 512 * 16  # at least 32 tokens for each feature
        count = config.features or max(min(EXPANSION * width, most_for_data), 2 * (config.k or 8))
        is_last = layer == len(data.model.blocks) - 1
        default_k = nested_k(width, count, is_last) if groups else max(largest_k(width, count) // 2, 1)
        coder = Autoencoder.initial(standardise(initial[layer]).tokens, count, config.k or default_k, data.seed)
        if groups:
            trainers.append(NestedTrainer(coder, steps, data.run.group, layer, is_last, groups))
        else:
            search = None if config.k else KSearch(standardise(tuning[layer]).tokens, config.fvu_limit)
            trainers.append(AutoencoderTrainer(coder, steps, search, data.run.group, layer))
    return trainers
