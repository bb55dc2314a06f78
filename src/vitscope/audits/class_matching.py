"""One numbering for the classes of two classifiers, which are matched by name."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from vitscope.data.dataset import check_labels
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.targets.labels import distinct_names, label_class
from vitscope.targets.resolving import class_index, is_imagenet


@dataclass(frozen=True)
class ClassMatch:
    """The classes of two models.

    Attributes:
        names: The first model's classes in its own order, followed by any that only the second model has.
        of_after: For each output of the second model, its index in `names`.
    """

    names: list[str]
    of_after: Tensor


def check_classifier(model: Model) -> None:
    if model.labels is None or model.num_outputs < 2:
        remedy = "Give it labels." if model.text else "Fit a head with 'vitscope probe DATA --model ID'."
        raise InputError(f"{model.name} has no classes to predict. {remedy}")


def match_classes(before: Model, after: Model) -> ClassMatch:
    """Raise unless one of the models has all the classes of the other."""
    check_classifier(before)
    check_classifier(after)
    if before.labels == after.labels or (is_imagenet(before) and is_imagenet(after)):
        of_after = list(range(after.num_outputs))
    elif after.num_outputs <= before.num_outputs:
        of_after = _places(after, before)
    else:
        known = {output: place for place, output in enumerate(_places(before, after))}
        others = iter(range(before.num_outputs, after.num_outputs))
        of_after = [known[output] if output in known else next(others) for output in range(after.num_outputs)]
    added = [name for name, place in zip(after.labels or (), of_after, strict=True) if place >= before.num_outputs]
    return ClassMatch(distinct_names([*(before.labels or ()), *added]), torch.tensor(of_after))


def shared_classes(before: Model, after: Model, match: ClassMatch, examples: Sequence[Example]) -> Tensor | None:
    """Return each image's class, which both models must have, or None if no image has a label."""
    if all(example.label is None for example in examples):
        return None
    check_labels(examples)
    labels = [str(example.label) for example in examples]
    places = {
        label: label_class(before, label, each) for label, each in dict(zip(labels, examples, strict=True)).items()
    }
    if missing := set(places.values()) - set(match.of_after.tolist()):
        raise InputError(
            f"The data have images of {match.names[min(missing)]!r}, but {after.name} has no such class. "
            "Give images of the classes that both models have."
        )
    return torch.tensor([places[label] for label in labels])


def _places(fewer: Model, more: Model) -> list[int]:
    """Return the output of `more` for each class of `fewer`."""
    places: list[int] = []
    for name in fewer.labels or ():
        place = _output_named(more, name)
        if place is None or place in places:
            raise InputError(
                f"The classes cannot be matched: {fewer.name} has {name!r}, which does not match exactly one class "
                f"of {more.name}. Give both the same names, with --labels-a or --labels-b, or with load(..., labels=)."
            )
        places.append(place)
    return places


def _output_named(model: Model, name: str) -> int | None:
    """Case, underscores and synonyms do not matter. A name that is a number is not treated as an index."""
    if name in (model.labels or ()) or not name.strip().isdecimal():
        with suppress(InputError):
            return class_index(model, name)
    return None
