"""The harness that runs heatmap methods and metrics on a model's images.

For each image:
1. The model gives its view of it, and the target and the objects are chosen: a `Case`.
2. Each method draws its maps once, and every metric scores them.
3. Each score goes into a journal under a key of all that it depends on, so that a later run skips it.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscope.data.dataset import check_files
from vitscope.data.example import INSIDE, Example
from vitscope.data.funnybirds import Bird
from vitscope.errors import InputError
from vitscope.evaluation.explainers import Explainer
from vitscope.metrics.catalogue import METRICS, Case, Object, Trial, metric_name, on_change, scale_curves
from vitscope.metrics.robustness import randomised
from vitscope.models.model import Model
from vitscope.runs.journal import Journal
from vitscope.runs.keys import digest
from vitscope.runs.progress import duration
from vitscope.runs.run import Run
from vitscope.targets.resolving import Target, Targets, class_target
from vitscope.targets.viewers import viewer_of
from vitscope.targets.views import View, naming
from vitscope.tracing.geometry import patch_sums
from vitscope.vlm.question import Question

USUAL_METRICS = ("ground-truth", "srg", "localisation", "class-switch")


class Scored(NamedTuple):
    """One method on one image. `values` holds each column's score, and `seconds`, `patches` and `curves`."""

    example: Example
    method: str
    target: str
    values: dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """See `vitscope.evaluate`. `target` is resolved, and None leaves it to each image's labels."""

    metrics: Sequence[str]
    target: Target | None
    question: Question
    steps: int
    batch_size: int
    seed: int

    @property
    def needs_masks(self) -> bool:
        return any(METRICS[name].objects for name in self.metrics)

    @property
    def needs_twins(self) -> bool:
        return "ground-truth" in self.metrics


def choose_metrics(metrics: str | Sequence[str] | None, examples: Sequence[Example]) -> list[str]:
    """The names of those that were asked for, or else of those that the data allows."""
    names = [metrics] if isinstance(metrics, str) else list(metrics or ())
    kinds = max(len({(region.label, region.imagenet_classes) for region in example.regions}) for example in examples)
    birds = all(isinstance(example, Bird) for example in examples)
    pairs = any(example.clean is not None for example in examples)
    if not names or "all" in names:
        usual = METRICS if names else ("funnybirds",) if birds else USUAL_METRICS
        possible = {"funnybirds": birds, "ground-truth": pairs}
        return [name for name in usual if METRICS[name].objects <= kinds and possible.get(name, True)]
    names = list(dict.fromkeys(map(metric_name, names)))
    if "ground-truth" in names and not pairs:
        raise InputError("ground-truth needs pairs of images. Give a CSV whose clean column names each image's twin.")
    if "funnybirds" in names and not birds:
        raise InputError("The funnybirds metrics need that data set. Give the folder that holds dataset_test.json.")
    if "class-switch" in names and kinds < 2:
        raise InputError("class-switch needs two labelled masks for an image. Give a CSV with a row for each object.")
    if "localisation" in names and not kinds:
        raise InputError(f"localisation needs masks, and {examples[0].name} has none. Give a CSV with a mask column.")
    return names


def check_examples(model: Model, examples: Sequence[Example], settings: Settings) -> None:
    """Find missing masks and unknown labels now, not an hour into the run."""
    for example in examples if settings.needs_masks else ():
        if not example.regions:
            raise InputError(
                f"{example.name} has no mask. Give it one, or choose metrics that need none: --metric srg."
            )
        for region in example.regions:
            if not region.path.is_file():
                raise InputError(f"The mask {region.path} does not exist. Correct its path or remove its row.")
    viewer_of(model).check_labels(
        examples, settings.question, as_targets=settings.target is None, regions=settings.needs_masks
    )


def score_methods(
    run: Run, model: Model, examples: Sequence[Example], explainers: Sequence[Explainer], settings: Settings
) -> list[Scored]:
    """A row for each image and method. The run's processes share the images, and each gets all rows."""
    share = run.group.share(examples)
    check_files(share, model.preprocess, settings.needs_masks, run.progress, twins=settings.needs_twins)
    if run.progress:
        model.announce()
    by_image = run.group.unshare(list(_score_images(run, model, share, explainers, settings)))
    rows = [
        Scored(example, explainer.name, target, values)
        for example, (target, scores) in zip(examples, by_image, strict=True)
        for explainer, values in zip(explainers, scores, strict=True)
    ]
    for finish in filter(None, (METRICS[name].finish for name in settings.metrics)):
        for explainer in explainers:
            finish([row.values for row in rows if row.method == explainer.name])
    return rows


def _score_images(
    run: Run, model: Model, examples: Sequence[Example], explainers: Sequence[Explainer], settings: Settings
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """For each image, the name of its target and each method's values."""
    journal = run.journal(run.folder and model.fingerprint(), settings.steps, settings.seed, lasting=True)
    random_model = cache(partial(randomised, model, settings.seed))
    method_keys: list[str] = []
    estimated = False
    with run.bar("Evaluating", len(examples)) as advance:
        for position, example in enumerate(examples):
            started, computed = time.perf_counter(), journal.computed
            view = viewer_of(model).view(example.read(model.preprocess), settings.question, example)
            case = _case(view, example, settings, random_model)
            method_keys = method_keys or [each.identity(case.model, case.pixels, case.target) for each in explainers]
            scores = [
                _score(journal, Trial(case, explainer.heatmapper), digest(key, *view.context), settings.metrics)
                for explainer, key in zip(explainers, method_keys, strict=True)
            ]
            if model.outputs_are_activations:
                scale_curves(scores)
            yield case.target.label(case.model), scores
            advance(1)
            if not estimated and journal.computed > computed and (left := len(examples) - position - 1):
                estimated = True
                resumed = f"Resumed after {position} images. " if position else ""
                seconds = left * (time.perf_counter() - started)
                run.say(f"{resumed}The rest, {left} of {len(examples)}, will take about {duration(seconds)}.")


def _case(view: View, example: Example, settings: Settings, random_model: Callable[[], Model]) -> Case:
    outputs = view.model.predict(view.pixels[None])
    clean = view.clean_pixels(example) if settings.needs_twins and example.clean is not None else None
    if settings.target:
        with naming(example):
            named: Target | None = view.locate(settings.target)
    else:
        named = view.default_target(example, use_class=clean is None)
    (target,) = Targets([named or class_target(view.model, None)]).bind(outputs)
    regions = []
    for region in example.regions if settings.needs_masks else ():
        candidates = [] if settings.target else [each.bind(outputs[0]) for each in view.region_targets(example, region)]
        best = max(candidates, key=lambda candidate: candidate(outputs[0]).item(), default=target)
        regions.append((best, region.mask(view.image, view.model.preprocess)))
    objects = _objects(regions)
    if objects and named is None and clean is None:
        target = objects[0].target
    return Case(
        model=view.model,
        example=example,
        pixels=view.pixels,
        outputs=outputs[0],
        target=target,
        objects=objects,
        randomised=lambda: view.with_weights(random_model()),
        steps=settings.steps,
        batch_size=view.images_per_pass(settings.batch_size),
        seed=settings.seed,
        clean=clean,
    )


def _objects(regions: Iterable[tuple[Target, Tensor]]) -> list[Object]:
    """The objects that the model can see, largest first. Masks with one target are joined."""
    masks: dict[Target, Tensor] = {}
    for target, mask in regions:
        before = masks.get(target, mask)
        masks[target] = torch.where((mask == INSIDE) | (before == INSIDE), INSIDE, torch.maximum(mask, before))
    objects = [Object(target, mask) for target, mask in masks.items() if (mask == INSIDE).any()]
    return sorted(objects, key=lambda item: -int((item.mask == INSIDE).sum()))


def _score(journal: Journal, trial: Trial, method_key: str, metrics: Sequence[str]) -> dict[str, Any]:
    case = trial.case

    def first_map() -> dict[str, Any]:
        started = time.perf_counter()
        patches = patch_sums(trial.heatmap(), case.model.structure.patch)
        seconds = time.perf_counter() - started
        return {
            "seconds": seconds,
            "patches": (127 * patches / patches.abs().max()).nan_to_num().round().int().tolist(),
        }

    # A function has no name that lasts, so it is known by its value on this image.
    target = case.target(case.outputs).item() if case.target.function else case.target
    key = digest(case.pixels, target, method_key)
    objects = digest(*(part for item in case.objects for part in (item.target.span or item.target.index, item.mask)))
    values = dict(journal.get(f"{key} map", first_map))
    for measure in dict.fromkeys(METRICS[name].measure for name in metrics):
        uses_masks = any(metric.objects for metric in METRICS.values() if metric.measure is measure)
        also_reads = digest(case.clean) if measure is on_change else objects * uses_masks
        values |= journal.get(f"{key} {measure.__name__} {also_reads}", partial(measure, trial))
    return values
