"""`TranscoderInspection`: the result of `transcoder inspect`, and its page."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

from vitscope.data.preprocess import Preprocess
from vitscope.drawing.figures import COLOURS, data_uri, tidy
from vitscope.drawing.pages import render
from vitscope.runs.files import write_json, write_text
from vitscope.runs.results import Result, Table
from vitscope.transcoders.inspection import FeatureShare, Neighbour

FORMAT_VERSION = 1


class Pictures(NamedTuple):
    """What the page is drawn from: the model's input, where each listed feature fires, and how images are read."""

    pixels: Tensor
    maps: list[Tensor]
    preprocess: Preprocess


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscoderInspection(Result):
    """Where one image's final representation came from. `save` writes image.html and image.json.

    format_version:  that of image.json.
    model:           its name.
    layers:          the share of each source layer's features.
    rest:            those of "decoder biases", "transcoder error" and "attention and embedding". With `layers` they
                     sum to 1.
    features:        those with the largest shares, by magnitude.
    nearest:         for each layer, as "6", the images that it codes most alike. Empty without data.
    """

    format_version: int = FORMAT_VERSION
    model: str
    layers: list[float]
    rest: dict[str, float]
    features: list[FeatureShare]
    nearest: dict[str, list[Neighbour]]
    _pictures: Pictures = field(repr=False)

    def view(self) -> list[Table | str]:
        sources = {f"block {layer}": share for layer, share in enumerate(self.layers)} | self.rest
        return [
            Table(["source", "share"], [[name, f"{share:+.1%}"] for name, share in sources.items()]),
            Table(["feature", "share"], [[row.label, f"{row.share:+.1%}"] for row in self.features[:10]]),
        ]

    def _write(self, folder: Path) -> None:
        write_json(folder / "image.json", self)
        write_text(folder / "image.html", self._page())

    def _page(self) -> str:
        pixels, maps, preprocess = self._pictures
        image = preprocess.restore(pixels)
        examples = {neighbour.image: neighbour._example for row in self.nearest.values() for neighbour in row}
        photos = {name: preprocess.restore(example.read(preprocess).pixels) for name, example in examples.items()}
        return render(
            "transcoders/transcoder_image.html",
            result=self,
            image=data_uri(image),
            shares=data_uri(_share_figure(self.layers, self.rest)),
            maps=[data_uri(_lit(image, activations.numpy())) for activations in maps],
            photos={name: data_uri(ImageOps.contain(photo, (128, 128))) for name, photo in photos.items()},
        )


def _share_figure(layers: list[float], rest: dict[str, float]) -> Figure:
    figure = Figure(figsize=(7, 3.6), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.bar([*map(str, range(len(layers)))], layers, color=COLOURS[0])
    axes.bar([name.replace(" ", "\n", 1).replace("and ", "") for name in rest], list(rest.values()), color=COLOURS[1])
    for label in axes.get_xticklabels()[len(layers) :]:
        label.set(rotation=90, fontsize=8)
    tidy(axes, "Share of the final representation", "source layer")
    return figure


def _lit(image: Image.Image, values: np.ndarray) -> Image.Image:
    """The photo, dark but for the patches where a feature fires."""
    light = (50 + 205 * values / max(values.max(), 1e-30)).astype(np.uint8)
    mask = Image.fromarray(light).resize(image.size, Image.Resampling.NEAREST)
    return Image.composite(image, Image.new("RGB", image.size), mask)
