"""Runs heatmap methods and metrics on a model's images.

For each image:
1. The image is prepared as the model sees it, and its target and its masked objects are chosen. This is a `Case`.
2. Each method makes its heatmaps once, and every metric scores them.
3. Each score goes into a journal, under a key made from everything that it depends on. A later run skips it.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vitscope.data.dataset import check_files
from vitscope.data.example import INSIDE, Example
from vitscope.data.funnybirds import Bird
from vitscope.errors import InputError
from vitscope.evaluation.config import EvaluateConfig
from vitscope.evaluation.evaluation_result import Evaluation, Scored
from vitscope.evaluation.explainers import Explainer, MethodsLike, choose_explainers
from vitscope.metrics.catalogue import METRICS, WITH_FILL, Case, Object, Trial, metric_name, on_change, scale_curves
from vitscope.metrics.fills import donors_of, fill_pixels
from vitscope.metrics.robustness import randomised
from vitscope.models.model import Model
from vitscope.runs.journal import Journal
from vitscope.runs.keys import digest
from vitscope.runs.progress import duration
from vitscope.runs.run import Out, Run
from vitscope.targets.resolving import Target, Targets, class_target
from vitscope.targets.viewers import viewer_of
from vitscope.targets.views import View, naming
from vitscope.tracing.geometry import patch_sums

USUAL_METRICS = ("ground-truth", "srg", "localisation", "class-switch")


@dataclass(frozen=True)
class ScoringPlan:
    """What to measure.

    Attributes:
        metrics: The names of the metrics.
        target: The resolved target for all images. With None, each image's label is its target.
        config: The other options.
    """

    metrics: Sequence[str]
    target: Target | None
    config: EvaluateConfig

    @property
    def needs_masks(self) -> bool:
        return any(METRICS[name].objects for name in self.metrics)

    @property
    def needs_clean_images(self) -> bool:
        return "ground-truth" in self.metrics


def choose_metrics(metrics: str | Sequence[str] | None, examples: Sequence[Example]) -> list[str]:
    """The names of the requested metrics. With none requested, or "all", only those that the data allows."""
    names = [metrics] if isinstance(metrics, str) else list(metrics or ())
    objects = max(len({(region.label, region.imagenet_classes) for region in example.regions}) for example in examples)
    is_funnybirds = all(isinstance(example, Bird) for example in examples)
    has_pairs = any(example.clean is not None for example in examples)
    if not names or "all" in names:
        defaults = ("funnybirds",) if is_funnybirds else USUAL_METRICS
        possible = {"funnybirds": is_funnybirds, "ground-truth": has_pairs}
        candidates = METRICS if names else defaults
        return [name for name in candidates if METRICS[name].objects <= objects and possible.get(name, True)]
    names = list(dict.fromkeys(map(metric_name, names)))
    if "ground-truth" in names and not has_pairs:
        raise InputError(
            "ground-truth needs pairs of images. Give a CSV whose clean column names the clean version of each image."
        )
    if "funnybirds" in names and not is_funnybirds:
        raise InputError("funnybirds needs the FunnyBirds data set. Give the folder that holds dataset_test.json.")
    if "class-switch" in names and objects < 2:
        raise InputError("class-switch needs two labelled masks for an image. Give a CSV with a row for each object.")
    if "localisation" in names and not objects:
        raise InputError(f"localisation needs masks, and {examples[0].name} has none. Give a CSV with a mask column.")
    return names


def evaluate_methods(
    model: Model,
    examples: list[Example],
    methods: MethodsLike,
    plan: ScoringPlan,
    out: Out,
    progress: bool,
    shared: bool = False,
) -> Evaluation:
    """Score the methods on the images, and write the result to `out` if that is given."""
    explainers = choose_explainers(model, methods, plan.config.seed, plan.config.batch_size)
    _check_examples(model, examples, plan)
    measuring = [explainer.name for explainer in explainers if explainer.measures]
    fill = _choose_fill(plan, measuring)
    with Run(out, "evaluate", progress, model.device, shared) as run:
        scored = _score_methods(run, model, examples, explainers, plan, fill)
        names = [explainer.name for explainer in explainers]
        result = Evaluation(model, examples, list(plan.metrics), names, plan.config.steps, scored, fill, measuring)
        run.save(result)
    return result


def _choose_fill(plan: ScoringPlan, measuring: Sequence[str]) -> str | None:
    """All methods get the same fill, and never the one by which a method chose. None if no metric needs one."""
    if not any(METRICS[name].measure in WITH_FILL for name in plan.metrics):
        return None
    if plan.config.fill == "mean" and measuring:
        raise InputError(
            f"{measuring[0]} chooses its heatmap with the mean colour as fill, so that fill would flatter it. "
            "Give --fill blur or --fill donor, or list the methods without it."
        )
    return plan.config.fill or ("blur" if measuring else "mean")


def _check_examples(model: Model, examples: Sequence[Example], plan: ScoringPlan) -> None:
    """Find missing masks and unknown labels before the work starts."""
    for example in examples if plan.needs_masks else ():
        if not example.regions:
            raise InputError(
                f"{example.name} has no mask. Give it one, or choose metrics that need none: --metric srg."
            )
        for region in example.regions:
            if not region.path.is_file():
                raise InputError(f"The mask {region.path} does not exist. Correct its path or remove its row.")
    viewer_of(model).check_labels(
        examples, plan.config.question, as_targets=plan.target is None, regions=plan.needs_masks
    )


def _score_methods(
    run: Run,
    model: Model,
    examples: Sequence[Example],
    explainers: Sequence[Explainer],
    plan: ScoringPlan,
    fill: str | None,
) -> list[Scored]:
    """A row for each image and method. The run's processes share the images, and each process gets all rows."""
    share = run.group.share(examples)
    donors = run.group.share(donors_of(examples, plan.config.seed)) if fill == "donor" else [None] * len(share)
    fills = [partial(fill_pixels, fill or "mean", donor=donor) for donor in donors]
    check_files(share, model.preprocess, plan.needs_masks, run.progress, twins=plan.needs_clean_images)
    if run.progress:
        model.announce()
    by_image = run.group.unshare(list(_score_images(run, model, share, fills, explainers, plan)))
    rows = [
        Scored(example, explainer.name, target, values)
        for example, (target, scores) in zip(examples, by_image, strict=True)
        for explainer, values in zip(explainers, scores, strict=True)
    ]
    for finish in filter(None, (METRICS[name].finish for name in plan.metrics)):
        for explainer in explainers:
            finish([row.values for row in rows if row.method == explainer.name])
    return rows


def _score_images(
    run: Run,
    model: Model,
    examples: Sequence[Example],
    fills: Sequence[Callable[[View], Tensor]],
    explainers: Sequence[Explainer],
    plan: ScoringPlan,
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield for each image the name of its target, and the values of each method."""
    journal = run.journal(run.folder and model.fingerprint(), plan.config.steps, plan.config.seed, lasting=True)
    random_model = cache(partial(randomised, model, plan.config.seed))
    method_keys: list[str] = []
    estimated = False
    with run.bar("Evaluating", len(examples)) as advance:
        for position, example in enumerate(examples):
            started, computed = time.perf_counter(), journal.computed
            view = viewer_of(model).view(example.read(model.preprocess), plan.config.question, example)
            case = _case(view, example, plan, fills[position](view), random_model)
            method_keys = method_keys or [each.identity(case.model, case.pixels, case.target) for each in explainers]
            scores = [
                _score(journal, Trial(case, explainer.heatmapper), digest(key, *view.context), plan.metrics)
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
                run.say(f"{resumed}The remaining {left} of {len(examples)} images will take about {duration(seconds)}.")


def _case(view: View, example: Example, plan: ScoringPlan, fill: Tensor, random_model: Callable[[], Model]) -> Case:
    """Choose the image's target: the plan's, or else its label, or else its largest object, or else its top class."""
    outputs = view.model.predict(view.pixels[None])
    clean = view.clean_pixels(example) if plan.needs_clean_images and example.clean is not None else None
    if plan.target:
        with naming(example):
            named: Target | None = view.locate(plan.target)
    else:
        named = view.default_target(example, use_class=clean is None)
    (target,) = Targets([named or class_target(view.model, None)]).bind(outputs)
    regions = []
    for region in example.regions if plan.needs_masks else ():
        candidates = [] if plan.target else [each.bind(outputs[0]) for each in view.region_targets(example, region)]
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
        steps=plan.config.steps,
        batch_size=view.images_per_pass(plan.config.batch_size),
        seed=plan.config.seed,
        fill=fill,
        clean=clean,
    )


def _objects(regions: Iterable[tuple[Target, Tensor]]) -> list[Object]:
    """The objects that the model can see, largest first. Masks that have the same target are joined."""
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

    # A target function has no stable name, so its value on this image identifies it.
    target = case.target(case.outputs).item() if case.target.function else case.target
    key = digest(case.pixels, target, method_key)
    objects = digest(*(part for item in case.objects for part in (item.target.span or item.target.index, item.mask)))
    values = dict(journal.get(f"{key} map", first_map))
    for measure in dict.fromkeys(METRICS[name].measure for name in metrics):
        uses_masks = any(metric.objects for metric in METRICS.values() if metric.measure is measure)
        also_reads = ""
        if measure is on_change:
            also_reads = digest(case.clean)
        elif measure in WITH_FILL:
            also_reads = digest(case.fill)
        elif uses_masks:
            also_reads = objects
        values |= journal.get(f"{key} {measure.__name__} {also_reads}", partial(measure, trial))
    return values
