"""The Hide view: how an image's scores change when patches are hidden, or taken from a donor image."""

from dataclasses import dataclass
from itertools import groupby

from vitscope.api.occlude import occlude
from vitscope.app.heatmaps import MapQuestion, explained
from vitscope.app.jobs import Reply
from vitscope.app.predictions import step_size
from vitscope.app.workbench import Workbench
from vitscope.data.synsets import short
from vitscope.drawing.figures import data_uri
from vitscope.explanations.occlusion import changes_table

STEPS = 10  # points on each curve


@dataclass(frozen=True)
class OcclusionQuestion(MapQuestion):
    """The further fields are the arguments of `vitscope.occlude`. The donor is an image's key."""

    patches: str | None = None
    top: int | None = None
    donor: str | None = None


def occlusion(bench: Workbench, question: OcclusionQuestion) -> Reply:
    result = occlude(
        bench.model(question.model),
        bench.images.source(question.image),
        question.target,
        explained(bench, question)[1] if question.top else None,
        patches=question.patches,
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


def _as_ranges(numbers: list[int]) -> str:
    """Format sorted numbers as "3-7,12"."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
