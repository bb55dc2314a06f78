"""Cancellation and amplification over a model's images, and the experiments of the ResLRP paper."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitscope.attribution.base import Attribution, Request, times_input
from vitscope.attribution.lrp import ruled_pass
from vitscope.attribution.registry import Method
from vitscope.data.dataset import check_files, sample
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.evaluation.cancellation import Sums, channel_gammas, measure
from vitscope.evaluation.summary import EvaluationSummary
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import ATTNLRP, RESLRP
from vitscope.runs.keys import digest
from vitscope.runs.records import Record
from vitscope.runs.run import Run
from vitscope.targets.resolving import Target, Targets
from vitscope.targets.viewers import viewer_of
from vitscope.targets.views import View, naming, passes
from vitscope.vlm.question import Question

SWEEP = {f"γ = {gamma}": replace(RESLRP, residual_gamma=gamma) for gamma in (0, 0.1, 0.5, 1, 2, 10)}
ABLATIONS = {
    "reslrp": RESLRP,
    "no residual rule": ATTNLRP,
    "no attention rule": replace(RESLRP, attention="plain", language_attention="plain"),
    "no norm rule": replace(RESLRP, norm=False),
}
CHANNELS = {"top 0.5% by C": (0.995, 1.0), "top 25% by C": (0.75, 1.0), "lowest 75% by C": (0.0, 0.75)}


@dataclass(frozen=True, eq=False)
class AdditionDiagnosis(Record):
    """One residual addition.

    block:    its block, or None in a pooling head.
    depth:    the number of blocks passed, with a share for the present one.
    C:        its cancellation.
    A:        its amplification of relevance under AttnLRP.
    A_gamma:  the same under ResLRP.
    """

    block: int | None
    depth: float
    C: float
    A: float
    A_gamma: float


@dataclass(frozen=True, eq=False)
class ModelDiagnosis(Record):
    """One model, or one of its stacks of blocks.

    model:          its name.
    images:         how many were measured.
    C, A, A_gamma:  the means over its additions.
    correlation:    Pearson's r of C with A over them.
    additions:      each one, in the order of the forward pass.
    experiments:    the SRG table of each that was run, by name.
    """

    model: str
    images: int
    C: float
    A: float
    A_gamma: float
    correlation: float | None
    additions: list[AdditionDiagnosis]
    experiments: dict[str, EvaluationSummary] = field(default_factory=dict)


class CancellationMap(NamedTuple):
    """C for each patch of one image, in the early, middle and late blocks."""

    model: str
    image: Image.Image
    thirds: dict[str, np.ndarray]


class Measurement(NamedTuple):
    stacks: list[ModelDiagnosis]
    map: CancellationMap
    ranking: list[Sums]  # of the first stack, on the images that rank its channels


class Split(NamedTuple):
    """Channels are ranked on some images, and the choice is scored on the others."""

    ranking: list[Example]
    scoring: list[Example]


@dataclass(frozen=True)
class Settings:
    """See `vitscope.diagnose`. `target` is resolved."""

    target: Target
    question: Question
    batch_size: int


class _Totals(NamedTuple):
    plain: list[Sums]
    ruled: list[Sums]
    first_maps: list[Tensor]


def split_for_channels(examples: list[Example], seed: int) -> Split:
    if len(examples) < 2:
        raise InputError("The channel experiment ranks on some images and scores on others. Give two images or more.")
    ranking = sample(examples, len(examples) // 2, seed)
    ranked_on = set(map(id, ranking))
    return Split(ranking, [example for example in examples if id(example) not in ranked_on])


def measure_model(run: Run, model: Model, split: Split, settings: Settings) -> Measurement:
    """C and A over both parts of the split."""
    model.require("diagnosis", "grid", "order")
    if model.structure.task in ("segmentation", "depth"):
        raise InputError(f"{model.name} adds feature maps in its decoder, and not tokens. Diagnose its backbone.")
    examples = [*split.ranking, *split.scoring]
    check_files(examples, model.preprocess, masks=False, progress=run.progress)
    if run.progress:
        model.announce()
    with run.bar(f"Diagnosing {model.name}", len(examples)) as advance:
        parts = [_measure_images(run, model, part, settings, advance) for part in split if part]
    plain, ruled = _total([part.plain for part in parts]), _total([part.ruled for part in parts])
    stacks = list(_by_stack(model, len(examples), plain, ruled))
    image = model.preprocess.restore(examples[0].read(model.preprocess).pixels)
    first_map = CancellationMap(model.name, image, _by_thirds(parts[0].first_maps))
    return Measurement(stacks, first_map, parts[0].plain[: len(stacks[0].additions)])


def channel_methods(ranking: list[Sums]) -> dict[str, Any]:
    """The γ rule on no channel, on some that are chosen by their C, and on all."""
    chosen = {name: _on_channels(channel_gammas(ranking, *share)) for name, share in CHANNELS.items()}
    return {"no channel": ATTNLRP, **chosen, "every channel": RESLRP}


def correlation(rows: Sequence[Mapping[str, Any]]) -> float | None:
    """Pearson's r of C with A. Two points always lie on a line, so it takes three."""
    values = np.array([[row["C"], row["A"]] for row in rows])
    return float(np.corrcoef(values.T)[0, 1]) if len(rows) > 2 and values.std(axis=0).all() else None


def _measure_images(
    run: Run, model: Model, examples: list[Example], settings: Settings, advance: Callable[[int], None]
) -> _Totals:
    labels = [example.label for example in examples]
    checkpoint = checkpoint_for(run, model, examples, settings.question, settings.target, labels)
    done, plain, ruled, first = checkpoint.read(kinds=[Sums]) or (0, [], [], [])
    advance(done)
    for request in _requests(model, examples[done:], settings):
        sums, maps = measure(request, ATTNLRP)
        plain, ruled, first = _total([plain, sums]), _total([ruled, measure(request, RESLRP)[0]]), first or maps
        done += len(request.pixels)
        checkpoint.keep(partial(tuple, (done, plain, ruled, first)), now=done == len(examples))
        advance(len(request.pixels))
    return _Totals(plain, ruled, first)


def _requests(model: Model, examples: list[Example], settings: Settings) -> Iterator[Request]:
    def located(example: Example) -> tuple[Target, View]:
        view = viewer_of(model).view(example.read(model.preprocess), settings.question, example)
        with naming(example):
            return view.locate(settings.target), view

    for batch in passes(map(located, examples), settings.batch_size):
        targets, views = zip(*batch, strict=True)
        yield Request(views[0].model, torch.stack([view.pixels for view in views]), Targets(targets))


def _total(parts: list[list[Sums]]) -> list[Sums]:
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


def _on_channels(gammas: dict[int, Tensor]) -> Method:
    def run(request: Request) -> Attribution:
        on_device = {index: gamma.to(request.model.device) for index, gamma in gammas.items()}
        rules = Rules(request.model, ATTNLRP, on_device)
        return times_input(request, ruled_pass(request, rules), rules)

    return Method(f"channels {digest(*gammas.values())}", run)
