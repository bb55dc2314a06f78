"""Training a grid of autoencoders, to see how the error falls with the number of features and with k."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, product

from vitscope.data.example import Example
from vitscope.features.autoencoder import Autoencoder, standardise
from vitscope.features.autoencoder_scores import fvu_and_fired
from vitscope.features.autoencoder_trainer import AutoencoderTrainer, largest_k
from vitscope.features.config import SweepConfig
from vitscope.features.scaling_law import fit_law
from vitscope.features.sweep_result import LayerSweep, Sweep, SweepPoint
from vitscope.features.training_pipeline import check_size
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.config import check_k_fits
from vitscope.sparse.training_data import prepare_training_data
from vitscope.sparse.training_loop import run_trainers
from vitscope.tracing.hooks import differentiable


def run_sweep(run: Run, model: Model, examples: Sequence[Example], config: SweepConfig) -> Sweep:
    layers = len(model.blocks) // 2 if config.layers is None else config.layers
    total_features = sum(set(config.features or ())) * (len(set(config.k)) if config.k else 3)
    check = partial(check_size, features=total_features)
    with differentiable():
        data = prepare_training_data(run, model, examples, config, layers=layers, check=check)
        steps, initial = config.steps or data.default_steps(), data.initial_tokens()
        grids, trainers = {}, {}
        for layer, (_, width) in data.activations.shapes.items():
            tokens, grids[layer] = standardise(initial[layer]).tokens, _grid(config, width)
            coders = [Autoencoder.initial(tokens, features, k, data.seed) for features, k in grids[layer]]
            trainers[layer] = [AutoencoderTrainer(coder, steps, group=run.group, layer=layer) for coder in coders]
        run_trainers(data, list(chain(*trainers.values())), ("sweep", config.features, config.k, steps))

        results = {}
        for layer, held_out in data.activations.read(sorted(data.held_out)).items():
            points = [
                SweepPoint(int(features), int(k), fvu_and_fired(trainer.coder, held_out)[0])
                for (features, k), trainer in zip(grids[layer], trainers[layer], strict=True)
            ]
            results[str(layer)] = LayerSweep(points, fit_law(points))
    return Sweep(model.name, steps, results)


def _grid(config: SweepConfig, width: int) -> list[tuple[int, int]]:
    """The (features, k) of each autoencoder for a block of this width."""
    sizes = sorted(set(config.features or (width, 2 * width, 4 * width)))
    ks = sorted(set(config.k or (max(largest_k(width, sizes[0]) // divisor, 1) for divisor in (8, 3, 1))))
    check_k_fits(ks[-1], sizes[0])
    return list(product(sizes, ks))
