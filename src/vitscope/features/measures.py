"""What is measured once an autoencoder is trained: its error, its dead features, its baselines, its effect."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.dataset import read_pixels
from vitscope.features.autoencoder import Autoencoder, Baseline
from vitscope.features.collection import Features
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations, Packed
from vitscope.targets.labels import known_classes

BASELINE_IMAGES = 128
EFFECT_IMAGES = 32
AT_ONCE = 8  # images


def measure(run: Run, features: Features, source: Activations, typical: Sequence[int], held_out: Sequence[int]) -> None:
    """Set each layer's baselines from the `typical` images, and its scores from the held-out ones."""
    model = source.model
    images = sorted(held_out[:EFFECT_IMAGES]) + sorted(held_out[EFFECT_IMAGES:])
    classes = known_classes(model, [source.examples[index] for index in images[:EFFECT_IMAGES]])
    original = None
    whole = (
        [source.examples[index] for index in images[:EFFECT_IMAGES]] if model.structure.why_not("read-out") else None
    )
    inputs = source.size if whole is None else read_pixels(whole, model.preprocess)
    with run.bar("Measuring", len(features)) as advance:
        for layer in reversed(list(features)):  # from the last, the original outputs cost least
            coder = features[layer]
            train_tokens = source.read(sorted(typical[:BASELINE_IMAGES]), [layer])[layer]
            test_tokens = source.read(images, [layer])[layer]
            coder.baseline, fired_in_train = medians(coder, train_tokens)
            fvu, fired_in_test = fit(coder, test_tokens)
            few = Packed(*(part[:EFFECT_IMAGES] for part in test_tokens))
            if original is None:
                original = outputs_from(model, layer, few, inputs, None)
            changed = outputs_from(model, layer, few, inputs, coder)
            features.scores[layer] = {
                "fvu": fvu,
                "train_fvu": fit(coder, Packed(*(part[::4] for part in train_tokens)))[0],
                "dead": 1 - torch.mean((fired_in_train | fired_in_test).float()).item(),
                **effect(model, original, changed, classes),
            }
            advance(1)


def images_of(packed: Packed, device: torch.device, count: int = AT_ONCE) -> Iterator[Tensor]:
    for part in zip(*(tensor.split(count) for tensor in packed), strict=True):
        yield Packed(*part).unpack(device)


def fit(coder: Autoencoder, packed: Packed) -> tuple[float, Tensor]:
    """The FVU over all tokens of these images, in the coder's own units, and which features fired."""
    device = coder.decoder.device
    error = squares = 0.0
    total, fired = torch.zeros(coder.width, dtype=torch.float64), torch.zeros(coder.features, device=device)
    for x in images_of(packed, device):
        tokens = coder.prepare(x).tokens
        codes = coder.codes(tokens)
        error += (coder.decode(codes) - tokens).square().sum().item()
        squares += tokens.cpu().double().square().sum().item()
        total += tokens.cpu().double().sum(0)
        fired += codes.active.totals(codes.values)
    variance = squares - total.square().sum().item() / packed.scales.numel()
    return error / max(variance, 1e-30), fired > 0


def medians(coder: Autoencoder, packed: Packed) -> tuple[Baseline, Tensor]:
    """The baselines over these images, and which features fired."""
    baselines, fired = [], torch.zeros(coder.features, device=coder.decoder.device)
    by_position = Packed(*(part.transpose(0, 1) for part in packed))
    for x in images_of(by_position, coder.decoder.device):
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
def outputs_from(
    model: Model, layer: int, packed: Packed, inputs: torch.Size | Tensor, coder: Autoencoder | None
) -> Tensor:
    """The model's outputs when the block's output is these tokens, or their reconstruction.

    inputs: the images' size; or their pixels, for a model that has to be run whole.
    """
    parts = (coder.reconstruct(x) if coder else x for x in images_of(packed, model.device))
    sizes = inputs.split(AT_ONCE) if isinstance(inputs, Tensor) else repeat(inputs)
    return torch.cat([model.read_out(x, size, after=layer).cpu() for x, size in zip(parts, sizes, strict=False)])


def effect(model: Model, original: Tensor, changed: Tensor, classes: Tensor | None) -> dict[str, Any]:
    scores = {"output_cosine": F.cosine_similarity(original.flatten(1), changed.flatten(1)).mean().item()}
    if model.labels and model.num_outputs > 1 and original.ndim == 2:
        scores["agreement"] = (original.argmax(1) == changed.argmax(1)).float().mean().item()
        if classes is not None:
            scores["accuracy"] = (changed.argmax(1) == classes).float().mean().item()
            scores["original_accuracy"] = (original.argmax(1) == classes).float().mean().item()
    return scores
