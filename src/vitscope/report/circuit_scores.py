"""The figure of `circuit-eval`."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from vitscope.report.figures import line_style, tidy

_PANELS = "faithfulness", "completeness", "causality", "faithfulness without errors", "completeness without errors"


def scores_figure(result: Mapping[str, Any]) -> Figure:
    figure = Figure(figsize=(12, 7), dpi=110, layout="constrained")
    *panels, last = figure.subplots(2, 3).ravel()
    for axes, score in zip(panels, _PANELS, strict=True):
        for index, (name, scores) in enumerate(result["methods"].items()):
            if score in scores:
                axes.plot(result["sizes"], scores[score]["curve"], marker="o", label=name, **line_style(index))
        axes.set(xscale="log", ylim=(-0.03, 1.03))
        axes.set_xticks(result["sizes"], map(str, result["sizes"]))
        axes.minorticks_off()
        tidy(axes, score.capitalize(), "nodes a layer")
    for index, pairs in enumerate(("within", "between")):
        values = [float("nan") if row[pairs] is None else row[pairs] for row in result["dice"].values()]
        last.plot(
            list(result["dice"]), values, marker=".", label=f"{pairs} classes", color="k", linestyle=("-", ":")[index]
        )
    tidy(last, "Dice score of the top 100 nodes", "block")
    last.legend(frameon=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    return figure
