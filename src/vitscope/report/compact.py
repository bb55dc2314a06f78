"""The figures of `compact train`, and the page of `compact study`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vitscope.metrics.catalogue import METRICS
from vitscope.report.figures import COLOURS, data_uri, line_style, plain, tidy
from vitscope.report.pages import render
from vitscope.report.tables import difference_cells, spread_text

_PANELS = {
    "Loss": {"loss": "classification", "attribution_loss": "attribution"},
    "Score": {"accuracy": "training accuracy", "validation": "validation metric"},
    "Evidence": {"entropy": "entropy (1 is flat)", "conflicts": "share of batches in conflict"},
}


def curves_figure(history: Sequence[Mapping[str, float]]) -> Figure:
    panels = {title: names for title, names in _PANELS.items() if names.keys() & history[-1].keys()}
    figure = Figure(figsize=(4 * len(panels), 3.4), dpi=110, layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for index, (name, label) in enumerate(names.items()):
            if points := [(row["epoch"], row[name]) for row in history if name in row]:
                axes.plot(*zip(*points, strict=True), marker=".", label=label, **line_style(index))
        axes.locator_params("x", integer=True)
        axes.legend(frameon=False)
        tidy(axes, title, "epoch")
    return figure


def confusion_figure(confusion: Sequence[Sequence[int]], labels: Sequence[str]) -> Figure:
    counts, side = np.array(confusion), min(3.6 + 0.4 * len(labels), 20)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = Figure(figsize=(side + 1, side), dpi=110, layout="constrained")
    axes, names = figure.subplots(), [plain(label[:30]) for label in labels]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (true, predicted), count in np.ndenumerate(counts if len(labels) <= 40 else counts[:0]):
        colour = "white" if shares[true, predicted] > 0.5 else "black"
        axes.text(predicted, true, str(count), ha="center", va="center", color=colour)
    axes.set_xticks(range(len(names)), names, rotation=40, ha="right")
    axes.set_yticks(range(len(names)), names)
    tidy(axes, "Test images", "predicted", "true")
    axes.grid(False)
    return figure


def study_page(result: Mapping[str, Any]) -> str:
    sets = list(dict.fromkeys(run["data"] for run in result["runs"]))
    figure = Figure(figsize=(4 * min(len(sets), 3), 3.2 * -(-len(sets) // 3)), dpi=110, layout="constrained")
    for place, name in enumerate(sets):
        axes = figure.add_subplot(-(-len(sets) // 3), min(len(sets), 3), place + 1)
        for seed in result["seeds"]:
            own = [run for run in result["runs"] if (run["data"], run["seed"]) == (name, seed)]
            points = [run["condition"] for run in own], [run["score"] for run in own]
            axes.plot(*points, marker="o", alpha=0.6, color=COLOURS[1])
        tidy(axes, name, "", result["scores"][name]["metric"].replace("_", " "))
    columns = {column.name: column for metric in METRICS.values() for column in metric.columns}
    return render(
        "study.html", result=result, figure=data_uri(figure), spread=spread_text, difference=difference_cells,
        columns=[columns[name] for name in (result["maps"][0]["scores"] if result["maps"] else ())],
    )  # fmt: skip
