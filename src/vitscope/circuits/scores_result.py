"""`CircuitScores`: the result of `vitscope.evaluate_circuits`, and its figure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from vitscope.circuits.evaluation import SCORES
from vitscope.circuits.scoring import PUBLISHED_SHARES, MeanCurve
from vitscope.drawing.figures import line_style, save_figure, tidy
from vitscope.drawing.tables import number, score_text
from vitscope.runs.files import write_json
from vitscope.runs.results import Result, Table

FORMAT_VERSION = 1
_PANELS = "faithfulness", "completeness", "causality", "faithfulness without errors", "completeness without errors"


@dataclass(frozen=True, eq=False)
class CircuitScores(Result):
    """How good each method's circuits are. `save` writes circuit-eval.json and circuit-eval.png.

    format_version:  of circuit-eval.json.
    model:           its name.
    images:          how many were scored.
    sizes:           the circuits' sizes, in nodes a layer.
    methods:         by method and then by score: the mean curve over the sizes, and its area on a logarithmic axis.
    dice:            by layer, the mean overlap of two images' circuits "within" a class and "between" classes.
    published:       as `methods`, by the protocol of Kim et al.: over `published_shares` of the features, with the
                     errors, and with the area on a linear axis.
    """

    format_version: int = field(default=FORMAT_VERSION, kw_only=True)
    model: str
    images: int
    sizes: list[int]
    methods: dict[str, dict[str, MeanCurve]]
    dice: dict[str, dict[str, float | None]]
    published: dict[str, dict[str, MeanCurve]] = field(default_factory=dict)
    published_shares: list[float] = field(default_factory=lambda: list(PUBLISHED_SHARES))

    def view(self) -> list[Table | str]:
        dice = [[pairs, *(number(row[pairs]) for row in self.dice.values())] for pairs in ("within", "between")]
        published: list[Table | str] = [
            _areas(self.published, SCORES[:2]),
            "As Kim et al. report: from 0.1% to all of the features, on a linear axis, where large circuits dominate.",
        ]
        return [
            _areas(self.methods, SCORES),
            "Areas over a logarithmic axis of size ± standard error; p is a paired Wilcoxon test against the first.",
            *(published if self.published else []),
            Table(["Dice, block", *self.dice], dice),
        ]

    def _write(self, folder: Path) -> None:
        write_json(folder / "circuit-eval.json", self)
        save_figure(scores_figure(self), folder / "circuit-eval.png")


def _areas(methods: dict[str, dict[str, MeanCurve]], scores: Sequence[str]) -> Table:
    rows = [[name, *("  ".join(score_text(curves.get(score))) for score in scores)] for name, curves in methods.items()]
    return Table(["method", *scores], rows)


def scores_figure(result: CircuitScores) -> Figure:
    figure = Figure(figsize=(12, 7), dpi=110, layout="constrained")
    *panels, last = figure.subplots(2, 3).ravel()
    for axes, score in zip(panels, _PANELS, strict=True):
        for index, (name, scores) in enumerate(result.methods.items()):
            if score in scores:
                axes.plot(result.sizes, scores[score].curve, marker="o", label=name, **line_style(index))
        axes.set(xscale="log", ylim=(-0.03, 1.03))
        axes.set_xticks(result.sizes, map(str, result.sizes))
        axes.minorticks_off()
        tidy(axes, score.capitalize(), "nodes a layer")
    for index, pairs in enumerate(("within", "between")):
        values = [float("nan") if row[pairs] is None else row[pairs] for row in result.dice.values()]
        last.plot(
            list(result.dice), values, marker=".", label=f"{pairs} classes", color="k", linestyle=("-", ":")[index]
        )
    tidy(last, "Dice score of the top 100 nodes", "block")
    last.legend(frameon=False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=7, frameon=False)
    return figure
