"""The two figures of `diagnose`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from vitscope.drawing.figures import line_style, plain, tidy


class CancellationMap(NamedTuple):
    """The cancellation C at each patch of one image, in the early, middle and late blocks."""

    model: str
    image: Image.Image
    thirds: dict[str, np.ndarray]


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


def cancellation_figure(rows: Sequence[CancellationMap]) -> Figure:
    """A row for each model: the image, and C at its patches in each third of the network."""
    columns = 1 + len(rows[0].thirds)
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
