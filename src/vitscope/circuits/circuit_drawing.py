"""A circuit as a figure and as a page. Both are drawn from its JSON, with the layers from left to right."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path as Curve
from PIL import Image
from torch import Tensor

from vitscope.circuits.concepts import Concept
from vitscope.circuits.story import ABOUT_SINKS, errors_warning, paragraph, stance
from vitscope.drawing.figures import COLOURS, INK, MUTED, data_uri, save_figure
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render
from vitscope.runs.files import write_text

MAX_EDGES = 20  # edges drawn between two layers of the figure
MAX_NODES = 16  # nodes drawn in a layer of the figure
CONCEPT_EXAMPLES = 4
LEGEND = (
    "Each node's number is the measured drop in the target's value when that node alone is set to its baseline. "
    "An edge is measured in the same run: it is the share of the later node, or of the target's value, that is "
    "then lost. Orange means a loss, and blue a gain."
)
_STEP, _ROW, _TILE = 1.9, 0.72, 0.36  # inches: between columns, between rows, and the side of a crop


class NodePictures(NamedTuple):
    peak: Image.Image  # the crop of this image where the node is furthest from its baseline
    examples: list[Image.Image]
    relevance: np.ndarray
    caption: str  # of that heatmap

    def strip(self, side: int = 56) -> Image.Image:
        """Return this image's crop and two top examples, side by side."""
        crops = [self.peak, *self.examples[:2]]
        strip = Image.new("RGB", ((side + 2) * len(crops) - 2, side), "white")
        for place, picture in enumerate(crops):
            strip.paste(picture.resize((side, side)), ((side + 2) * place, 0))
        return strip


class Pictures(NamedTuple):
    photo: Image.Image
    nodes: Mapping[str, NodePictures]  # by id, for all but the error nodes
    places: Sequence[Tensor]  # of each concept, as (rows, columns)


def write_drawings(folder: Path, circuit: Mapping[str, Any], pictures: Pictures, names: Mapping[str, str]) -> Path:
    """Write the figure and the page of a measured circuit, and return the page's path. `names` are the user's own."""
    figure = circuit_figure(circuit, pictures.photo, pictures.nodes)
    for suffix in (".svg", ".png"):
        save_figure(figure, folder / f"circuit{suffix}")
    write_text(folder / "circuit.html", circuit_page(circuit, pictures, names))
    return folder / "circuit.html"


def scores_text(circuit: Mapping[str, Any]) -> tuple[str, str]:
    """Return a sentence with the scores, and a text that explains them."""
    if circuit["faithfulness"] is None:
        return "The features have no effect on this target.", "Its value comes from the error nodes alone."
    units = circuit["units"]
    without = "none" if units == "neurons" else "only the error nodes"
    return (
        f"Faithfulness {circuit['faithfulness']:.2f}, completeness {circuit['completeness']:.2f}.",
        f"The target's value is {circuit['value']:.3g} with all {units}, and {circuit['empty_value']:.3g} with "
        f"{without}. Faithfulness is the share of that difference which these nodes give on their own, and "
        "completeness is the share that is lost without them.",
    )


def circuit_figure(circuit: Mapping[str, Any], photo: Image.Image, pictures: Mapping[str, NodePictures]) -> Figure:
    layers = list(circuit["error_shares"])
    all_nodes = [[node for node in circuit["nodes"] if node["layer"] == layer] for layer in layers]
    columns = [[*units[:MAX_NODES], error] for *units, error in all_nodes]
    width = _STEP * len(layers) + 2
    crops_legend = "Each node's left crop is from this image, and any others are its top examples."
    notes = textwrap.wrap(
        " ".join([errors_warning(circuit) or "", *scores_text(circuit), LEGEND, crops_legend]), int(17 * width)
    )
    notes_height = 0.12 * len(notes) + 0.15
    height = 0.5 + _ROW * max(map(len, columns)) + notes_height
    figure = Figure(figsize=(width, height), dpi=min(130, 8000 / max(width, height)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()

    def write(x: float, y: float, text: str, size: float, colour: str = INK) -> None:
        axes.text(x, y, text, size=size, color=colour, va="top", parse_math=False, zorder=4)

    def place(picture: Image.Image, x: float, y: float, tall: float) -> float:
        wide = tall * picture.width / picture.height
        axes.imshow(picture, extent=(x, x + wide, y + tall, y), zorder=3, interpolation="none")
        return wide

    ports = {
        "target": (width - 1.75, width - 1.75, height / 2)
    }  # where edges attach: a node's left x, right x and middle y
    for column, (layer, nodes) in enumerate(zip(layers, columns, strict=True)):
        x = 0.15 + column * _STEP
        count = len(all_nodes[column]) - 1
        write(x, 0.12, f"Block {layer}" + f": {MAX_NODES} of {count}" * (count > MAX_NODES), 11)
        for row, node in enumerate(nodes):
            y, wide = 0.45 + row * _ROW, 3 * _TILE
            if node["id"] in pictures:
                wide = place(pictures[node["id"]].strip(), x, y, _TILE)
            else:
                axes.add_patch(Rectangle((x, y), wide, _TILE, facecolor="#eef0f4", zorder=3))
                write(x + 0.08, y + 0.12, "error", 9)
            write(x, y + _TILE + 0.03, f"{node['id']}  {node['measured']:+.2g}", 7)
            write(x, y + _TILE + 0.16, textwrap.shorten(node["name"] or "", 32, placeholder="..."), 6.5, MUTED)
            ports[node["id"]] = x, x + wide, y + _TILE / 2
    visible = [edge for edge in circuit["edges"] if edge["to"] in ports and edge["measured"]]
    for nodes in columns:
        sources = {node["id"] for node in nodes}
        edges = sorted((e for e in visible if e["from"] in sources), key=lambda e: abs(e["measured"]))[-MAX_EDGES:]
        for edge in edges:
            (_, x0, y0), (x1, _, y1) = ports[edge["from"]], ports[edge["to"]]
            share, bend = abs(edge["measured"] / edges[-1]["measured"]), (x0 + x1) / 2
            curve = Curve([(x0, y0), (bend, y0), (bend, y1), (x1, y1)], [Curve.MOVETO, *[Curve.CURVE4] * 3])
            colour = COLOURS[edge["measured"] < 0]
            axes.add_patch(
                PathPatch(curve, fill=False, color=colour, linewidth=0.3 + 4 * share, alpha=0.3 + 0.6 * share)
            )
    tall = 1.5 * min(photo.height / photo.width, 1)
    place(photo, width - 1.75, (height - tall) / 2, tall)
    write(width - 1.75, (height + tall) / 2 + 0.08, "\n".join(textwrap.wrap(circuit["target"], 20, max_lines=4)), 10)
    write(0.15, height - notes_height, "\n".join(notes), 7, MUTED)
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="auto")
    return figure


def circuit_page(circuit: Mapping[str, Any], pictures: Pictures, names: Mapping[str, str]) -> str:
    small = pictures.photo.copy()
    small.thumbnail((280, 280))
    shown = {
        name: {
            "strip": data_uri(of_node.strip()),
            "heatmap": data_uri(overlay(small, of_node.relevance)),
            "caption": of_node.caption,
            "examples": _thumbnails(of_node.examples),
        }
        for name, of_node in pictures.nodes.items()
    }
    scores, meaning = scores_text(circuit)
    return render(
        "circuits/circuit.html",
        circuit=dict(circuit),
        names=dict(names),
        warning=errors_warning(circuit),
        paragraph=paragraph(circuit),
        places=[
            data_uri(overlay(small, place.numpy() * (-1 if concept.effect < 0 else 1)))
            for concept, place in zip(circuit["concepts"], pictures.places, strict=True)
        ],
        stances=[stance(concept, circuit["value"] - circuit["empty_value"]) for concept in circuit["concepts"]],
        about_sinks=ABOUT_SINKS,
        examples=[_thumbnails(concept_examples(concept, pictures.nodes)) for concept in circuit["concepts"]],
        photo=data_uri(small),
        pictures=shown,
        scores=scores,
        meaning=meaning,
        legend=LEGEND,
    )


def _thumbnails(crops: Sequence[Image.Image]) -> list[str]:
    return [data_uri(crop.resize((72, 72))) for crop in crops]


def concept_examples(concept: Concept, pictures: Mapping[str, NodePictures]) -> list[Image.Image]:
    """Return the top example of each of its most effective nodes, and further ones if it has few nodes.

    Sinks have none, because their crops would suggest that the model saw something there.
    """
    if concept.tokens == "attention sinks":
        return []
    by_rank = zip_longest(*(pictures[node].examples for node in concept.nodes))
    distinct = {crop.tobytes(): crop for crops in by_rank for crop in crops if crop is not None}
    return list(distinct.values())[:CONCEPT_EXAMPLES]
