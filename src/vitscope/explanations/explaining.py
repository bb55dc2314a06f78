"""Makes `Explanation`s from images and targets. `PRESENTERS` holds all that differs between scores and answers."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

from vitscope.attribution.base import Request
from vitscope.attribution.registry import Method, MethodLike, choose_method
from vitscope.data.aliases import ImageLike
from vitscope.data.example import prepare
from vitscope.drawing.plate import Plate
from vitscope.explanations.answer_explaining import explain_answer
from vitscope.explanations.answer_explanation import answers_figure, answers_page
from vitscope.explanations.config import ExplainConfig
from vitscope.explanations.explanation import Explanation, frames_page, grid_figure, seen_part
from vitscope.metrics.check import Checker
from vitscope.models.model import Model, OutputKind
from vitscope.runs.progress import progress_bar
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.targets import resolve_each
from vitscope.targets.resolving import Target, Targets
from vitscope.targets.similarity import SimilarTarget
from vitscope.targets.viewers import viewer_of
from vitscope.targets.views import View, passes
from vitscope.tracing.geometry import patch_sums, spread
from vitscope.vlm.question import Question

Grid = Sequence[Sequence[Any]]  # one image's explanations: a row for each target, and a column for each method


class Batch(NamedTuple):
    """Views that can go through the model together, with a target for each."""

    views: Sequence[View]
    targets: Targets


class Explained(NamedTuple):
    explanations: Sequence[Explanation]
    outputs: Tensor | None  # the model's scores, with a row for each explanation


class Drawing(NamedTuple):
    figure: Figure | Plate
    explanations: list[Explanation]  # in the order in which they are drawn
    page: str | None = None


class Presenter(NamedTuple):
    """How one kind of model output is explained and drawn."""

    explain: Callable[[Batch, Method, ExplainConfig, bool], Explained]
    draw: Callable[[Grid, str], Drawing]
    has_page: bool = False
    shows_progress: bool = False  # whether it has a progress bar of its own for each image


def targets_by_reader(
    model: Model, wanted: Sequence[Any], features: Dictionary[Any] | None, question: Question
) -> dict[Model, dict[int, Target]]:
    """Resolve the targets, and group them by the model that gives their scores.

    That reader is usually `model` itself. A text prompt or a feature needs a model with another head.

    Returns:
        For each reader, its targets by their position in `wanted`.
    """
    viewer = viewer_of(model)
    viewer.check_question(question)
    parsed = [viewer.parse_target(target) for target in wanted]
    readers: dict[Model, dict[int, Target]] = {}
    for position, (reader, target) in enumerate(resolve_each(model, parsed, features)):
        readers.setdefault(reader, {})[position] = target
    return readers


def _checker(view: View, config: ExplainConfig) -> Checker | None:
    if not config.check:
        return None
    return Checker(view.model, view.pixels, view.images_per_pass(config.batch_size), config.seed)


def explain_images(
    model: Model,
    images: Sequence[ImageLike],
    wanted: Sequence[Any],
    method: MethodLike,
    features: Dictionary[Any] | None,
    config: ExplainConfig,
    progress: bool,
) -> list[Explanation]:
    """One explanation for each image, of the target at the same position in `wanted`."""
    explanations: dict[int, Explanation] = {}
    has_bar = len(images) > config.batch_size and not PRESENTERS[model.output_kind].shows_progress
    readers = targets_by_reader(model, wanted, features, config.question)
    with progress_bar("Explaining", len(images), progress and has_bar) as advance:
        for reader, targets in readers.items():
            chosen = choose_method(reader, method, config.layer)
            for items in passes(_views(reader, images, list(targets), config.question), config.batch_size):
                positions, views = zip(*items, strict=True)
                if progress and views[0].image.photo and reader.preprocess.origin.startswith("assumed"):
                    reader.announce()
                located = Targets(view.locate(targets[position]) for position, view in items)
                explained = explain_batch(Batch(views, located), chosen, config, progress)
                explanations.update(zip(positions, explained.explanations, strict=True))
                advance(len(items))
    return [explanations[position] for position in range(len(images))]


def explain_batch(batch: Batch, method: Method, config: ExplainConfig, progress: bool) -> Explained:
    return PRESENTERS[batch.views[0].model.output_kind].explain(batch, method, config, progress)


def _views(model: Model, images: Sequence[Any], positions: list[int], question: Question) -> Iterator[tuple[int, View]]:
    """Each position with its view. An image that is repeated at consecutive positions is read only once."""
    for _, same in groupby(positions, key=lambda position: id(images[position])):
        repeats = list(same)
        view = viewer_of(model).view(prepare(images[repeats[0]], model.preprocess), question)
        yield from ((position, view) for position in repeats)


def _explain_scores(batch: Batch, method: Method, config: ExplainConfig, progress: bool) -> Explained:
    explained = _explain_views(batch, method, config)
    explanations = [
        replace(explanation, other=_explain_other(view, target, method, config))
        if isinstance(target, SimilarTarget)
        else explanation
        for explanation, view, target in zip(explained.explanations, batch.views, batch.targets, strict=True)
    ]
    return Explained(explanations, explained.outputs)


def _explain_other(view: View, target: SimilarTarget, method: Method, config: ExplainConfig) -> Explanation:
    """Explain the same cosine similarity on the other image, with the first image held fixed."""
    views = [viewer_of(view.model).view(target.other)]
    batch = Batch(views, Targets([SimilarTarget.to(view.image, view.model)]))
    (explanation,) = _explain_views(batch, method, config).explanations
    return replace(explanation, label=f"{target.name}, similar to the first image")


def _explain_views(batch: Batch, method: Method, config: ExplainConfig) -> Explained:
    model = batch.views[0].model
    patch = model.structure.patch
    layer = None if config.layer is None else config.layer % len(model.blocks)
    pixels = torch.stack([view.pixels for view in batch.views])
    request = Request(model, pixels, batch.targets, layer, config.seed, config.batch_size)
    maps, outputs, tokens, candidates = method(request)
    if tokens is not None:
        if layer == len(model.blocks) - 1 and model.pooling == "class":
            message = "After the last block, only the class token has relevance. Try an earlier layer."
            warnings.warn(message, stacklevel=2)
        maps = spread(model.on_grid(tokens, pixels.shape), pixels.shape, patch)
        tokens = tokens.cpu()
    maps, outputs = maps.cpu(), batch.targets.readable(outputs)
    explanations = []
    for i, (view, target) in enumerate(zip(batch.views, batch.targets.bind(outputs), strict=True)):
        relevance, photo = maps[i].clone(), view.image.photo
        image = model.preprocess.restore(view.pixels)
        box = model.preprocess.box(photo) if photo else (0, 0, *image.size)
        score, outline = target(outputs[i]).item(), target.outline(model, view.pixels)
        checker = _checker(view, config)
        explanations.append(
            Explanation(
                relevance=view.image.by_frame(relevance),
                patches=patch_sums(view.image.by_frame(relevance), patch),
                label=target.label(model),
                score=score,
                method=method.name,
                candidate=candidates[i] if candidates else None,
                image=image,
                probability=target.probability(model, outputs[i]),
                index=target.index if target.against is None else None,
                box=box,
                photo=seen_part(photo, box) if photo else image,
                layer=layer,
                tokens=None if tokens is None else tokens[i].clone(),
                check=checker(relevance, target, score) if checker else None,
                outline=None if outline is None else view.image.by_frame(outline),
            )
        )
    return Explained(explanations, outputs)


def _draw_scores(grid: Grid, caption: str) -> Drawing:
    explanations = [explanation for row in grid for explanation in row]
    page = frames_page(explanations) if explanations[0].relevance.ndim == 3 else None
    return Drawing(grid_figure(grid, caption), explanations, page)


def _explain_answer(batch: Batch, method: Method, config: ExplainConfig, progress: bool) -> Explained:
    view: Any = batch.views[0]
    explanations = explain_answer(view.model, batch.targets, method, config.seed, progress, _checker(view, config))
    return Explained(explanations, None)


def _draw_answer(grid: Grid, caption: str) -> Drawing:
    answers = [answer for column in zip(*grid, strict=True) for answer in column]
    return Drawing(answers_figure(answers, caption), answers, answers_page(answers))


PRESENTERS: dict[OutputKind, Presenter] = {
    "scores": Presenter(_explain_scores, _draw_scores),
    "answer": Presenter(_explain_answer, _draw_answer, has_page=True, shows_progress=True),
}
