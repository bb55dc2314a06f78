"""The plots, metrics.json and printed summary of `compact train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vitscope.compact.leaks import leak_notes
from vitscope.compact.stored import Compact
from vitscope.drawing.figures import line_style, plain, save_figure, tidy
from vitscope.runs.files import write_json
from vitscope.runs.results import REPORT_VERSION, Table

_MAX_CLASSES_IN_TABLE = 12  # more would not fit a terminal
_PANELS = {
    "Loss": {"loss": "classification", "attribution_loss": "attribution"},
    "Score": {"accuracy": "training accuracy", "validation": "validation metric"},
    "Evidence": {"entropy": "entropy (1 is flat)", "conflicts": "share of batches with a gradient conflict"},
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


def write_training_report(compact: Compact, folder: Path) -> None:
    labels, details = compact.classes.labels, compact.details
    write_json(folder / "metrics.json", {"format_version": REPORT_VERSION, "labels": labels, **details})
    save_figure(curves_figure(details["history"]), folder / "curves.png")
    save_figure(confusion_figure(details["test"]["confusion"], labels), folder / "confusion.png")


def training_view(compact: Compact, folder: Path) -> list[Table | str]:
    test, labels = compact.details["test"], compact.classes.labels
    names = "accuracy", "balanced_accuracy", "macro_f1"
    scores = ", ".join(f"{name.replace('_', ' ')} {test[name]:.3f}" for name in names)
    by_teacher = compact.details.get("teacher", {}).get("test_is_model_labelled")
    images = "test images, model-labelled by the teacher" if by_teacher else "test images"
    notes = leak_notes(test.get("leaks", 0), test.get("alike", ()))
    sentence = " ".join([f"On {test['images']} {images}: {scores}.", *notes, f"Model and plots: {folder}"])
    if len(labels) > _MAX_CLASSES_IN_TABLE:
        return [sentence]
    rows = [[label, *map(str, counts)] for label, counts in zip(labels, test["confusion"], strict=True)]
    return [Table(["true \\ predicted", *labels], rows), sentence]
