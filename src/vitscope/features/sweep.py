"""A grid of autoencoders, to see how the error falls with the number of features and with k."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from vitscope.errors import InputError
from vitscope.features import measures
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, most_k
from vitscope.features.scaling import ScalingLaw, fit_law
from vitscope.features.training import START_IMAGES
from vitscope.runs.records import Record
from vitscope.sparse.training_loop import Training


@dataclass(frozen=True, eq=False)
class SweepPoint(Record):
    """One autoencoder of the grid.

    features:  how many it has.
    k:         how many are active on a token.
    fvu:       on the held-out images.
    """

    features: int
    k: int
    fvu: float


@dataclass(frozen=True, eq=False)
class LayerSweep(Record):
    """The grid of one block.

    runs:  its autoencoders.
    law:   the scaling law that fits them best, or None if they are too few.
    """

    runs: list[SweepPoint]
    law: ScalingLaw | None


def sweep(
    training: Training, features: Sequence[int] | None, k: Sequence[int] | None, steps: int
) -> dict[str, LayerSweep]:
    """By default one, two and four times each block's width, and three values of k."""
    starts = training.sample(training.fitting[:START_IMAGES])
    trainers, grid = [], []
    for layer, (_, width) in training.source.shapes.items():
        sizes = sorted(set(features or (width, 2 * width, 4 * width)))
        actives = sorted(set(k or (max(most_k(width, sizes[0]) // share, 1) for share in (8, 3, 1))))
        if actives[-1] > sizes[0]:
            raise InputError(f"k is {actives[-1]}, and one size is {sizes[0]} features. Give a smaller --k.")
        start = standardise(starts[layer]).tokens
        for size, active in product(sizes, actives):
            coder = Autoencoder.initial(start, size, active, training.seed)
            trainers.append(AutoencoderTrainer(coder, steps, group=training.run.group, layer=layer))
            grid.append((size, active))
    training.fit(trainers, ("sweep", features, k, steps))

    layers = {}
    for layer, held_out in training.source.read(sorted(training.held_out)).items():
        points = [
            SweepPoint(int(size), int(active), measures.fit(trainer.coder, held_out)[0])
            for trainer, (size, active) in zip(trainers, grid, strict=True)
            if trainer.layer == layer
        ]
        layers[str(layer)] = LayerSweep(points, fit_law(points))
    return layers
