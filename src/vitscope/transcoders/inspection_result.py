"""`TranscoderInspection`: the result of `inspect_transcoder`, and its page."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor

from vitscope.data.example import Example
from vitscope.data.preprocess import Preprocess
from vitscope.drawing.figures import COLOURS, data_uri, tidy
from vitscope.drawing.pages import render
from vitscope.runs.files import write_json, write_text
from vitscope.runs.records import Record
from vitscope.runs.results import Report, Table


@dataclass(frozen=True, eq=False)
class FeatureShare(Record):
    """What one feature contributes to the final representation.

    Attributes:
        id: The feature, such as "L6#123".
        label: The id, followed by the feature's name if it has one.
        share: Its share of the final representation. It may be negative.
    """

    id: str
    label: str
    share: float


@dataclass(frozen=True, eq=False)
class Neighbour(Record):
    """An image whose feature activations in one block are similar to those of the inspected image.

    Attributes:
        image: The image's name.
        label: Its class, if it has one.
        cosine: The cosine similarity of the two images' centred activations.
    """

    image: str
    label: str | int | None
    cosine: float
    _example: Example = field(repr=False)


class Pictures(NamedTuple):
    """What the page is drawn from."""

    pixels: Tensor  # (channels, height, width): the model's input
    maps: list[Tensor]  # for each listed feature, (rows, columns): where it fires
    preprocess: Preprocess


@dataclass(frozen=True, eq=False, kw_only=True)
class TranscoderInspection(Report):
    """Which blocks and features make up one image's final representation. `save` writes image.html and image.json.

    Attributes:
        model: The model's name.
        layers: For each block, the share of all its features together.
        rest: The shares of "decoder biases", "transcoder error" and "attention and embedding". Together with `layers`
            they sum to 1.
        features: The features with the largest shares, by magnitude.
        nearest: For each block, such as "6", the images with the most similar activations. It is empty without data.
    """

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
            maps=[data_uri(_highlighted(image, activations.numpy())) for activations in maps],
            photos={name: data_uri(ImageOps.contain(photo, (128, 128))) for name, photo in photos.items()},
        )


def _share_figure(layers: list[float], rest: dict[str, float]) -> Figure:
    figure = Figure(figsize=(7, 3.6), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.bar([*map(str, range(len(layers)))], layers, color=COLOURS[0])
    axes.bar([name.replace(" ", "\n", 1).replace("and ", "") for name in rest], list(rest.values()), color=COLOURS[1])
    for label in axes.get_xticklabels()[len(layers) :]:
        label.set(rotation=90, fontsize=8)
    tidy(axes, "Share of the final representation", "source block")
    return figure


def _highlighted(image: Image.Image, values: np.ndarray) -> Image.Image:
    """The photo, darkened except at the patches where a feature fires."""
    light = (50 + 205 * values / max(values.max(), 1e-30)).astype(np.uint8)
    mask = Image.fromarray(light).resize(image.size, Image.Resampling.NEAREST)
    return Image.composite(image, Image.new("RGB", image.size), mask)
