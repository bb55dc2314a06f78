"""The page of an evaluation: the table, the occlusion curves, and each method's best and worst images."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vitscope.report import tables
from vitscope.report.figures import data_uri, line_style, plain, tidy
from vitscope.report.heatmaps import overlay
from vitscope.report.pages import render

Curves = Mapping[str, Sequence[float]]


class Shown(NamedTuple):
    name: str
    target: str
    score: float
    image: Image.Image
    patches: Sequence[Sequence[int]]


def evaluation_page(
    summary: dict[str, Any],
    curves: Mapping[str, Sequence[Curves]],
    ranked_by: str,
    examples: Mapping[str, Mapping[str, Sequence[Shown]]],
) -> str:
    def thumbnail(shown: Shown) -> str:
        return data_uri(overlay(shown.image, np.array(shown.patches, dtype=np.float32)))

    plot = data_uri(_curves_figure(curves)) if any(curves.values()) else None
    return render(
        "evaluation.html",
        summary=summary,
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
        for index, (method, own) in enumerate(curves.items()):
            fractions = own[0]["fractions"]
            mean = np.mean([np.interp(fractions, curve["fractions"], curve[order]) for curve in own], axis=0)
            axes.plot(fractions, mean, marker=".", label=plain(method), **line_style(index))
        tidy(axes, title, "share of patches hidden", "mean target logit" if axes is panels[0] else "")
    panels[1].legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return figure
