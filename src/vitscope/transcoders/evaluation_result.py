"""`TranscoderEvaluation`: the result of `evaluate_transcoder`, and its page."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from vitscope.drawing.figures import data_uri, line_style, tidy
from vitscope.drawing.pages import render
from vitscope.runs.files import write_json, write_text
from vitscope.runs.records import Record, optional
from vitscope.runs.results import Report, Table
from vitscope.transcoders.contributions import Contributions, Fit
from vitscope.transcoders.tables import EFFECTS, effect_cells

_TOKENS = {"all": "all tokens", "class": "class token", "patches": "patches"}


@dataclass(frozen=True, eq=False)
class FitByLayer(Record):
    """The fit on one kind of token.

    Attributes:
        layers: The fit of each block.
        mean: The mean over the blocks.
    """

    layers: list[Fit]
    mean: Fit


@dataclass(frozen=True, eq=False)
class Effect(Record):
    """What a change does to a model's outputs, averaged over the images.

    Attributes:
        output_cosine: The cosine similarity of the changed outputs and the original ones.
        agreement: The fraction of predictions that stay the same. Only a classifier has it.
        kl: KL(original ‖ changed), in nats. Only a classifier has it.
        accuracy: The accuracy after the change. It is given only if the images' labels are among the model's classes.
    """

    output_cosine: float
    agreement: float | None = optional()
    kl: float | None = optional()
    accuracy: float | None = optional()


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplacementEffect(Effect):
    """The `Effect` of replacing some MLPs.

    Attributes:
        window: The blocks that were replaced, such as "7-11", or "none".
        tokens: The tokens on which they were replaced: "class", "patches" or "all".
        by: What replaced them: "transcoder", or the control "mean" or "diagonal".
    """

    window: str
    tokens: str
    by: str


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscoderEvaluation(Report):
    """How well a transcoder can replace the MLPs. `save` writes report.html and results.json.

    Attributes:
        model: The model's name.
        images: The number of images that were scored.
        transcoder: Its size, and the options and scores of its training.
        fit: How well it predicts each MLP's output, on "all" tokens. A model with a class token also has "class" and
            "patches".
        original: The scores of the unchanged model.
        replacements: The scores of each replacement model and each control.
        contributions: The "raw" and the "centred" contribution matrix, for each kind of token.
        ablations: The scores when the last MLP's output is predicted from only some source blocks. The keys are
            names such as "drop top 1".
        top_source: For each block, the fraction of images in which it is the largest source for the last MLP.
        diagonal_control: "trained" if that control was a separately trained transcoder, and otherwise "masked".
    """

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
            Table(["source blocks of the last MLP", *self._columns()], ablations),
            f"Fit to the MLPs' outputs: mean R² {mean.r2:.3f}, mean cosine {mean.cosine:.3f}.",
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
            hidden = np.tri(depth + 1, depth, -1, dtype=bool)  # a block cannot feed an earlier one
            hidden[-1] = form == "centred"
            shown = axes.imshow(np.ma.masked_array(matrix, hidden), cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
            for (source, target), value in np.ndenumerate(matrix):
                if depth <= 12 and not hidden[source, target]:
                    colour = "white" if abs(value) > 0.6 else "black"
                    axes.text(target, source, round(100 * value), ha="center", va="center", size=7, color=colour)
            ticks = list(range(0, depth, depth // 16 + 1))
            axes.set_xticks(ticks)
            axes.set_yticks([*ticks, depth], [*map(str, ticks), "bias"])
            tidy(axes, f"{_TOKENS[kind].capitalize()}, {form}: {shares.diagonal:.0%} diagonal", "target", "source")
            axes.grid(False)
    figure.colorbar(shown, ax=panels, shrink=0.5, format=lambda value, _: f"{value:.0%}")
    return figure
