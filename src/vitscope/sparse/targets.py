"""Resolving targets that may be features. A feature is explained through the model truncated after its block."""

from collections.abc import Sequence
from typing import Any

from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.ids import FeatureId, is_feature_id
from vitscope.targets.resolving import Target, Targets, resolve
from vitscope.targets.similarity import Similar


def by_layer(model: Model, wanted: Sequence[Any], features: Dictionary | None) -> list[list[int]]:
    """Group the targets, as indices into `wanted`, so that each group can be read from one model."""
    groups: dict[tuple[int | None, bool], list[int]] = {}
    for position, target in enumerate(wanted):
        is_feature = is_feature_id(target) and target not in (model.labels or ())
        if is_feature and features is None:
            raise InputError(f"{target} is a feature id. Give the folder of its features with --features DIR.")
        layer = FeatureId.parse(target).layer if is_feature else None
        groups.setdefault((layer, isinstance(target, Similar)), []).append(position)
    return list(groups.values())


def resolve_any(model: Model, wanted: Sequence[Any], features: Dictionary | None) -> tuple[Model, Targets]:
    """For one group of `by_layer`, return the model to read the targets from, and the resolved targets."""
    by_layer(model, wanted, features)
    if features is None or not wanted or not is_feature_id(wanted[0]) or wanted[0] in (model.labels or ()):
        return resolve(model, wanted)
    ids = [features.find(target) for target in wanted]
    distinct = list(dict.fromkeys(ids))
    return features.as_model(model, distinct), Targets(Target(distinct.index(feature)) for feature in ids)


def resolve_each(model: Model, wanted: Sequence[Any], features: Dictionary | None) -> list[tuple[Model, Target]]:
    """For each target, return the model to read it from, and the resolved target."""
    resolved: dict[int, tuple[Model, Target]] = {}
    for group in by_layer(model, wanted, features):
        reader, targets = resolve_any(model, [wanted[position] for position in group], features)
        resolved |= {position: (reader, target) for position, target in zip(group, targets, strict=True)}
    return [resolved[position] for position in range(len(wanted))]
