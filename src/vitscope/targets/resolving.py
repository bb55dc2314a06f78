"""Turning the ways in which a user can name a target into one number for each image."""

import numbers
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vitscope.data.example import prepare
from vitscope.data.synsets import imagenet_classes, is_synset, readable, short
from vitscope.errors import InputError, did_you_mean
from vitscope.models.config import TEMPLATE
from vitscope.models.heads import with_head
from vitscope.models.model import Model
from vitscope.targets.dense import Detection, DetectionTarget, InRegion, RegionTarget
from vitscope.targets.similarity import Similar, SimilarTarget, embedding_model
from vitscope.targets.target import Target as Target


@dataclass(frozen=True)
class Contrast:
    """A target for `explain`: one class's score minus another's. It asks "why this class, and not that one?".

    Attributes:
        target: The class to explain, as an index, a label or a prompt.
        against: The class to subtract, in the same forms.
    """

    target: int | str
    against: int | str


TargetLike = int | str | Contrast | Similar | InRegion | Detection | Callable[[Tensor], Tensor] | None


class Targets(tuple[Target, ...]):
    """One target for each image of a batch."""

    def readable(self, outputs: Tensor) -> Tensor:
        """Return the outputs on the CPU if all targets are plain, so that a GPU is waited for once, not for each image.

        Any other target may hold tensors on the model's device.
        """
        return outputs.detach().cpu() if all(target.is_plain for target in self) else outputs

    def bind(self, outputs: Tensor) -> "Targets":
        """See `Target.bind`."""
        if outputs.ndim > 2 and any(target.is_plain for target in self):
            raise InputError(
                f"The model returns {tuple(outputs.shape[1:])} for each image. Give a function as the target."
            )
        rows = self.readable(outputs) if Target() in self else outputs
        return Targets(target.bind(row) for target, row in zip(self, rows, strict=True))

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return the scores. `outputs` may hold several repeats of the batch, one after the other."""
        return torch.stack([self[i % len(self)](row) for i, row in enumerate(outputs)])


def zero_shot(model: Model, labels: Sequence[str], template: str = TEMPLATE) -> Model:
    """A CLIP-like model as a classifier over `labels`."""
    assert model.text is not None
    if "{}" not in template:
        raise InputError(f"The template {template!r} has no {{}} for the label. Try {TEMPLATE!r}.")
    prompts = [template.replace("{}", label) for label in labels]
    return with_head(model, model.text.head(prompts), labels, "sigmoid" if model.text.sigmoid else "softmax")


def resolve(model: Model, wanted: Sequence[Any]) -> tuple[Model, Targets]:
    """Return the model to run, and the targets. For text targets, a CLIP-like model gets a head of those prompts."""
    wanted = [_parse(model, target) for target in wanted]
    if wanted and all(isinstance(target, Similar) for target in wanted):
        model, distinct = embedding_model(model), {id(target.image): target.image for target in wanted}
        made = {
            key: SimilarTarget.to(prepare(image, model.preprocess), model, image) for key, image in distinct.items()
        }
        return model, Targets(made[id(target.image)] for target in wanted)
    if model.text and model.labels is None:
        sides = [side for t in wanted for side in ((t.target, t.against) if isinstance(t, Contrast) else (t,))]
        if prompts := list(dict.fromkeys(side for side in sides if isinstance(side, str))):
            if not all(isinstance(side, str) for side in sides):
                raise InputError("Text prompts cannot be mixed with other targets. Give a prompt for every image.")
            model = zero_shot(model, prompts, "{}")
            if model.link != "sigmoid":  # a softmax over prompts would mean nothing
                model = model.derive(link="none")
    return model, Targets(_resolve(model, target) for target in wanted)


def class_index(model: Model, label: int | str, partial: bool = False) -> int:
    """Return the output for an index, a label, one of its synonyms or a synset.

    With `partial`, part of a label works.
    """
    labels = model.labels or []
    if isinstance(label, str):
        if label in labels and labels.count(label) == 1:
            return labels.index(label)
        if not re.fullmatch(r"-?\d+", label.strip()):
            return _index_of_name(model, label, partial)
    if not 0 <= int(label) < model.num_outputs:
        raise InputError(f"{model.name} has no class {label}. Give an index from 0 to {model.num_outputs - 1}.")
    return int(label)


def is_imagenet(model: Model) -> bool:
    """Whether the outputs are ImageNet's classes in their usual order."""
    labels = model.labels or []
    return len(labels) == 1000 and all(_fold(short(labels[i])) == name for i, name in ((0, "tench"), (1, "goldfish")))


def _parse(model: Model, target: Any) -> Any:
    if isinstance(target, Tensor) and target.numel() == 1 and not target.is_floating_point():
        return int(target)
    if isinstance(target, str):
        if target == "top" and target not in (model.labels or ()):
            return None
        if not target.strip():
            raise InputError("The target is empty. Give a class index, a label or a prompt.")
        if target.count(" vs ") == 1 and target not in (model.labels or ()):
            return Contrast(*(side.strip() for side in target.split(" vs ")))
    return target


def class_target(model: Model, index: int | None, against: int | None = None) -> Target:
    """Return a target for a class, in the form that suits this model's outputs. None means the top class."""
    if model.structure.task == "detection":
        return DetectionTarget(index, against, classes=len(model.labels or ()))
    if model.structure.task in ("segmentation", "depth"):
        return RegionTarget(index, against, is_depth=model.num_outputs == 1)
    return Target(index, against)


def _resolve_located(model: Model, target: InRegion | Detection) -> Target:
    of_class = _resolve(model, _parse(model, target.label))
    if isinstance(target, InRegion) and isinstance(of_class, RegionTarget):
        return replace(of_class, wanted=target.region)
    if isinstance(target, Detection) and isinstance(of_class, DetectionTarget):
        return replace(of_class, rank=target.rank)
    flag, kind = ("--region", "segmentation or depth map") if isinstance(target, InRegion) else ("--detection", "boxes")
    raise InputError(f"{model.name} returns no {kind}. Leave out {flag}, or choose another output with --output.")


def _resolve(model: Model, target: Any) -> Target:
    if isinstance(target, Target):
        return target
    if callable(target):
        return Target(function=target)
    if isinstance(target, InRegion | Detection):
        return _resolve_located(model, target)
    if model.labels is None and (target is None or (isinstance(target, str) and not target.isdecimal())):
        if model.text:
            raise InputError(f"{model.name} has no classes of its own. Give a prompt with --target, or --labels.")
        raise InputError(
            f"{model.name} has no head, so it has no classes. "
            "Fit one with 'vitscope probe DATA --model ID', or use --similar-to IMAGE."
        )
    if target is None:
        return class_target(model, None)
    if isinstance(target, Contrast):
        first, second = (class_index(model, side, partial=True) for side in (target.target, target.against))
        if first == second:
            raise InputError(f"Both sides of the contrast are class {first}. Name two different classes.")
        return class_target(model, first, second)
    if isinstance(target, str | numbers.Integral):
        return class_target(model, class_index(model, target if isinstance(target, str) else int(target), partial=True))
    raise InputError(f"{target!r} is not a target. Give a class index, a label, a Contrast or a function.")


def _index_of_name(model: Model, name: str, partial: bool) -> int:
    labels = model.labels or []
    if is_synset(name) and is_imagenet(model) and name in imagenet_classes():
        return list(imagenet_classes()).index(name)
    wanted = _fold(readable(name))
    names = [_fold(synonym) for synonym in wanted.split(",")] if is_synset(name) else [wanted]
    folded = [_fold(label) for label in labels]
    tests: list[Callable[[str], bool]] = [
        lambda label: label == wanted,
        lambda label: any(synonym.strip() in names for synonym in label.split(",")),
    ]
    if partial:
        tests += [
            lambda label: re.search(rf"\b{re.escape(wanted)}\b", label) is not None,
            lambda label: wanted in label,
        ]
    for test in tests:
        matches = [index for index, label in enumerate(folded) if test(label)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(f"{index} ({short(labels[index])})" for index in matches[:8])
            choices += ", ..." if len(matches) > 8 else ""
            raise InputError(f"{name!r} matches {len(matches)} labels: {choices}. Give one of these, or its index.")
    synonyms = [synonym.strip() for label in labels for synonym in label.split(",")]
    fallback = (
        f"Give a class index, a label such as {short(labels[0])!r}, or your own --labels."
        if labels
        else "Give an index."
    )
    raise InputError(f"{model.name} has no label {name!r}. {did_you_mean(name, synonyms, fallback)}")


def _fold(label: str) -> str:
    return " ".join(label.replace("_", " ").casefold().split())
