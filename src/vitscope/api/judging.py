"""What the commands that score a model share: the contenders, and each image's class and targets."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vitscope import __version__
from vitscope.attribution.base import Request
from vitscope.attribution.registry import Method, choose_method
from vitscope.data.checkpoints import Checkpoint
from vitscope.data.dataset import batches, check_labels
from vitscope.data.example import INSIDE, Example, Input, Region
from vitscope.data.journal import digest
from vitscope.data.synsets import readable, short
from vitscope.errors import InputError
from vitscope.features.activations import data_key
from vitscope.metrics.catalogue import Heatmapper, Object
from vitscope.models.geometry import spread
from vitscope.models.language.model import Dialogue, Question
from vitscope.models.language.words import find_span
from vitscope.models.model import Model, differentiable
from vitscope.models.targets import Target, Targets, class_index, is_imagenet
from vitscope.progress import progress_bar


@dataclass(frozen=True)
class Contender:
    name: str
    heatmapper: Heatmapper
    key: str | None  # what stored results are filed under; None for a user's function, which may have changed

    def identity(self, model: Model, pixels: Tensor, target: Target) -> str:
        """A user's function is known by what it returns for one image."""
        return self.key or digest(self.name, self.heatmapper(model, pixels[None], [target]))


def contenders(model: Model, methods: Any, seed: int, batch_size: int) -> list[Contender]:
    """From a name, a recipe or a function; a list of them; or a mapping from the names to show."""
    listed = methods if isinstance(methods, list | tuple) else [methods]
    named = list(methods.items()) if isinstance(methods, Mapping) else [(None, method) for method in listed]
    found: dict[str, Contender] = {}
    for name, method in named:
        if callable(method) and not isinstance(method, Method):
            name = name or getattr(method, "__name__", type(method).__name__)
            contender = Contender(name, _users(name, method), None)
        else:
            chosen = choose_method(model, method)
            key = digest(__version__, chosen.name, chosen.run if is_dataclass(chosen.run) else None)
            contender = Contender(name or chosen.name, _ours(chosen, seed, batch_size), key)
        if contender.name in found:
            raise InputError(
                f"Two methods are called {contender.name!r}. Name each once; a dict gives them other names."
            )
        found[contender.name] = contender
    if not found:
        raise InputError("The list of methods is empty. Name at least one.")
    return list(found.values())


def _ours(method: Method, seed: int, batch_size: int) -> Heatmapper:
    def heatmapper(model: Model, pixels: Tensor, targets: list[Target]) -> Tensor:
        return method(Request(model, pixels, Targets(targets), None, seed, batch_size)).relevance.cpu()

    return heatmapper


def _users(name: str, function: Callable[..., Any]) -> Heatmapper:
    def one(model: Model, pixels: Tensor, target: Target) -> Tensor:
        plain = target.index if target.is_class else lambda outputs: Targets([target])(outputs)
        with differentiable():
            result = function(model, pixels.to(model.device, copy=True), plain)
        result = getattr(result, "relevance", result)
        if not isinstance(result, Tensor | np.ndarray):
            raise InputError(f"{name} returned a {type(result).__name__}. Return a tensor of shape (H, W).")
        relevance = torch.as_tensor(result).detach().float().cpu()
        while relevance.ndim > 2 and len(relevance) in (1, 3):  # a batch of one, or colours
            relevance = relevance.sum(0)
        if relevance.shape == model.grid(pixels.shape):
            relevance = spread(relevance[None], pixels.shape, model.patch)[0]
        if relevance.shape != pixels.shape[1:] or not relevance.isfinite().all():
            raise InputError(
                f"{name} returned NaN, infinity or the wrong shape, {tuple(result.shape)}. "
                f"Return finite values in {tuple(pixels.shape[1:])} or {model.grid(pixels.shape)}."
            )
        return relevance

    return lambda model, pixels, targets: torch.stack([one(model, *pair) for pair in zip(pixels, targets, strict=True)])


def model_digest(model: Model) -> str:
    """Changes with the labels, the preprocessing, the precision or the weights, of which it samples every tensor."""
    parameters = (*model.module.parameters(), *(model.head.parameters() if model.head and not model.text else ()))
    samples = [parameter.flatten()[:: max(parameter.numel() // 61, 1)] for parameter in parameters]
    return digest(
        *filter(None, [model.key]),
        model.labels,
        str(model.preprocess),
        model.dtype,
        *samples,
        *getattr(model.head, "prompts", ()),
    )


def label_index(model: Model, example: Example, label: str | int) -> int:
    try:
        return class_index(model, label)
    except InputError as error:
        raise InputError(f"{example.name}: {error} --target top ignores the labels.") from error


def known_classes(model: Model, examples: Sequence[Example]) -> Tensor | None:
    """Each image's class, or None unless the model has an output for every label."""
    try:
        return classes_of(model, examples)
    except InputError:
        return None


def candidates(model: Model, example: Example, region: Region) -> Sequence[int]:
    """The classes that may stand for an object; none if it is unlabelled."""
    if region.imagenet_classes and is_imagenet(model):
        return region.imagenet_classes
    return () if region.label is None else (label_index(model, example, region.label),)


def find_objects(
    model: Model, example: Example, seen: Input, outputs: Tensor, fixed: Target | None, top: Target
) -> list[Object]:
    regions = []
    for region in example.regions:
        classes = () if fixed else candidates(model, example, region)
        target = Target(max(classes, key=lambda index: outputs[index].item())) if classes else fixed or top
        regions.append((target, region.mask(seen, model.preprocess)))
    return joined(regions)


def named_labels(question: Question, example: Example) -> list[str]:
    """The labels that take the place of {} in the answer: the objects', or else the image's own."""
    if "{}" not in (question.answer or ""):
        return []
    labels: Sequence[Any] = [region.label for region in example.regions if region.label] or [example.label]
    if labels == [None]:
        raise InputError(f"{example.name} has no label for the {{}} in the answer. Give it one, or drop the {{}}.")
    return list(dict.fromkeys(map(str, labels)))


def ask_about(
    model: Model, example: Example, question: Question, wanted: Any
) -> tuple[Dialogue, Target, dict[str | None, Target]]:
    """The dialogue about an image, its target, and the words of each label that was set in the answer."""
    seen, labels = example.read(model.preprocess), named_labels(question, example)
    names = [short(readable(label)).replace("_", " ") for label in labels]
    before, _, after = str(question.answer).partition("{}")
    dialogue = (replace(question, answer=before + " and ".join(names) + after) if names else question).put(model, seen)
    if wanted is not None or not names:
        try:
            return dialogue, dialogue.target(wanted), {}
        except InputError as error:
            raise InputError(f"{example.name}: {error}") from error
    targets: dict[str | None, Target] = {}
    start = find_span(dialogue.labels, before).stop if before.strip() else 0  # the words may occur earlier too
    for label, name in zip(labels, names, strict=True):
        first, stop = (start + index for index in find_span(dialogue.labels[start:], name))
        targets[label], start = Target(span=(first, stop)), stop
    return dialogue, targets[labels[0]], targets


def joined(regions: Iterable[tuple[Target, Tensor]]) -> list[Object]:
    """The objects that the model can see, largest first. Masks with one target are joined."""
    masks: dict[Target, Tensor] = {}
    for target, mask in regions:
        before = masks.get(target, mask)
        masks[target] = torch.where((mask == INSIDE) | (before == INSIDE), INSIDE, torch.maximum(mask, before))
    objects = [Object(target, mask) for target, mask in masks.items() if (mask == INSIDE).any()]
    return sorted(objects, key=lambda found: -int((found.mask == INSIDE).sum()))


def classes_of(model: Model, examples: Sequence[Example]) -> Tensor:
    if model.labels is None or model.width < 2:
        raise InputError(f"{model.name} has no classes. Give --model a folder from 'vitscope probe', or --labels.")
    check_labels(examples)
    first = {example.label: example for example in examples}
    indices = {label: label_index(model, example, label or 0) for label, example in first.items()}
    return torch.tensor([indices[example.label] for example in examples])


def checkpoint_for(folder: Path | None, model: Model, examples: Sequence[Example], *settings: Any) -> Checkpoint:
    """For a pass of this model over these images."""
    return Checkpoint(folder, digest(model_digest(model), data_key(examples, model), *settings) if folder else "")


def predict(
    model: Model, examples: Sequence[Example], batch_size: int, title: str, progress: bool, folder: Path | None = None
) -> Tensor:
    """The outputs on each image. With a `folder`, a run that is stopped resumes."""
    checkpoint = checkpoint_for(folder, model, examples, "outputs")
    parts = checkpoint.read() or []
    rest = examples[sum(map(len, parts)) :]
    with progress_bar(title, len(rest), progress) as advance:
        for batch in batches(((example, example.read(model.preprocess)) for example in rest), batch_size):
            parts.append(model.predict(torch.stack([seen.pixels for _, seen in batch]), batch_size).cpu())
            checkpoint.keep(lambda: parts)
            advance(len(batch))
    return torch.cat(parts)
