"""From a model and images to `Features`: collect activations, train an autoencoder for each block, and score them."""

import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vitscope.data.example import Example
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_scores import measure_features, pca_fvu
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, KSearch, largest_k
from vitscope.features.chain import Chain
from vitscope.features.collection import Features
from vitscope.features.config import NESTED_METHOD, FeatureTrainingConfig
from vitscope.features.nested_trainer import NestedTrainer
from vitscope.features.stacks import in_stacks
from vitscope.models.model import Model
from vitscope.runs.memory import check_memory
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations
from vitscope.sparse.buffer import TokenGroups, buffer_bytes
from vitscope.sparse.training_data import TrainingData, prepare_training_data
from vitscope.sparse.training_loop import run_trainers
from vitscope.tracing.hooks import differentiable

EXPANSION = 4  # features for each channel
TUNING_TOKENS = 8192
PLAIN_PASSES, NESTED_PASSES = 5, 3  # over the training tokens
FIRST_K, LARGEST_K = 0.2, 2 / 3  # of the width, in nested training
MOST_COMPONENTS, CLEAR_MISS = 256, 1.1  # for `needs_basis`; found on DINOv2-S, which needs none, and on ViT-B/16


def train_autoencoders(run: Run, model: Model, examples: Sequence[Example], config: FeatureTrainingConfig) -> Features:
    def check(activations: Activations) -> None:
        activations.model.network.check_resumable(activations.layers[0])
        check_size(activations, config.features or 0, copies=6 if config.is_nested else 4)

    with differentiable():
        data = prepare_training_data(
            run, model, examples, config, layers=config.layers, check=check, with_views=config.is_nested
        )
        steps = config.steps or data.default_steps(NESTED_PASSES if config.is_nested else PLAIN_PASSES)
        key = config.features, config.k, steps, config.fvu_limit
        trainers: Sequence[AutoencoderTrainer]
        if config.is_nested:
            groups = TokenGroups.of(run.group, data.model.num_prefix_tokens > 0)
            trainers = nested = _nested_trainers(data, config, steps, groups)
            chain, learners = Chain(data, nested), in_stacks(nested)
            run_trainers(data, nested, (*key, NESTED_METHOD), groups=groups, closing=chain, learners=learners)
        else:
            trainers = _plain_trainers(data, config, steps)
            run_trainers(data, trainers, key, learners=in_stacks(trainers))

        details = {
            "images": len(data.train),
            "held_out_images": len(data.held_out),
            "steps": steps,
            "seed": data.seed,
            "nested": config.is_nested,
        }
        coders = {trainer.layer: trainer.coder for trainer in trainers}
        features = Features(coders, data.model.snapshot(), details=details, model=data.model)
        measure_features(run, features, data.activations, data.train, data.held_out)
    return features


def check_size(activations: Activations, features: int, copies: int = 4) -> None:
    """Raise unless the weights fit in memory, with a gradient and Adam's two moments. The chain adds two gradients."""
    weights = sum(2 * features * width for _, width in activations.shapes.values())
    needed = copies * weights * torch.float32.itemsize + buffer_bytes(activations)
    check_memory(activations.model.device, needed, "Give fewer --features or --layers.")


def warn_if_fvu_is_missed(features: Features, config: FeatureTrainingConfig) -> None:
    """If k was searched for, name the blocks in which no k brought the FVU under the limit."""
    if config.k is not None:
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


def _plain_trainers(data: TrainingData, config: FeatureTrainingConfig, steps: int) -> list[AutoencoderTrainer]:
    trainers = []
    for layer, initial, tuning, count in _blocks(data, config):
        largest = largest_k(initial.shape[1], count)
        coder = Autoencoder.initial(initial, count, config.k or max(largest // 2, 1), data.seed)
        search = None if tuning is None else KSearch(tuning, config.fvu_limit, largest)
        trainers.append(AutoencoderTrainer(coder, steps, search, data.run.group, layer))
    return trainers


def _nested_trainers(
    data: TrainingData, config: FeatureTrainingConfig, steps: int, groups: TokenGroups
) -> list[NestedTrainer]:
    """The model's last block keeps the largest k, because whatever its error node holds bypasses every circuit."""
    trainers = []
    for layer, initial, tuning, count in _blocks(data, config):
        first, largest = (max(min(int(share * initial.shape[1]), count // 2), 1) for share in (FIRST_K, LARGEST_K))
        is_last = layer == len(data.model.blocks) - 1
        k = config.k or (largest if is_last else first)
        with_basis = tuning is not None and needs_basis(initial, tuning, count, config.fvu_limit)
        coder = Autoencoder.initial(initial, count, k, data.seed, with_basis)
        search = None if tuning is None or is_last else KSearch(tuning, config.fvu_limit, largest)
        trainers.append(NestedTrainer(coder, steps, search, data.run.group, layer, groups, has_subsets=not is_last))
    return trainers


def needs_basis(initial: Tensor, tuning: Tensor, features: int, fvu_limit: float) -> bool:
    """Whether the tokens spread over so many directions that PCA clearly misses the limit with up to 256 of them.

    In such a block, features that start at single tokens end worse than PCA, even with a larger k. The basis takes at
    most half of the features.
    """
    width = initial.shape[1]
    components = min(int(LARGEST_K * width), MOST_COMPONENTS)
    return features >= 4 * width and pca_fvu([initial], [tuning], components) > CLEAR_MISS * fvu_limit


def _blocks(data: TrainingData, config: FeatureTrainingConfig) -> Iterator[tuple[int, Tensor, Tensor | None, int]]:
    """Yield each block, standardised tokens to start from and (unless k is given) to tune on, and its size."""
    initial = data.initial_tokens()
    tuning = {} if config.k else data.sample_tokens(data.tuning, TUNING_TOKENS)
    for layer, (tokens, width) in data.activations.shapes.items():
        most_for_data = len(data.train) * tokens // 512 * 16  # at least 32 tokens for each feature
        count = config.features or max(min(EXPANSION * width, most_for_data), 2 * (config.k or 8))
        yield layer, standardise(initial[layer]).tokens, standardise(tuning[layer]).tokens if tuning else None, count
