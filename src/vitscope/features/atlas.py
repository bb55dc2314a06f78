"""What an atlas shows of each unit: its statistics, its name and its classes. A unit is a feature or a raw neuron."""

import random
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor

from vitscope.data.dataset import read_pixels, sample
from vitscope.data.example import Example
from vitscope.data.synsets import readable
from vitscope.errors import InputError
from vitscope.features.autoencoder import standardise
from vitscope.features.clip_naming import KINDS, Namer
from vitscope.features.detector_scores import position_scores
from vitscope.features.promoted_classes import head_slopes
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.run import Run
from vitscope.sparse.crops import CROPS, crop
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.examples import TopExamples, remember
from vitscope.sparse.passes import each_image, grid_of
from vitscope.sparse.statistics import FeatureStats
from vitscope.targets.labels import label_class

UNITS = {"features": "#", "neurons": ":"}  # L6#12 is a feature, and L6:12 a channel of the same tokens
HEAD_IMAGES = 16  # the head's slopes are taken at the mean tokens of this many images
NAMED_ON_A_CPU = 16


def unit_id(layer: int, units: str, number: int | str = "") -> str:
    """The id of a unit. Without a number, it is the prefix that the ids of these units share."""
    return f"L{layer}{UNITS[units]}{number}"


def label_in_words(model: Model, example: Example) -> str:
    """An image's label as readable text. A class number or a WordNet id is replaced by the name of its class."""
    with suppress(InputError):
        if model.labels and str(example.label).isdecimal():
            return model.labels[label_class(model, str(example.label), example)]
    return readable(str(example.label))


class TokenActivations(NamedTuple):
    """One layer's (tokens, features), on the class and register tokens and on the patches."""

    prefix: Tensor
    patches: Tensor


class Thumbnails(Protocol):
    """Where small copies of the images are written as they are read, so that none has to stay in memory."""

    @property
    def name(self) -> str: ...

    def write_image(self, number: int, image: Image.Image, activations: Mapping[int, TokenActivations]) -> None:
        """Store one image, with its activations in each block."""

    def image(self, number: int) -> Image.Image: ...


@dataclass
class AtlasContents:
    """Filled in by `read_images`, and then optionally by `name_units`.

    Attributes:
        stats: The statistics of (block, "features") and then of (block, "neurons"), for each block.
        named: By a unit's id, its model-labelled name, kind and coherence.
    """

    features: Dictionary
    model: Model
    examples: list[Example]
    layers: list[int]
    stats: dict[tuple[int, str], FeatureStats] = field(default_factory=dict)
    named: dict[str, dict[str, Any]] = field(default_factory=dict)

    def resume(self, run: Run) -> tuple[Checkpoint, str | None]:
        """Load a stopped run's statistics. Return the checkpoint, and the name of that run's thumbnails."""
        checkpoint = checkpoint_for(run, self.model, self.examples, "atlas", self.features.key, self.layers)
        thumbnails_name, self.stats = checkpoint.read(self.model.device, [FeatureStats]) or (None, {})
        return checkpoint, thumbnails_name

    def read_images(self, run: Run, thumbnails: Thumbnails, checkpoint: Checkpoint, batch_size: int) -> None:
        """Add the images that `stats` does not cover yet."""
        stats = self.stats
        done = stats[self.layers[0], "features"].images if stats else 0
        rest = each_image(run, self.features, self.model, self.examples[done:], self.layers, batch_size)
        for number, (image, states) in enumerate(rest, done):
            activations = {}
            for layer in self.layers:
                x = states[layer]
                by_units = {"features": self.features[layer].encode(x).abs(), "neurons": standardise(x).tokens.relu()}
                for units, values in by_units.items():
                    if not number:
                        grid = grid_of(self.model, x, (image.height, image.width))
                        stats[layer, units] = FeatureStats(values.shape[1], grid, x.device)
                    stats[layer, units].add(values)
                codes, patches = by_units["features"], stats[layer, "features"].patches
                activations[layer] = TokenActivations(codes[:-patches], codes[-patches:])
            thumbnails.write_image(number, image, activations)
            self.keep(checkpoint, thumbnails)

    def keep(self, checkpoint: Checkpoint, thumbnails: Thumbnails, now: bool = False) -> None:
        checkpoint.keep(lambda: (thumbnails.name, self.stats), now=now)

    def name_units(self, run: Run, namer: Namer, thumbnails: Thumbnails, limit: int | None, seed: int) -> None:
        """Name `limit` random features and as many neurons in each block, and store the features' names."""
        limit = limit or (NAMED_ON_A_CPU if namer.model.device.type == "cpu" else None)
        chosen, positions = {}, []
        for (layer, units), stats in self.stats.items():
            nameable = ((stats.peaks > 0).sum(1) >= CROPS).nonzero()[:, 0].tolist()
            scores = position_scores(stats.frequencies)
            for unit in random.Random(seed + layer).sample(nameable, len(nameable))[:limit]:
                chosen[unit_id(layer, units, unit)] = stats, unit
                positions.append(scores[unit].item())

        settings = self.features.key, self.layers, limit, seed
        checkpoint = checkpoint_for(run, namer.model, self.examples, "naming", *settings)
        embeddings = checkpoint.read(namer.model.device) or []
        with run.bar("Naming", len(chosen) - len(embeddings)) as advance:
            for stats, unit in list(chosen.values())[len(embeddings) :]:
                crops = [crop(thumbnails.image(top.image), top.patch, stats.grid) for top in stats.top(unit, CROPS)]
                embeddings.append(namer.embed(crops))
                checkpoint.keep(lambda: embeddings)
                advance(1)
        self.named = dict(zip(chosen, namer.name(embeddings, positions) if chosen else [], strict=True))
        self._keep_names()

    def class_slopes(self) -> Tensor | None:
        """The head's (width, classes) slopes, or None if the model is not a classifier."""
        model = self.model
        if not model.labels or model.structure.why_not("read-out"):
            return None
        last, pixels = len(model.blocks) - 1, read_pixels(sample(self.examples, HEAD_IMAGES, 0), model.preprocess)
        tokens = torch.cat([model.hidden_states(part, [last])[last] for part in pixels.split(4)]).float().mean(0)
        is_one_vector = model.read_out(tokens[None], pixels.shape).ndim == 2
        return head_slopes(model, tokens, pixels.shape) if is_one_vector else None

    def image_labels(self) -> list[str | None]:
        """Each image's label in words."""
        first = {example.label: example for example in self.examples if example.label is not None}
        words = {label: label_in_words(self.model, example) for label, example in first.items()}
        return [None if example.label is None else words[example.label] for example in self.examples]

    def by_depth(self) -> tuple[dict[str, dict[str, int]], dict[str, dict[str, float]]]:
        """For each block with names: the number of features of each kind, and the units' mean coherence."""
        kinds, coherence = {}, {}
        for layer in self.layers:
            by_units = {units: self._named_among(layer, units) for units in UNITS}
            if all(by_units.values()):
                counts = Counter(entry["kind"] for entry in by_units["features"])
                kinds[str(layer)] = {kind: counts[kind] for kind in KINDS}
                coherence[str(layer)] = {
                    units: fmean(entry["coherence"] for entry in entries) for units, entries in by_units.items()
                }
        return kinds, coherence

    def remember_examples(self) -> None:
        """Store the top examples beside the features, for other pages to show."""
        by_layer = {layer: TopExamples.of(self.examples, self.stats[layer, "features"]) for layer in self.layers}
        remember(self.features, by_layer)

    def _named_among(self, layer: int, units: str) -> Sequence[dict[str, Any]]:
        return [entry for key, entry in self.named.items() if key.startswith(unit_id(layer, units))]

    def _keep_names(self) -> None:
        of_features = {key: entry for key, entry in self.named.items() if UNITS["features"] in key}
        try:
            self.features.names.update(model_labelled=of_features)
        except (OSError, InputError):
            warnings.warn(
                f"The names could not be saved in {self.features.folder}, so only this atlas has them. "
                "To have them on other pages too, use a writable copy of that folder.",
                stacklevel=5,
            )
