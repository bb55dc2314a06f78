"""One pass over images, for the commands that show what features do on them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vitscope.api.passes import checkpoint_for
from vitscope.data.dataset import batches
from vitscope.data.example import Example
from vitscope.data.preprocess import Size
from vitscope.errors import InputError
from vitscope.features.dictionary import Dictionary
from vitscope.features.survey import Survey
from vitscope.models.layers import choose_layers
from vitscope.models.model import Model, check_finite
from vitscope.progress import progress_bar


def feature_layers(features: Dictionary, model: Model, layers: Any) -> list[int]:
    chosen = list(features) if layers is None else choose_layers(model, layers)
    for layer in chosen:
        features[layer]  # it raises for a block without features
    return chosen


def grid_of(model: Model, tokens: Tensor, size: Sequence[int]) -> Size:
    """The grid of a block's (tokens, width)."""
    _, rows, columns = model.on_grid(tokens[None, :, 0], size).shape
    return rows, columns


def each_image(
    features: Dictionary,
    model: Model,
    examples: Sequence[Example],
    layers: Sequence[int],
    batch_size: int,
    progress: bool,
) -> Iterator[tuple[Image.Image, dict[int, Tensor]]]:
    """Each image as the model saw it, with the (tokens, width) that these layers encode."""
    size = None
    with progress_bar("Reading the images", len(examples), progress) as advance:
        for batch in batches(((example, example.read(model.preprocess)) for example in examples), batch_size):
            pixels = torch.stack([seen.pixels for _, seen in batch])
            if (size := size or pixels.shape[1:]) != pixels.shape[1:]:
                raise InputError(f"{batch[0][0].name} has another size than the first image. Give images of one size.")
            streams = features.inputs(model, pixels, layers)
            check_finite(model, streams, [example.name for example, _ in batch])
            for index, (_, seen) in enumerate(batch):
                own = {layer: x[index].float() for layer, x in streams.items()}
                yield model.preprocess.restore(seen.pixels), own
            advance(len(batch))


def survey_features(
    features: Dictionary,
    model: Model,
    examples: Sequence[Example],
    layers: Sequence[int],
    batch_size: int,
    progress: bool,
    folder: Path | None = None,
) -> tuple[dict[int, Survey], Size]:
    """Each layer's survey, without maps, and the size of the images. With a `folder`, a run that is stopped resumes."""
    checkpoint = checkpoint_for(folder, model, examples, "survey", features.key, layers)
    surveys: dict[int, Survey] = checkpoint.read(model.device, [Survey]) or {}
    _, *size = examples[0].read(model.preprocess).pixels.shape
    rest = examples[surveys[layers[0]].images if surveys else 0 :]
    for _, streams in each_image(features, model, rest, layers, batch_size, progress):
        for layer, x in streams.items():
            if layer not in surveys:
                surveys[layer] = Survey(features[layer].features, grid_of(model, x, size), x.device, maps=False)
            surveys[layer].add(features[layer].encode(x).abs())
        checkpoint.keep(lambda: surveys)
    return surveys, (size[0], size[1])
