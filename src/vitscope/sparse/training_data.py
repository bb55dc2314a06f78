"""`TrainingData`: the activations that sparse coders learn from, split into training, tuning and held-out images."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vitscope.data.dataset import check_files
from vitscope.data.example import Example
from vitscope.data.float_tensors import check_float_tensors
from vitscope.data.image_keys import images_stamp
from vitscope.errors import InputError
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.layers import Layers, choose_layers
from vitscope.models.model import Model
from vitscope.models.requirements import require_token_access
from vitscope.runs.keys import digest
from vitscope.runs.run import WORK, Run
from vitscope.sparse.activations import Activations, Packed, Reader, StoredActivations
from vitscope.sparse.base_trainer import BATCH
from vitscope.sparse.config import TrainingConfig
from vitscope.sparse.legacy_paths import legacy_activations_folder
from vitscope.sparse.views import extra_views

MAX_HELD_OUT = 200  # images; the tuning images have the same limit
INITIAL_IMAGES = 128  # the first weights are drawn from the tokens of this many training images


@dataclass
class TrainingData:
    """Made by `prepare_training_data`. An image is named by its index in `activations.examples`.

    Attributes:
        run: The run that trains on them.
        activations: The tokens of every image.
        train: The images to train on.
        tuning: The images on which k is chosen.
        held_out: The images that give the reported scores.
        folder: Where the activations are stored. Its name is a key of the model, the blocks and the images.
        seed: The seed of the split, of the first weights and of the order of the tokens.
        views: Crops and flips of the `train` images, which are trained on too.
    """

    run: Run
    activations: Activations
    train: list[int]
    tuning: list[int]
    held_out: list[int]
    folder: Path
    seed: int
    views: list[int]

    @property
    def model(self) -> Model:
        return self.activations.model

    def default_steps(self, passes: float = 5, batch: int = BATCH) -> int:
        """The number of steps for so many passes over the training tokens, from 300 to 30,000."""
        tokens = len(self.train + self.views) * max(tokens for tokens, _ in self.activations.shapes.values())
        return min(max(100 * round(passes * tokens / batch / 100), 300), 30_000)

    def initial_tokens(self) -> dict[int, Tensor]:
        """For each layer, the (tokens, width) from which a coder's first weights are drawn."""
        return self.sample_tokens(self.train[:INITIAL_IMAGES], 4096)

    def sample_tokens(self, images: Sequence[int], count: int) -> dict[int, Tensor]:
        """For each layer, about (count, width) tokens, spread evenly over these images."""
        tokens: dict[int, list[Tensor]] = {layer: [] for layer in self.activations.layers}
        generator = torch.Generator().manual_seed(self.seed)
        for image in sorted(images):
            for layer, packed in self.activations.read([image]).items():
                chosen = torch.randperm(packed.values.shape[1], generator=generator)[: count // len(images) + 1]
                tokens[layer].append(Packed(*(part[0, chosen] for part in packed)).unpack())
        return {layer: torch.cat(parts).to(self.model.device) for layer, parts in tokens.items()}


def prepare_training_data(
    run: Run,
    model: Model,
    examples: Sequence[Example],
    config: TrainingConfig,
    *,
    layers: Layers,
    check: Callable[[Activations], None],
    reader: Reader = Model.hidden_states,
    with_views: bool = False,
) -> TrainingData:
    """Collect the activations of some blocks, and split the images. Call it, and train, inside `differentiable()`.

    `check` sees the shapes of the activations before any long work begins, and raises if the job cannot be done.
    """
    if len(examples) < 3:
        raise InputError(
            f"{len(examples)} images are too few to train on and to hold some out. Give a few hundred or more."
        )
    model = with_fixed_size(require_token_access(model))
    check_float_tensors(examples, model.preprocess)
    blocks = choose_layers(model, layers)
    if run.progress:
        model.announce()
    kind = Activations if config.stream else StoredActivations
    views = extra_views(examples, model.preprocess) if with_views else []
    activations = kind(model, [*examples, *views] if views else examples, blocks, config.batch_size, reader)
    check(activations)
    check_files(run.group.share(examples), model.preprocess, masks=False, progress=run.progress)

    folder = _activations_folder(run, activations, examples, config.keep_activations)
    if isinstance(activations, StoredActivations):
        with run.bar("Collecting activations", len(activations.examples)) as advance:
            activations.collect(folder, run.group, advance)

    order = random.Random(config.seed).sample(range(len(examples)), len(examples))
    count = min(max(len(examples) // 10, 1), MAX_HELD_OUT)
    tuning, held_out, train = order[:count], order[count : 2 * count], order[2 * count :]
    starts = range(len(examples), len(activations.examples), len(examples))  # of each round of views
    train_views = [start + image for start in starts for image in train]
    return TrainingData(run, activations, train, tuning, held_out, folder, config.seed, train_views)


def _activations_folder(run: Run, activations: Activations, examples: Sequence[Example], keep: bool) -> Path:
    """Activations that are to be kept lie beside the run's own work folder, which a finished run removes."""
    if run.folder is None:
        return run.scratch()
    model = activations.model
    stamp = images_stamp(examples, model.preprocess, run.progress)
    key = model.fingerprint(), activations.shapes, stamp
    kept = f"{WORK}/{run.group.broadcast(digest(*key))}"
    legacy = legacy_activations_folder(model, activations.shapes, stamp)
    scratch = run.scratch(*key, move_from=kept if (run.folder / kept).is_dir() else legacy)
    if not keep:
        return scratch
    if run.group.is_main:
        run.adopt(scratch.relative_to(run.folder), run.folder / kept)
    run.group.barrier()
    return run.folder / kept
