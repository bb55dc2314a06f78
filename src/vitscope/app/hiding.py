"""The Hide view: how an image's scores change when patches are hidden, or taken from a donor image."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from vitscope.api.occlude import occlude
from vitscope.app.heatmaps import MapQuestion, explained
from vitscope.app.jobs import Reply
from vitscope.app.predictions import step_size
from vitscope.app.workbench import MAIN, Workbench
from vitscope.data.example import prepare
from vitscope.data.synsets import short
from vitscope.drawing.figures import data_uri
from vitscope.explanations.occlusion import Frame, changes_table
from vitscope.metrics.hiding import read_patches
from vitscope.targets.viewers import viewer_of
from vitscope.vlm.question import Question

STEPS = 10  # points on each curve


@dataclass(frozen=True)
class OcclusionQuestion(MapQuestion):
    """The further fields are the arguments of `vitscope.occlude`. The donor is an image's key.

    `brushed` is the key of the model whose patches those are, if it is another one.
    """

    patches: str | None = None
    top: int | None = None
    donor: str | None = None
    brushed: str | None = None


def occlusion(bench: Workbench, question: OcclusionQuestion) -> Reply:
    result = occlude(
        bench.model(question.model),
        bench.images.source(question.image),
        question.target,
        explained(bench, question)[1] if question.top else None,
        patches=_same_region(bench, question) if question.patches and question.brushed else question.patches,
        top=question.top,
        donor=None if question.donor is None else bench.images.source(question.donor),
        **question.options(bench),
    )
    words = ["--patches", _as_ranges(result.patches)] if question.top is None else ["--top", str(question.top)]
    words += [] if question.donor is None else ["--donor", bench.images.word(question.donor)]
    return {
        **result,
        **result._frame._asdict(),
        "caption": result.caption,
        "table": changes_table(result.target, result.classes)._asdict(),
        "picture": data_uri(result._changed),
        "commands": [bench.command("occlude", *question.words(bench), *words)],
    }


def curves(bench: Workbench, question: MapQuestion) -> Reply:
    model, source = bench.model(question.model), bench.images.source(question.image)
    _, heatmap = explained(bench, question)
    result = occlude(
        model, source, question.target, heatmap, steps=STEPS, batch_size=step_size(model), **question.options(bench)
    )
    return {
        **(result.curves or {}),
        "label": short(result.target.label),
        "commands": [bench.command("occlude", *question.words(bench), "--steps", STEPS)],
    }


def _same_region(bench: Workbench, question: OcclusionQuestion) -> list[int]:
    """Return the patches that lie mostly on those that were brushed for another model, or else the nearest to that."""
    brushed, wanted = (_patch_edges(bench, question, key or MAIN) for key in (question.brushed, question.model))
    chosen = np.zeros([len(edges) - 1 for edges in brushed])
    chosen.flat[read_patches(question.patches or "", chosen.size)] = 1
    of_rows, of_columns = map(_overlaps, brushed, wanted)
    covered = (of_rows @ chosen @ of_columns.T).ravel()
    return np.flatnonzero((covered > 0) & (covered >= min(0.5, covered.max()))).tolist()


def _patch_edges(bench: Workbench, question: MapQuestion, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of a model's rows and columns of patches, in shares of the photo."""
    viewer = viewer_of(model := bench.model(key))
    any_question = viewer.supported_question(Question("?", "?", question.tiles))  # the words do not move a patch
    view = viewer.view(prepare(bench.images.source(question.image), model.preprocess), any_question)
    left, top, right, bottom = view.model.preprocess.box_in_shares(view.image.photo)
    (rows, columns), (height, width) = view.model.grid(view.pixels.shape), Frame.of(view.model, view.image).covered
    return (
        np.linspace(top, top + height * (bottom - top), rows + 1),
        np.linspace(left, left + width * (right - left), columns + 1),
    )


def _overlaps(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Return the share of each new interval that each old one covers, as (new, old). Both are given by their edges."""
    shared = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
    return np.asarray(shared.clip(0) / np.diff(new)[:, None])


def _as_ranges(numbers: list[int]) -> str:
    """Format sorted numbers as "3-7,12"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
