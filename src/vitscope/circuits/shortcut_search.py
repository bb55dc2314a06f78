"""The search for shortcuts, in two passes over the images that both resume.

1. Weigh every feature on every image of a class, and list the class's suspects.
2. Really remove each candidate set of features, and keep the one that helps the worst group most.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscope.circuits.edits import make_edits, with_edits
from vitscope.circuits.objective import class_objective
from vitscope.circuits.reliance import reliance
from vitscope.circuits.shortcuts import ClassTally, Remedies, loss, ranked
from vitscope.data.dataset import read_batches
from vitscope.data.example import OUTSIDE, Example, Input
from vitscope.data.synsets import short
from vitscope.errors import InputError
from vitscope.features.collection import Features
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for, predict
from vitscope.runs.checkpoints import Checkpoint
from vitscope.runs.keys import stamp
from vitscope.runs.records import Record
from vitscope.runs.run import Run
from vitscope.sparse.ids import FeatureId
from vitscope.sparse.passes import grid_of
from vitscope.sparse.statistics import FeatureStats
from vitscope.targets.labels import classes_of

PLACES = 4  # kept for each suspect
BATCH = 8  # images

ByClass = dict[int, list[Example]]


@dataclass(frozen=True)
class SearchSettings:
    """Those of `find_shortcuts`. No `classes` means all."""

    layers: list[int]
    classes: list[int]
    top: int
    suggest: int


class Place(NamedTuple):
    """Where a feature mattered."""

    example: Example
    patch: int  # the one where it mattered most
    weights: Tensor  # (rows, columns)


@dataclass(frozen=True, eq=False)
class Suspect(Record):
    """A feature that a class relies on, and that looks spurious.

    id, name:  the feature's.
    score:     what the class's suspects are ranked by.
    reliance:  its importance for the class, as a share of its layer's total.
    by_group:  the same within each group.
    """

    id: str
    name: str | None
    score: float
    reliance: float
    by_group: dict[str, float]


@dataclass(frozen=True, eq=False)
class ClassSuspects(Record):
    """The suspects of one class.

    label:     the class.
    images:    how many it has.
    evidence:  what the ranking rests on: "groups", "masks" or "reliance".
    features:  the suspects, the likeliest first.
    """

    label: str
    images: int
    evidence: str
    features: list[Suspect]


class Findings(NamedTuple):
    classes: list[ClassSuspects]
    places: list[list[list[Place]]]  # by class, then by suspect
    suggested: list[str]


def search_shortcuts(
    run: Run, features: Features, model: Model, examples: Sequence[Example], settings: SearchSettings
) -> Findings:
    all_classes = _by_class(run, model, examples)
    wanted = {index: all_classes[index] for index in sorted(settings.classes or all_classes) if index in all_classes}
    if not wanted:
        raise InputError("The data have no image of that class. Choose another --target, or add some.")

    annotations = [
        (example.label, example.group, [(region.path, stamp(region.path)) for region in example.regions])
        for example in examples
    ]
    key = features.digest(), settings.layers, settings.classes, settings.top, annotations
    weighing = _weigh(run, checkpoint_for(run, model, examples, "weighing", *key), features, model, wanted, settings)
    checkpoint = checkpoint_for(run, model, examples, "removals", settings.suggest, *key)
    candidates = weighing.remedies.candidates(settings.suggest)
    # On every class: one alone would be helped by any removal that pushes all images towards it.
    suggested = _best_remedy(run, checkpoint, features, model, all_classes, candidates)

    classes, places = [], []
    for (index, members), (evidence, rows, peaks) in zip(wanted.items(), weighing.finished, strict=True):
        suspects = [Suspect(name=features.names.get(FeatureId.parse(row["id"])), **row) for row in rows]
        classes.append(ClassSuspects(short((model.labels or [])[index]), len(members), evidence, suspects))
        places.append([[Place(members[image], patch, weights) for image, patch, weights in top] for top in peaks])
    return Findings(classes, places, suggested)


def _by_class(run: Run, model: Model, examples: Sequence[Example]) -> ByClass:
    """Images with no labels count for their predicted class."""
    if any(example.label is not None for example in examples):
        indices = classes_of(model, examples)
    else:
        indices = predict(run, model, examples, BATCH, "Predicting").argmax(1)
    by_class: ByClass = {}
    for index, example in zip(indices.tolist(), examples, strict=True):
        by_class.setdefault(index, []).append(example)
    return by_class


# A finished class in the plain types that a checkpoint holds: its evidence, each suspect's fields, and their places.
_Listing = tuple[str, list[dict[str, Any]], list[list[tuple[int, int, Tensor]]]]


@dataclass
class _Weighing:
    """The state of the first pass. `tally` is that of the class in hand."""

    remedies: Remedies
    finished: list[_Listing] = field(default_factory=list)
    tally: ClassTally | None = None

    @property
    def tallied(self) -> int:
        return self.tally.images if self.tally else 0


def _weigh(
    run: Run, checkpoint: Checkpoint, features: Features, model: Model, classes: ByClass, settings: SearchSettings
) -> _Weighing:
    # Estimates hold only a few blocks deep, so remedies keep to the last third.
    first_late = min(2 * len(model.blocks) // 3, settings.layers[-1])
    fresh = _Weighing(Remedies([layer for layer in settings.layers if layer >= first_late]))
    state: _Weighing = checkpoint.read(model.device, [_Weighing, ClassTally, Remedies, FeatureStats]) or fresh
    rest = list(classes.items())[len(state.finished) :]
    with run.bar("Weighing features", sum(len(members) for _, members in rest) - state.tallied) as advance:
        for index, members in rest:
            for examples, images, pixels in read_batches(members[state.tallied :], model.preprocess, _at_once(model)):
                by_image = reliance(class_objective(model, index), features, settings.layers, pixels)
                for example, image, weights in zip(examples, images, by_image, strict=True):
                    state.tally = state.tally or ClassTally(
                        {layer: grid_of(model, nodes.x, pixels.shape[1:]) for layer, nodes in weights.nodes.items()}
                    )
                    state.tally.add(weights, example.group, _outside(model, example, image))
                checkpoint.keep(lambda: state)
                advance(len(examples))
            assert state.tally is not None
            state.finished.append(_listing(state.tally, settings.top))
            state.remedies.add(state.tally)
            state.tally = None
    checkpoint.keep(lambda: state, now=True)
    return state


def _at_once(model: Model) -> int:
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
def _best_remedy(
    run: Run,
    checkpoint: Checkpoint,
    features: Features,
    model: Model,
    classes: ByClass,
    candidates: list[tuple[FeatureId, ...]],
) -> list[str]:
    """The candidate whose real removal gives the worst group the least loss; none, unless that is less than before."""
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
            for examples, _, pixels in read_batches(left, model.preprocess, _at_once(model)):
                x = model.hidden_states(pixels, [start])[start] if start >= 0 else None
                outputs = [each(pixels) if x is None else each.read_out(x, pixels, after=start) for each in variants]
                by_image = torch.stack([objective(rows) for rows in outputs], dim=1)
                for example, row in zip(examples, by_image, strict=True):
                    values.setdefault((index, example.group), []).append(row)
                checkpoint.keep(lambda: values)
                advance(len(examples))
    worst = torch.tensor([list(map(loss, torch.stack(rows).T)) for rows in values.values()]).amax(0)
    return [str(feature) for feature in candidates[int(worst.argmin())]]
