"""Measuring trained autoencoders: their error, dead features, baselines, and effect on the model's outputs."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.dataset import read_pixels
from vitscope.features.autoencoder import Autoencoder, Baseline
from vitscope.features.collection import Features
from vitscope.models.binary import has_separate_labels
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations, Packed
from vitscope.targets.labels import known_classes
from vitscope.tracing.hooks import Hooks, stream_out, with_stream_out

BASELINE_IMAGES = 128
EFFECT_IMAGES, CHAIN_IMAGES = 32, 100  # with one block replaced, and with all
CHUNK = 8  # images, or token positions, that are unpacked at once


def measure_features(
    run: Run, features: Features, activations: Activations, train: Sequence[int], held_out: Sequence[int]
) -> None:
    """Set each block's baseline from the `train` images, and its scores from the held-out images."""
    model = activations.model
    effect_images = sorted(held_out[:EFFECT_IMAGES])
    images = effect_images + sorted(held_out[EFFECT_IMAGES:])
    effect_examples = [activations.examples[index] for index in effect_images]
    classes = known_classes(model, effect_examples)
    inputs = _inputs(activations, effect_images)
    original = None
    with run.bar("Measuring", len(features)) as advance:
        for layer in reversed(list(features)):  # the original outputs are cheapest to get from the last block
            coder = features[layer]
            train_tokens = activations.read(sorted(train[:BASELINE_IMAGES]), [layer])[layer]
            test_tokens = activations.read(images, [layer])[layer]
            coder.baseline, fired_in_train = median_baseline(coder, train_tokens)
            fvu, fired_in_test = fvu_and_fired(coder, test_tokens)
            train_fvu, _ = fvu_and_fired(coder, Packed(*(part[::4] for part in train_tokens)))
            effect_tokens = Packed(*(part[:EFFECT_IMAGES] for part in test_tokens))
            if original is None:
                original = _outputs_from(model, layer, effect_tokens, inputs, None)
            changed = _outputs_from(model, layer, effect_tokens, inputs, coder)
            prepared = _prepared(coder, train_tokens), _prepared(coder, test_tokens)
            features.scores[layer] = {
                "fvu": fvu,
                "train_fvu": train_fvu,
                "dead": 1 - torch.mean((fired_in_train | fired_in_test).float()).item(),
                **({"pca_fvu": pca_fvu(*prepared, coder.k)} if coder.k else {}),
                **_effect_scores(model, original, changed, classes),
            }
            advance(1)
    features.details["all_replaced"] = scores_with_all_replaced(
        run, features, activations, sorted(held_out[:CHAIN_IMAGES])
    )


def scores_with_all_replaced(
    run: Run, features: Features, activations: Activations, images: Sequence[int]
) -> dict[str, Any]:
    """Score the model with every block replaced by its reconstruction. Each then reads the errors of those before."""
    model, (first, *rest), last = activations.model, features, max(features)

    def reconstruct(coder: Autoencoder, output: Any) -> Any:
        return with_stream_out(output, coder.reconstruct(stream_out(output)))

    originals, changed = [], []
    with run.bar("Replacing all blocks", len(images)) as advance:
        for start in range(0, len(images), CHUNK):
            chunk = images[start : start + CHUNK]
            tokens, inputs = activations.read(chunk, sorted({first, last})), _inputs(activations, chunk)
            originals.append(_outputs_from(model, last, tokens[last], inputs, None))
            with Hooks() as hooks:
                for layer in rest:
                    hooks.after(model.blocks[layer], partial(reconstruct, features[layer]), first=True)
                changed.append(_outputs_from(model, first, tokens[first], inputs, features[first]))
            advance(len(chunk))
    return {"images": len(images), **_effect_scores(model, torch.cat(originals), torch.cat(changed), None)}


def _inputs(activations: Activations, images: Sequence[int]) -> torch.Size | Tensor:
    """The size of the images, or their pixels for a model that cannot be started from a block."""
    if not activations.model.structure.why_not("read-out"):
        return activations.size
    return read_pixels([activations.examples[index] for index in images], activations.model.preprocess)


def pca_fvu(train: Iterable[Tensor], test: Iterable[Tensor], components: int) -> float:
    """The FVU on `test` of the first principal components of `train`. Both come in parts of (tokens, width)."""
    (mean, covariance), (test_mean, test_covariance) = _moments(train), _moments(test)
    left_out = torch.linalg.eigh(covariance).eigenvectors[:, : max(len(mean) - components, 0)]
    error = (left_out * (test_covariance @ left_out)).sum() + ((test_mean - mean) @ left_out).square().sum()
    return float(error / test_covariance.trace().clamp_min(1e-30))


def _moments(parts: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the covariance of the tokens."""
    count, total, products = 0, torch.zeros(()).double(), torch.zeros(()).double()
    for tokens in parts:
        count += len(tokens)
        total, products = total + tokens.sum(0).cpu().double(), products + (tokens.T @ tokens).cpu().double()
    mean = total / count
    return mean, products / count - mean.outer(mean)


def _prepared(coder: Autoencoder, packed: Packed) -> Iterator[Tensor]:
    return (coder.prepare(x).tokens for x in _unpacked(packed, coder.decoder.device))


def _unpacked(packed: Packed, device: torch.device) -> Iterator[Tensor]:
    """Yield the tokens in float32, a chunk of the first axis at a time."""
    for part in zip(*(tensor.split(CHUNK) for tensor in packed), strict=True):
        yield Packed(*part).unpack(device)


def fvu_and_fired(coder: Autoencoder, packed: Packed) -> tuple[float, Tensor]:
    """The FVU on (images, tokens, width), after `prepare`, and (features,) booleans: which features fired."""
    device = coder.decoder.device
    error = squares = 0.0
    total, fired = torch.zeros(coder.width, dtype=torch.float64), torch.zeros(coder.features, device=device)
    for tokens in _prepared(coder, packed):
        codes = coder.codes(tokens)
        error += (coder.decode(codes) - tokens).square().sum().item()
        squares += tokens.cpu().double().square().sum().item()
        total += tokens.cpu().double().sum(0)
        fired += codes.active.totals(codes.values)
    variance = squares - total.square().sum().item() / packed.scales.numel()
    return error / max(variance, 1e-30), fired > 0


def median_baseline(coder: Autoencoder, packed: Packed) -> tuple[Baseline, Tensor]:
    """The medians over the images of (images, tokens, width), and (features,) booleans: which features fired."""
    baselines, fired = [], torch.zeros(coder.features, device=coder.decoder.device)
    by_position = Packed(*(part.transpose(0, 1) for part in packed))
    for x in _unpacked(by_position, coder.decoder.device):  # (positions, images, width)
        tokens, mean, std = coder.prepare(x)
        codes = coder.codes(tokens)
        error = x - (std * coder.decode(codes) + mean).view(x.shape)
        fired += codes.active.totals(codes.values)
        dense = codes.dense().view(*x.shape[:2], -1)
        common = (2 * (dense > 0).sum(1) >= x.shape[1]).any(0)  # any other feature has the median 0
        typical = dense.new_zeros(len(x), coder.features)
        typical[:, common] = dense[..., common].median(1).values
        baselines.append((typical, error.median(1).values, x.median(1).values))
    return Baseline(*(torch.cat(parts) for parts in zip(*baselines, strict=True))), fired > 0


@torch.no_grad()
def _outputs_from(
    model: Model, layer: int, packed: Packed, inputs: torch.Size | Tensor, coder: Autoencoder | None
) -> Tensor:
    """The model's outputs if the block returned these tokens or, given a coder, their reconstruction."""
    parts = (coder.reconstruct(x) if coder else x for x in _unpacked(packed, model.device))
    sizes = inputs.split(CHUNK) if isinstance(inputs, Tensor) else repeat(inputs)
    return torch.cat([model.read_out(x, size, after=layer).cpu() for x, size in zip(parts, sizes, strict=False)])


def _effect_scores(model: Model, original: Tensor, changed: Tensor, classes: Tensor | None) -> dict[str, Any]:
    scores = {"output_cosine": F.cosine_similarity(original.flatten(1), changed.flatten(1)).mean().item()}
    if model.labels and has_separate_labels(model) and original.ndim == 2:
        threshold = 0.5 if model.link == "identity" else 0
        scores["agreement"] = ((original > threshold) == (changed > threshold)).all(1).float().mean().item()
    elif model.labels and model.num_outputs > 1 and original.ndim == 2:
        scores["agreement"] = (original.argmax(1) == changed.argmax(1)).float().mean().item()
        if classes is not None:
            scores["accuracy"] = (changed.argmax(1) == classes).float().mean().item()
            scores["original_accuracy"] = (original.argmax(1) == classes).float().mean().item()
    return scores
