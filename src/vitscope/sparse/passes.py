"""Running a model and its coders over images, for the commands that show where features fire."""

from collections.abc import Iterator, Sequence

from PIL import Image
from torch import Tensor

from vitscope.data.dataset import read_batches
from vitscope.data.example import Example
from vitscope.data.preprocess import Size
from vitscope.errors import InputError
from vitscope.models.layers import Layers, choose_layers
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for
from vitscope.models.requirements import check_finite
from vitscope.runs.run import Run
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.statistics import FeatureStats


def feature_layers(features: Dictionary, model: Model, layers: Layers) -> list[int]:
    """The numbers of the chosen blocks, each of which must have features. None chooses all that do."""
    chosen = list(features) if layers is None else choose_layers(model, layers)
    for layer in chosen:
        features[layer]  # it raises for a block without features
    return chosen


def grid_of(model: Model, tokens: Tensor, size: Sequence[int]) -> Size:
    """The rows and columns of patches in a block's (tokens, width), for images of this size."""
    _, rows, columns = model.on_grid(tokens[None, :, 0], size).shape
    return rows, columns


def each_image(
    run: Run,
    features: Dictionary,
    model: Model,
    examples: Sequence[Example],
    layers: Sequence[int],
    batch_size: int,
) -> Iterator[tuple[Image.Image, dict[int, Tensor]]]:
    """Yield each image as the model saw it, and for each layer the (tokens, width) that its coder reads."""
    size = None
    with run.bar("Reading the images", len(examples)) as advance:
        for batch, _, pixels in read_batches(examples, model.preprocess, batch_size):
            if (size := size or pixels.shape[1:]) != pixels.shape[1:]:
                raise InputError(f"{batch[0].name} differs in size from the first image. Give images of one size.")
            states = features.inputs(model, pixels, layers)
            check_finite(model, states, [example.name for example in batch])
            for index, image in enumerate(pixels):
                tokens = {layer: x[index].float() for layer, x in states.items()}
                yield model.preprocess.restore(image), tokens
            advance(len(batch))


def feature_stats(
    run: Run,
    features: Dictionary,
    model: Model,
    examples: Sequence[Example],
    layers: Sequence[int],
    batch_size: int,
) -> tuple[dict[int, FeatureStats], Size]:
    """Return each layer's statistics, without activation maps, and the images' height and width. It can resume."""
    checkpoint = checkpoint_for(run, model, examples, "statistics", features.key, layers)
    stats: dict[int, FeatureStats] = checkpoint.read(model.device, [FeatureStats]) or {}
    _, *size = examples[0].read(model.preprocess).pixels.shape
    rest = examples[stats[layers[0]].images if stats else 0 :]
    for _, states in each_image(run, features, model, rest, layers, batch_size):
        for layer, x in states.items():
            if layer not in stats:
                stats[layer] = FeatureStats(features[layer].features, grid_of(model, x, size), x.device, maps=False)
            stats[layer].add(features[layer].encode(x).abs())
        checkpoint.keep(lambda: stats)
    return stats, (size[0], size[1])
