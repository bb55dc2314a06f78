"""Measures cancellation and amplification over a set of images, for each of several models."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.data.dataset import check_files
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.evaluation.cancellation import Sums, measure
from vitscope.evaluation.config import DiagnoseConfig
from vitscope.evaluation.diagnosis_figures import CancellationMap
from vitscope.evaluation.diagnosis_result import AdditionDiagnosis, Diagnosis, ModelDiagnosis, correlation
from vitscope.evaluation.experiments import Split, choose_experiments
from vitscope.evaluation.harness import ScoringPlan, evaluate_methods
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for
from vitscope.rules.recipe import ATTNLRP, RESLRP
from vitscope.runs.run import Run
from vitscope.targets.resolving import Target, Targets
from vitscope.targets.viewers import viewer_of
from vitscope.targets.views import View, naming, passes


class Measurement(NamedTuple):
    stacks: list[ModelDiagnosis]  # one, or for a vision-language model its tower and its language model
    map: CancellationMap
    ranking: list[Sums]  # of the first stack, on the images that rank its channels


class _Totals(NamedTuple):
    plain: list[Sums]  # under AttnLRP
    ruled: list[Sums]  # under ResLRP
    first_maps: list[Tensor]


def diagnose_models(
    run: Run, models: Iterable[tuple[Model, Target, DiagnoseConfig]], examples: list[Example], split: Split
) -> Diagnosis:
    """Measure each model for its target, and run the experiments that its config asks for."""
    stacks, maps = [], []
    for number, (model, target, config) in enumerate(models, start=1):
        measured = _measure_model(run, model, split, target, config)
        plan = ScoringPlan(["srg"], target, config)
        tables = {}
        for name, (methods, images) in choose_experiments(config, examples, split, measured.ranking).items():
            out = run.folder and run.folder / f"{name}-{number}"
            tables[name] = evaluate_methods(model, images, methods, plan, out, run.progress).summary()
        first, *others = measured.stacks
        stacks += [replace(first, experiments=tables), *others]
        maps.append(measured.map)
    return Diagnosis(stacks, maps)


def _measure_model(run: Run, model: Model, split: Split, target: Target, config: DiagnoseConfig) -> Measurement:
    """Measure C and A over both parts of the split."""
    model.network.require("diagnosis", "grid", "order")
    if model.structure.task in ("segmentation", "depth"):
        raise InputError(f"{model.name} has a decoder that adds feature maps instead of tokens. Diagnose its backbone.")
    examples = [*split.ranking, *split.scoring]
    check_files(examples, model.preprocess, masks=False, progress=run.progress)
    if run.progress:
        model.announce()
    with run.bar(f"Diagnosing {model.name}", len(examples)) as advance:
        parts = [_measure_images(run, model, part, target, config, advance) for part in split if part]
    plain, ruled = _total([part.plain for part in parts]), _total([part.ruled for part in parts])
    stacks = list(_by_stack(model, len(examples), plain, ruled))
    image = model.preprocess.restore(examples[0].read(model.preprocess).pixels)
    first_map = CancellationMap(model.name, image, _by_thirds(parts[0].first_maps))
    return Measurement(stacks, first_map, parts[0].plain[: len(stacks[0].additions)])


def _measure_images(
    run: Run,
    model: Model,
    examples: list[Example],
    target: Target,
    config: DiagnoseConfig,
    advance: Callable[[int], None],
) -> _Totals:
    labels = [example.label for example in examples]
    checkpoint = checkpoint_for(run, model, examples, config.question, target, labels)
    done, plain, ruled, first = checkpoint.read(kinds=[Sums]) or (0, [], [], [])
    advance(done)
    for request in _requests(model, examples[done:], target, config):
        sums, maps = measure(request, ATTNLRP)
        ruled_sums, _ = measure(request, RESLRP)
        plain, ruled = _total([plain, sums]), _total([ruled, ruled_sums])
        first = first or maps
        done += len(request.pixels)
        checkpoint.keep(partial(tuple, (done, plain, ruled, first)), now=done == len(examples))
        advance(len(request.pixels))
    return _Totals(plain, ruled, first)


def _requests(model: Model, examples: list[Example], target: Target, config: DiagnoseConfig) -> Iterator[Request]:
    def located(example: Example) -> tuple[Target, View]:
        view = viewer_of(model).view(example.read(model.preprocess), config.question, example)
        with naming(example):
            return view.locate(target), view

    for batch in passes(map(located, examples), config.batch_size):
        targets, views = zip(*batch, strict=True)
        yield Request(views[0].model, torch.stack([view.pixels for view in views]), Targets(targets))


def _total(parts: list[list[Sums]]) -> list[Sums]:
    """Add up the parts, addition by addition. Empty parts are ignored."""
    return [sum(rest, first) for first, *rest in zip(*filter(None, parts), strict=True)]


def _by_stack(model: Model, images: int, plain: list[Sums], ruled: list[Sums]) -> Iterator[ModelDiagnosis]:
    blocks = [len(model.blocks) if sums.block is None else sums.block for sums in plain]
    stacks = viewer_of(model).block_stacks()
    cuts = [0, *(blocks.index(first) for first in stacks.values() if first), len(blocks)]
    for (name, first), (start, stop) in zip(stacks.items(), pairwise(cuts), strict=True):
        within = [block - first for block in blocks[start:stop]]
        yield _diagnosis(name, images, within, plain[start:stop], ruled[start:stop])


def _diagnosis(name: str, images: int, blocks: list[int], plain: list[Sums], ruled: list[Sums]) -> ModelDiagnosis:
    additions = [
        AdditionDiagnosis(
            block=None if sums.block is None else block,
            depth=block + blocks[: index + 1].count(block) / max(blocks.count(block), 2),
            C=sums.cancellation,
            A=sums.amplification,
            A_gamma=with_rule.amplification,
        )
        for index, (block, sums, with_rule) in enumerate(zip(blocks, plain, ruled, strict=True))
    ]
    c, a, a_gamma = (fmean(addition[key] for addition in additions) for key in ("C", "A", "A_gamma"))
    return ModelDiagnosis(name, images, c, a, a_gamma, correlation(additions), additions)


def _by_thirds(maps: list[Tensor]) -> dict[str, np.ndarray]:
    thirds = torch.stack(maps).tensor_split(3)
    names = "early blocks", "middle blocks", "late blocks"
    return {
        name: (third if len(third) else maps[-1][None]).mean(0).numpy()
        for name, third in zip(names, thirds, strict=True)
    }
