"""What `transcoder train` prints, and `TranscoderEvaluation`: the result of `transcoder evaluate`, with its page."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vitscope.drawing.figures import data_uri, line_style, tidy
from vitscope.drawing.pages import render
from vitscope.drawing.tables import EFFECTS, effect_cells, number
from vitscope.runs.files import write_json, write_text
from vitscope.runs.results import Result, Table
from vitscope.transcoders.contributions import Contributions
from vitscope.transcoders.evaluation import Effect, FitByLayer, ReplacementEffect
from vitscope.transcoders.transcoder import Transcoder

FORMAT_VERSION = 1
_TOKENS = {"all": "all tokens", "class": "class token", "patches": "patches"}


def training_view(transcoder: Transcoder) -> list[Table | str]:
    rows = [
        [str(layer), f"{scores['active']:.0f}", *(number(scores[name]) for name in ("r2", "cosine", "dead"))]
        for layer, scores in transcoder.scores.items()
    ]
    return [
        Table(["block", "active", "R²", "cosine", "dead"], rows),
        f"On held-out images: mean R² {transcoder.details['r2']:.3f}, cosine {transcoder.details['cosine']:.3f}.",
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscoderEvaluation(Result):
    """How well a transcoder stands in for the MLPs. `save` writes report.html and results.json.

    format_version:    that of results.json.
    model:             its name.
    images:            how many were scored.
    transcoder:        its size, and the settings and scores of its training.
    fit:               to each MLP's output: on "all" tokens and, with a class token, on "class" and "patches".
    original:          the scores of the model as it is.
    replacements:      those of each replacement model and control.
    contributions:     for each kind of token, the "raw" and the "centred" matrix.
    ablations:         the scores when the last MLP is rebuilt from some of its source layers, as in "drop top 1".
    top_source:        for each layer, the share of the images on which it is the last MLP's largest source.
    diagonal_control:  "trained" if that control was a transcoder of its own, and otherwise "masked".
    """

    format_version: int = FORMAT_VERSION
    model: str
    images: int
    transcoder: dict[str, Any]
    fit: dict[str, FitByLayer]
    original: Effect
    replacements: list[ReplacementEffect]
    contributions: dict[str, dict[str, Contributions]]
    ablations: dict[str, Effect]
    top_source: list[float]
    diagonal_control: str

    def view(self) -> list[Table | str]:
        original = ["none", "", "", *effect_cells(self.original)]
        replacements = [[row.window, row.tokens, row.by, *effect_cells(row)] for row in self.replacements]
        ablations = [[name, *effect_cells(effect)] for name, effect in self.ablations.items()]
        mean = self.fit["all"].mean
        return [
            Table(["blocks", "tokens", "replaced by", *self._columns()], [original, *replacements]),
            Table(["last MLP's sources", *self._columns()], ablations),
            f"Mean R² {mean.r2:.3f}, cosine {mean.cosine:.3f}.",
        ]

    def _write(self, folder: Path) -> None:
        write_json(folder / "results.json", self)
        write_text(folder / "report.html", self._page())

    def _columns(self) -> list[str]:
        return [title for name, title in EFFECTS.items() if name in self.original]

    def _page(self) -> str:
        figures = {"fit": fit_figure(self.fit), "contributions": contribution_figure(self.contributions)}
        return render(
            "transcoders/transcoder.html",
            result=self,
            figures={name: data_uri(figure) for name, figure in figures.items()},
            columns=self._columns(),
            cells=effect_cells,
            tokens=_TOKENS,
        )


def fit_figure(fit: Mapping[str, FitByLayer]) -> Figure:
    figure = Figure(figsize=(11, 3.4), dpi=110, layout="constrained")
    titles = {"r2": "R²", "cosine": "Cosine", "mse": "Mean squared error"}
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for index, (kind, scores) in enumerate(fit.items()):
            values = [row[name] for row in scores.layers]
            axes.plot(values, marker="o.x"[index], label=_TOKENS[kind], **line_style(index))
        # The class token of the first blocks hardly varies, so its R² can be far below 0.
        axes.set(**{"yscale": "log"} if name == "mse" else {"ylim": (max(axes.get_ylim()[0], -0.02), 1.01)})
        axes.locator_params("x", integer=True)
        tidy(axes, title, "block")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def contribution_figure(matrices: Mapping[str, Mapping[str, Contributions]]) -> Figure:
    figure = Figure(figsize=(10, 4.6 * len(matrices)), dpi=100, layout="constrained")
    panels = figure.subplots(len(matrices), 2, squeeze=False)
    for row, (kind, forms) in zip(panels, matrices.items(), strict=True):
        for axes, (form, shares) in zip(row, forms.items(), strict=True):
            matrix = np.array(shares.matrix)
            depth = matrix.shape[1]
            later = np.tri(depth + 1, depth, -1, dtype=bool)
            later[-1] = form == "centred"
            shown = axes.imshow(np.ma.masked_array(matrix, later), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
            for (source, target), value in np.ndenumerate(matrix):
                if depth <= 12 and not later[source, target]:
                    colour = "white" if abs(value) > 0.6 else "black"
                    axes.text(target, source, round(100 * value), ha="center", va="center", size=7, color=colour)
            axes.set_xticks(range(0, depth, depth // 16 + 1))
            ticks = list(range(0, depth, depth // 16 + 1))
            axes.set_yticks([*ticks, depth], [*map(str, ticks), "bias"])
            tidy(axes, f"{_TOKENS[kind].capitalize()}, {form}: {shares.diagonal:.0%} diagonal", "target", "source")
            axes.grid(False)
    figure.colorbar(shown, ax=panels, shrink=0.5, format=lambda value, _: f"{value:.0%}")
    return figure
