"""The pages of `transcoder evaluate` and `transcoder inspect`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

from vitscope.report.figures import COLOURS, data_uri, line_style, tidy
from vitscope.report.pages import render
from vitscope.report.tables import EFFECTS, effect_cells

_TOKENS = {"all": "all tokens", "class": "class token", "patches": "patches"}


def transcoder_page(result: Mapping[str, Any]) -> str:
    figures = {"fit": fit_figure(result["fit"]), "contributions": contribution_figure(result["contributions"])}
    return render(
        "transcoder.html", result=result, figures={name: data_uri(figure) for name, figure in figures.items()},
        columns=[EFFECTS[name] for name in EFFECTS if name in result["original"]], cells=effect_cells, tokens=_TOKENS,
    )  # fmt: skip


def fit_figure(fit: Mapping[str, Any]) -> Figure:
    figure = Figure(figsize=(11, 3.4), dpi=110, layout="constrained")
    titles = {"r2": "R²", "cosine": "Cosine", "mse": "Mean squared error"}
    for axes, (name, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for index, (kind, own) in enumerate(fit.items()):
            values = [row[name] for row in own["layers"]]
            axes.plot(values, marker="o.x"[index], label=_TOKENS[kind], **line_style(index))
        # The class token of the first blocks hardly varies, so its R² can be far below 0.
        axes.set(**{"yscale": "log"} if name == "mse" else {"ylim": (max(axes.get_ylim()[0], -0.02), 1.01)})
        axes.locator_params("x", integer=True)
        tidy(axes, title, "block")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def contribution_figure(found: Mapping[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 4.6 * len(found)), dpi=100, layout="constrained")
    panels = figure.subplots(len(found), 2, squeeze=False)
    for row, (kind, forms) in zip(panels, found.items(), strict=True):
        for axes, (form, own) in zip(row, forms.items(), strict=True):
            matrix = np.array(own["matrix"])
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
            tidy(axes, f"{_TOKENS[kind].capitalize()}, {form}: {own['diagonal']:.0%} diagonal", "target", "source")
            axes.grid(False)
    figure.colorbar(shown, ax=panels, shrink=0.5, format=lambda value, _: f"{value:.0%}")
    return figure


def image_page(
    result: Mapping[str, Any], image: Image.Image, maps: Sequence[Tensor], photos: Mapping[str, Image.Image]
) -> str:
    figure = Figure(figsize=(7, 3.6), dpi=100, layout="constrained")
    axes, layers, rest = figure.subplots(), result["layers"], result["rest"]
    axes.bar([*map(str, range(len(layers)))], layers, color=COLOURS[0])
    axes.bar([name.replace(" ", "\n", 1).replace("and ", "") for name in rest], list(rest.values()), color=COLOURS[1])
    for label in axes.get_xticklabels()[len(layers) :]:
        label.set(rotation=90, fontsize=8)
    tidy(axes, "Share of the final representation", "source layer")
    return render(
        "transcoder_image.html", result=result, image=data_uri(image), shares=data_uri(figure),
        maps=[data_uri(_lit(image, own.numpy())) for own in maps],
        photos={name: data_uri(ImageOps.contain(photo, (128, 128))) for name, photo in photos.items()},
    )  # fmt: skip


def _lit(image: Image.Image, values: np.ndarray) -> Image.Image:
    """The photo, dark but for the patches where a feature fires."""
    light = (50 + 205 * values / max(values.max(), 1e-30)).astype(np.uint8)
    mask = Image.fromarray(light).resize(image.size, Image.Resampling.NEAREST)
    return Image.composite(image, Image.new("RGB", image.size), mask)
