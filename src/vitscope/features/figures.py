"""The plots of a sweep, of the detectors, and of the kinds of feature in each block."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from vitscope.drawing.figures import COLOURS, MUTED, line_style, tidy

ByBlock = Mapping[str, Mapping[str, Any]]
SHOWN = 6  # detectors for each block


def sweep_figure(layers: ByBlock) -> Figure:
    """Points are measured, and lines are the fitted law."""
    figure = Figure(figsize=(10, 3.8 * len(layers)), dpi=120, layout="constrained")
    for panels, (layer, sweep) in zip(figure.subplots(len(layers), 2, squeeze=False), layers.items(), strict=True):
        runs, law = sweep["runs"], sweep["law"]
        for axes, (along, fixed) in zip(panels, (("features", "k"), ("k", "features")), strict=True):
            for index, value in enumerate(sorted({run[fixed] for run in runs})):
                on_line = [i for i, run in enumerate(runs) if run[fixed] == value]
                x, colour = [runs[i][along] for i in on_line], line_style(index)["color"]
                axes.loglog(x, [runs[i]["fvu"] for i in on_line], "o", color=colour, label=f"{fixed} = {value}")
                if law:
                    axes.loglog(x, [law["fitted"][i] for i in on_line], color=colour, linewidth=1)
            tidy(axes, f"Block {layer}, with the fitted law" if law else f"Block {layer}", along, "held-out FVU")
            axes.set_xticks(sorted({run[along] for run in runs}))
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
            axes.yaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")
            axes.legend(frameon=False, fontsize=8)
    return figure


def position_figure(layers: ByBlock) -> Figure:
    """A row for each block: how many detectors cover each patch, and then where the best ones fire."""
    rows = {layer: detectors for layer, detectors in layers.items() if detectors["position"]}
    figure = Figure(figsize=(1.45 * (SHOWN + 1), 1.6 * max(len(rows), 1)), dpi=120, layout="constrained")
    if not rows:
        figure.text(0.5, 0.5, "No position detectors were found.", ha="center", color=MUTED)
        return figure
    for panels, (layer, detectors) in zip(
        figure.subplots(len(rows), SHOWN + 1, squeeze=False), rows.items(), strict=True
    ):
        panels[0].imshow(detectors["covering"], cmap="cividis", vmin=0)
        panels[0].set_title(f"Block {layer}: {detectors['coverage']:.0%} covered", fontsize=8, weight="bold")
        for axes, detector in zip(panels[1:], detectors["position"], strict=False):
            axes.imshow(detector["map"], cmap="magma", vmin=0, vmax=1)
            axes.set_title(f"{detector['id']}  {detector['score']:.2f}", fontsize=8)
        for axes in panels:
            axes.set_axis_off()
    return figure


def curve_figure(layers: ByBlock, radii: Sequence[float]) -> Figure:
    """A polar plot for each detector: its response to an arc that opens towards each angle."""
    rows = {layer: detectors["curve"] for layer, detectors in layers.items() if detectors["curve"]}
    figure = Figure(figsize=(1.7 * SHOWN, 1.85 * len(rows) + 0.5), dpi=120, layout="constrained")
    if not rows:
        figure.text(0.5, 0.5, "No curve detectors were found.", ha="center", color=MUTED)
        return figure
    for row, curves in enumerate(rows.values()):
        for column, detector in enumerate(curves[:SHOWN]):
            axes = figure.add_subplot(len(rows), SHOWN, row * SHOWN + column + 1, projection="polar")
            names = [*(f"radius {radius:g}" for radius in radii), "straight line"]
            for index, values in enumerate([*detector["curves"], detector["lines"]]):
                style: dict[str, Any] = (
                    {"color": COLOURS[index]} if index < len(radii) else {"color": MUTED, "linestyle": "--"}
                )
                axes.plot(np.linspace(0, 2 * math.pi, len(values) + 1), [*values, values[0]], linewidth=1, **style)
            axes.set(xticklabels=[], yticks=[])
            axes.set_title(f"{detector['id']}  {detector['angle']:.0f}°", fontsize=8)
    figure.legend(axes.lines, names, loc="outside lower center", ncols=len(names), frameon=False, fontsize=8)
    return figure


def kinds_figure(kinds: Mapping[str, Mapping[str, int]], coherence: Mapping[str, Mapping[str, float]]) -> Figure:
    figure = Figure(figsize=(11, 3.8), dpi=120, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    totals, bottom = np.array([max(sum(row.values()), 1) for row in kinds.values()]), np.zeros(len(kinds))
    for kind, colour in zip(next(iter(kinds.values())), COLOURS, strict=False):
        shares = np.array([row[kind] for row in kinds.values()]) / totals
        left.bar(list(kinds), shares, bottom=bottom, color=colour, label=kind)
        bottom += shares
    tidy(left, "Kinds of feature (model-labelled)", "block", "share")
    left.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5), reverse=True)
    for index, units in enumerate(("features", "neurons")):
        right.plot(list(coherence), [row[units] for row in coherence.values()], "o", label=units, **line_style(index))
    tidy(right, "Coherence of the top crops", "block", "mean pairwise cosine")
    right.legend(frameon=False, fontsize=8)
    return figure
