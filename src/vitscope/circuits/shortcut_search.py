"""The search for shortcut features. It makes two passes over the images, and both resume.

1. Estimate each class's reliance on every feature, and list the class's suspects.
2. Remove each candidate set of features from the model, and keep the set that helps the worst group most.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from vitscope.circuits.config import ShortcutsConfig
from vitscope.circuits.edits import make_edits, with_edits
from vitscope.circuits.objective import class_objective
from vitscope.circuits.reliance import reliance
from vitscope.circuits.shortcut_ranking import ClassTally, RemovalCandidates, loss, ranked
from vitscope.circuits.shortcuts_result import ClassSuspects, Place, Shortcuts, Suspect, edit_command
from vitscope.data.dataset import read_batches
from vitscope.data.example import OUTSIDE, Example, Input
from vitscope.data.synsets import short
from vitscope.errors import InputError
from vitscope.features.collection import Features
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for, predict
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.keys import stamp
from vitscope.runs.run import Run
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import feature_layers, grid_of
from vitscope.sparse.statistics import FeatureStats
from vitscope.targets.labels import classes_of

PLACES = 4  # example images kept for each suspect
BATCH = 8  # images in each pass through the model

ByClass = dict[int, list[Example]]


def search_shortcuts(
    run: Run,
    features: Features,
    model: Model,
    examples: Sequence[Example],
    indices: list[int],
    config: ShortcutsConfig,
) -> Shortcuts:
    """List the suspects of the classes with these `indices`, or of all classes if there are none."""
    layers = feature_layers(features, model, config.layers)
    all_classes = _by_class(run, model, examples)
    wanted = {index: all_classes[index] for index in sorted(indices or all_classes) if index in all_classes}
    if not wanted:
        raise InputError("The data have no image of that class. Choose another --target, or add images of it.")

    annotations = [
        (example.label, example.group, [(region.path, stamp(region.path)) for region in example.regions])
        for example in examples
    ]
    key = features.digest(), layers, indices, config.top, annotations
    checkpoint = checkpoint_for(run, model, examples, "reliance", *key)
    first_pass = _first_pass(run, checkpoint, features, model, wanted, layers, config.top)
    checkpoint = checkpoint_for(run, model, examples, "removals", config.suggest, *key)
    candidates = first_pass.removals.candidates(config.suggest)
    # Removals are tried on every class. A single class would gain from any removal that pushes all images towards it.
    suggested = _best_removal(run, checkpoint, features, model, all_classes, candidates)

    classes, places = [], []
    for (index, members), (evidence, rows, peaks) in zip(wanted.items(), first_pass.finished, strict=True):
        suspects = [Suspect(name=features.names.get(FeatureId.parse(row["id"])), **row) for row in rows]
        classes.append(ClassSuspects(short((model.labels or [])[index]), len(members), evidence, suspects))
        places.append([[Place(members[image], patch, weights) for image, patch, weights in top] for top in peaks])
    return Shortcuts(model.name, classes, suggested, places, model.preprocess, edit_command(features, model))


def _by_class(run: Run, model: Model, examples: Sequence[Example]) -> ByClass:
    """Sort the images by class. If there are no labels, each image goes to its predicted class."""
    if any(example.label is not None for example in examples):
        indices = classes_of(model, examples)
    else:
        indices = predict(run, model, examples, BATCH, "Predicting").argmax(1)
    by_class: ByClass = {}
    for index, example in zip(indices.tolist(), examples, strict=True):
        by_class.setdefault(index, []).append(example)
    return by_class


# A finished class, in types that a checkpoint can hold: its evidence, each suspect's fields, and each suspect's places.
_Listing = tuple[str, list[dict[str, Any]], list[list[tuple[int, int, Tensor]]]]


@dataclass
class _FirstPass:
    """The state of the first pass. `tally` belongs to the class in progress."""

    removals: RemovalCandidates
    finished: list[_Listing] = field(default_factory=list)
    tally: ClassTally | None = None

    @property
    def tallied(self) -> int:
        return self.tally.images if self.tally else 0


def _first_pass(
    run: Run, checkpoint: Checkpoint, features: Features, model: Model, classes: ByClass, layers: list[int], top: int
) -> _FirstPass:
    # Gradient estimates only hold across a few blocks, so the candidates come from the last third of the model.
    first_late = min(2 * len(model.blocks) // 3, layers[-1])
    fresh = _FirstPass(RemovalCandidates([layer for layer in layers if layer >= first_late]))
    state: _FirstPass = (
        checkpoint.read(model.device, [_FirstPass, ClassTally, RemovalCandidates, FeatureStats]) or fresh
    )
    rest = list(classes.items())[len(state.finished) :]
    with run.bar("Measuring reliance", sum(len(members) for _, members in rest) - state.tallied) as advance:
        for index, members in rest:
            for examples, images, pixels in read_batches(
                members[state.tallied :], model.preprocess, _batch_size(model), photos=True
            ):
                by_image = reliance(class_objective(model, index), features, layers, pixels)
                for example, image, weights in zip(examples, images, by_image, strict=True):
                    state.tally = state.tally or ClassTally(
                        {layer: grid_of(model, nodes.x, pixels.shape[1:]) for layer, nodes in weights.nodes.items()}
                    )
                    state.tally.add(weights, example.group, _outside(model, example, image))
                checkpoint.keep(lambda: state)
                advance(len(examples))
            assert state.tally is not None
            state.finished.append(_listing(state.tally, top))
            state.removals.add(state.tally)
            state.tally = None
    checkpoint.keep(lambda: state, now=True)
    return state


def _batch_size(model: Model) -> int:
    return BATCH if model.structure.takes_batches else 1


def _outside(model: Model, example: Example, image: Input) -> Tensor | None:
    masks = [region.mask(image, model.preprocess) != OUTSIDE for region in example.regions]
    return ~torch.stack(masks).any(0) if masks else None


def _listing(tally: ClassTally, top: int) -> _Listing:
    evidence, scores = tally.suspicion()
    shares, by_group = tally.shares(), {group: tally.in_group(group) for group in tally.groups}
    rows, peaks = [], []
    for feature, score in ranked(scores, top):
        layer, number = feature
        rows.append(
            {
                "id": str(feature),
                "score": score,
                "reliance": shares[layer][number].item(),
                "by_group": {group: in_group[layer][number].item() for group, in_group in by_group.items()},
            }
        )
        stats = tally.stats[layer]
        peaks.append(
            [
                (peak.image, peak.patch, stats.map_of(number, peak.image).view(stats.grid).clone())
                for peak in stats.top(number, PLACES)
            ]
        )
    return evidence, rows, peaks


@torch.no_grad()
def _best_removal(
    run: Run,
    checkpoint: Checkpoint,
    features: Features,
    model: Model,
    classes: ByClass,
    candidates: list[tuple[FeatureId, ...]],
) -> list[str]:
    """Return the candidate whose removal gives the worst group the lowest loss, or nothing if none lowers it."""
    if not candidates:
        return []
    candidates = [(), *candidates]
    variants = [with_edits(model, make_edits(features, model, dict.fromkeys(removed, 0.0))) for removed in candidates]
    start = min(feature.layer for removed in candidates for feature in removed) - 1
    values: dict[tuple[int, str | None], list[Tensor]] = checkpoint.read(model.device) or {}
    labelled = [(index, example) for index, members in classes.items() for example in members]
    rest = labelled[sum(map(len, values.values())) :]
    with run.bar("Trying removals", len(rest)) as advance:
        for index, members in groupby(rest, itemgetter(0)):
            objective, left = class_objective(model, index), [example for _, example in members]
            for examples, _, pixels in read_batches(left, model.preprocess, _batch_size(model)):
                x = model.hidden_states(pixels, [start])[start] if start >= 0 else None
                outputs = [each(pixels) if x is None else each.read_out(x, pixels, after=start) for each in variants]
                by_image = torch.stack([objective(rows) for rows in outputs], dim=1)
                for example, row in zip(examples, by_image, strict=True):
                    values.setdefault((index, example.group), []).append(row)
                checkpoint.keep(lambda: values)
                advance(len(examples))
    worst = torch.tensor([list(map(loss, torch.stack(rows).T)) for rows in values.values()]).amax(0)
    return [str(feature) for feature in candidates[int(worst.argmin())]]
