"""The metrics by name: what each one measures on an image, and the columns that it reports."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscope.data.example import INSIDE, Example
from vitscope.data.funnybirds import Bird
from vitscope.errors import check_choice
from vitscope.metrics import ground_truth, localisation, robustness
from vitscope.metrics.funnybirds import BirdEvaluator, settle_threshold
from vitscope.metrics.occlusion import Occluder
from vitscope.models.model import Model
from vitscope.targets.resolving import Target
from vitscope.tracing.geometry import patch_sums

# (model, pixels, one target for each image) -> relevance, all batched
Heatmapper = Callable[[Model, Tensor, list[Target]], Tensor]


class Object(NamedTuple):
    target: Target
    mask: Tensor


@dataclass
class Case:
    """One image, with everything that the metrics need besides a heatmap. All methods share it."""

    model: Model
    example: Example
    pixels: Tensor
    outputs: Tensor
    target: Target
    objects: list[Object]  # largest first, one for each target
    randomised: Callable[[], Model]
    steps: int
    batch_size: int
    seed: int
    fill: Tensor  # what the occlusion metrics put in the place of hidden patches
    clean: Tensor | None = None  # the pixels of its clean version

    @cached_property
    def change(self) -> ground_truth.Change:
        assert self.clean is not None
        region = ground_truth.changed_region(self.pixels, self.clean, self.model.preprocess)
        return ground_truth.measure_change(region, self.target, self.outputs, self.model.predict(self.clean[None])[0])

    @cached_property
    def occluder(self) -> Occluder:
        return Occluder(self.model, self.pixels, self.outputs, self.target, self.batch_size, self.seed, self.fill)

    @cached_property
    def bird_evaluator(self) -> BirdEvaluator:
        assert isinstance(self.example, Bird)
        return BirdEvaluator(self.model, self.example, self.outputs)


@dataclass
class Trial:
    """One method on one image. Each target's heatmap is made once, for all metrics."""

    case: Case
    heatmapper: Heatmapper
    maps: dict[Target, Tensor] = field(default_factory=dict)

    def heatmap(self, target: Target | None = None) -> Tensor:
        target = target or self.case.target
        if target not in self.maps:
            self.maps[target] = self.heatmapper(self.case.model, self.case.pixels[None], [target])[0]
        return self.maps[target]


def occlusion(trial: Trial) -> dict[str, Any]:
    curves = trial.case.occluder.curves(trial.heatmap(), trial.case.steps)
    drawn = {name: values.tolist() for name, values in curves._asdict().items()}
    return {"srg": curves.srg, "deletion": curves.deletion, "insertion": curves.insertion, "curves": drawn}


def scale_curves(methods: list[dict[str, Any]]) -> None:
    """Divide one image's curves by their largest value, since a feature's activation has no natural scale."""
    drawn = [values for values in methods if "curves" in values]
    largest = max((max(v["curves"]["most_first"] + v["curves"]["least_first"]) for v in drawn), default=0) or 1.0
    for values in drawn:
        values |= {name: values[name] / largest for name in ("srg", "deletion", "insertion")}
        values["curves"] = {
            name: curve if name == "fractions" else [point / largest for point in curve]
            for name, curve in values["curves"].items()
        }


def on_object(trial: Trial) -> dict[str, Any]:
    """The localisation scores, averaged over the image's objects."""
    scores: dict[str, list[float]] = {}
    patch = trial.case.model.structure.patch
    for target, mask in trial.case.objects:
        relevance = trial.heatmap(target)
        for name, value in {
            "localisation": localisation.mass_inside(relevance.abs(), mask),
            "localisation-positive": localisation.mass_inside(relevance.relu(), mask),
            "average-precision": localisation.average_precision(relevance, mask, patch),
            "mask-area": localisation.area(mask),
            "mask-patches": localisation.average_precision(torch.zeros_like(relevance), mask, patch),
        }.items():
            if not math.isnan(value):
                scores.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in scores.items()}


def switch(trial: Trial) -> dict[str, Any]:
    """The class switch score, on the two largest objects of which neither lies entirely inside the other."""
    objects = trial.case.objects
    for position, b in enumerate(objects):
        for a in objects[:position]:
            if ((b.mask == INSIDE) & (a.mask != INSIDE)).any() and ((a.mask == INSIDE) & (b.mask != INSIDE)).any():
                maps = trial.heatmap(a.target), trial.heatmap(b.target)
                return {"class-switch": localisation.class_switch(*maps, a.mask, b.mask)}
    return {}


def on_change(trial: Trial) -> dict[str, Any]:
    """The ground-truth scores, on the region where the image differs from its clean version."""
    return {} if trial.case.clean is None else ground_truth.score_map(trial.heatmap(), trial.case.change)


def saco(trial: Trial) -> dict[str, Any]:
    return {"saco": trial.case.occluder.saco(trial.heatmap())}


def sufficiency(trial: Trial) -> dict[str, Any]:
    return {"sufficiency": trial.case.occluder.sufficiency(trial.heatmap())}


WITH_FILL = occlusion, sufficiency  # SaCo's definition fixes its own


def stability(trial: Trial) -> dict[str, Any]:
    case = trial.case
    patch = case.model.structure.patch
    noisy = robustness.noisy_copies(case.model, case.pixels, case.seed)
    clean = patch_sums(trial.heatmap(), patch)
    others = [
        patch_sums(relevance, patch)
        for batch in noisy.split(case.batch_size)
        for relevance in trial.heatmapper(case.model, batch, [case.target] * len(batch))
    ]
    return {
        "stability": fmean(robustness.cosine(clean, other) for other in others),
        "stability-js": fmean(robustness.jensen_shannon(clean, other) for other in others),
    }


def randomisation(trial: Trial) -> dict[str, Any]:
    case = trial.case
    maps = trial.heatmap(), trial.heatmapper(case.randomised(), case.pixels[None], [case.target])[0]
    by_patch = [patch_sums(relevance, case.model.structure.patch) for relevance in maps]
    return {
        "randomisation": abs(robustness.rank_correlation(*maps)),
        "randomisation-patches": abs(robustness.rank_correlation(*by_patch)),
    }


def funnybirds(trial: Trial) -> dict[str, Any]:
    return trial.case.bird_evaluator.score(lambda index: trial.heatmap(Target(index)))


@dataclass(frozen=True)
class Column:
    """One score that a metric reports."""

    name: str
    meaning: str
    higher_is_better: bool = True
    chance: float | str | None = None  # a number, or the name of the measured value that gives it


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Trial], dict[str, Any]]
    columns: tuple[Column, ...]
    objects: int = 0  # how many masked objects an image needs
    finish: Callable[[list[dict[str, Any]]], None] | None = None  # adds scores that depend on all images


METRICS = {
    "ground-truth": Metric(
        on_change,
        (
            Column(
                "cue-density",
                "For a region that flips the prediction: its share of the positive relevance ÷ its share of the area",
                chance=1,
            ),
            Column("cue-correlation", "Rank correlation of the region's relevance with its measured effect", chance=0),
            Column("ignored-density", "The same density, for a region that the model ignores", False, chance=1),
        ),
        finish=ground_truth.correlate,
    ),
    "srg": Metric(
        occlusion,
        (
            Column(
                "srg",
                "Area between the score's curves for hiding the least and the most relevant patches first",
                chance=0,
            ),
        ),
    ),
    "localisation": Metric(
        on_object,
        (
            Column("localisation", "Share of the absolute relevance that lies inside the mask", chance="mask-area"),
            Column(
                "localisation-positive", "Share of the positive relevance that lies inside the mask", chance="mask-area"
            ),
            Column(
                "average-precision", "Average precision of the patch ranking against the mask", chance="mask-patches"
            ),
        ),
        objects=1,
    ),
    "class-switch": Metric(
        switch,
        (Column("class-switch", "How much relevance moves between two objects when the target changes", chance=0),),
        objects=2,
    ),
    "saco": Metric(
        saco,
        (
            Column(
                "saco", "How well the relevance of each tenth of the pixels predicts the effect of hiding it", chance=0
            ),
        ),
    ),
    "deletion": Metric(
        occlusion, (Column("deletion", "Mean probability as the most relevant patches are hidden first", False),)
    ),
    "insertion": Metric(
        occlusion, (Column("insertion", "Mean probability as the most relevant patches are shown first"),)
    ),
    "sufficiency": Metric(
        sufficiency,
        (Column("sufficiency", "Fall in probability when only the top fifth of the patches is shown", False),),
    ),
    "stability": Metric(
        stability,
        (
            Column("stability", "Cosine similarity with the heatmap of a slightly noisy image"),
            Column("stability-js", "Jensen-Shannon divergence from that heatmap", False),
        ),
    ),
    "randomisation": Metric(
        randomisation,
        (
            Column("randomisation", "Absolute rank correlation with the heatmap under random weights", False),
            Column("randomisation-patches", "The same correlation on patch sums", False),
        ),
    ),
    "funnybirds": Metric(
        funnybirds,
        (
            Column("csdc", "Share of a minimal sufficient set of parts that the heatmap marks important"),
            Column("pc", "The prediction stays the same when only the important parts are kept"),
            Column("dc", "The prediction changes when the important parts are removed"),
            Column("distractibility", "Share of unimportant parts and objects that the heatmap leaves out"),
            Column("sd", "Rank agreement of the parts' relevance with the effect of removing each", chance=0.5),
            Column("ts", "The heatmaps of two related classes each favour their own parts", chance=0.5),
        ),
        finish=settle_threshold,
    ),
}


def metric_name(name: str) -> str:
    known = name.lower().replace("ization", "isation").replace("_", "-")
    check_choice("metric", known, METRICS)
    return known
