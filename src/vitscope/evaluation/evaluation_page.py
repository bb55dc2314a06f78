"""The page of an evaluation: the verdict, the table, the occlusion curves, and each method's best and worst images."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vitscope.drawing.figures import data_uri, line_style, plain, tidy
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render
from vitscope.evaluation import tables
from vitscope.evaluation.verdict import RULE, Verdict

Curves = Mapping[str, Sequence[float]]  # the occlusion curves of one image, by name


class Thumbnail(NamedTuple):
    """One of a method's best or worst images."""

    name: str
    target: str
    score: float
    image: Image.Image
    patches: Sequence[Sequence[int]]


def evaluation_page(
    summary: dict[str, Any],
    verdict: Verdict,
    curves: Mapping[str, Sequence[Curves]],
    ranked_by: str,
    examples: Mapping[str, Mapping[str, Sequence[Thumbnail]]],
) -> str:
    def thumbnail(shown: Thumbnail) -> str:
        return data_uri(overlay(shown.image, np.array(shown.patches, dtype=np.float32)))

    plot = data_uri(_curves_figure(curves)) if any(curves.values()) else None
    return render(
        "evaluation/evaluation.html",
        summary=summary,
        verdict=verdict,
        rule=RULE,
        plot=plot,
        ranked_by=ranked_by,
        examples=examples,
        thumbnail=thumbnail,
        tables=tables,
    )


def _curves_figure(curves: Mapping[str, Sequence[Curves]]) -> Figure:
    figure = Figure(figsize=(10.5, 3.8), dpi=120, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    titles = {
        "most_first": "Most relevant hidden first: lower is better",
        "least_first": "Least relevant hidden first: higher is better",
    }
    for axes, (order, title) in zip(panels, titles.items(), strict=True):
        for index, (method, by_image) in enumerate(curves.items()):
            fractions = by_image[0]["fractions"]
            mean = np.mean([np.interp(fractions, curve["fractions"], curve[order]) for curve in by_image], axis=0)
            axes.plot(fractions, mean, marker=".", label=plain(method), **line_style(index))
        tidy(axes, title, "share of patches hidden", "mean score of the target" if axes is panels[0] else "")
    panels[1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
