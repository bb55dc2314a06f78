"""Figures of cancellation and amplification."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from vitscope.report.figures import line_style, plain, tidy


def depth_figure(models: Sequence[Mapping[str, Any]]) -> Figure:
    """C and A by depth, and A against C."""
    figure = Figure(figsize=(12, 3.9), dpi=120, layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for index, model in enumerate(models):
        c, a, ruled = ([row[name] for row in model["additions"]] for name in ("C", "A", "A_gamma"))
        depth = [row["depth"] for row in model["additions"]]
        colour = line_style(index)["color"]
        left.plot(depth, c, color=colour, marker=".", label=plain(model["model"]))
        middle.plot(depth, a, color=colour, marker=".")
        middle.plot(depth, ruled, color=colour, linestyle="--")
        right.scatter(c, a, color=colour, s=14)
    tidy(left, "Cancellation C", "blocks passed")
    tidy(middle, "Amplification A: plain, and γ rule (dashed)", "blocks passed")
    tidy(right, "Each addition, plain rule", "C", "A")
    for axes in (left, middle):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=min(len(models), 3), frameon=False)
    return figure


def cancellation_figure(rows: Sequence[tuple[str, Image.Image, Mapping[str, np.ndarray]]]) -> Figure:
    """For each model: the image, and its patches' C in each part of the network."""
    columns = 1 + len(rows[0][2])
    figure = Figure(figsize=(2.9 * columns, 2.6 * len(rows)), dpi=120, layout="constrained")
    for panels, (name, image, maps) in zip(figure.subplots(len(rows), columns, squeeze=False), rows, strict=True):
        panels[0].imshow(image)
        panels[0].set_title(name[-34:], fontsize=9, parse_math=False)
        for axes, (title, values) in zip(panels[1:], maps.items(), strict=True):
            figure.colorbar(axes.imshow(values, cmap="viridis"), ax=axes, shrink=0.8)
            axes.set_title(f"C, {title}", fontsize=9)
        for axes in panels:
            axes.set_axis_off()
    return figure
