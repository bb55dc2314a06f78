"""A circuit as a figure and as a page. Layers run from left to right; orange edges excite and blue ones inhibit."""

import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Rectangle
from matplotlib.path import Path
from PIL import Image

from vitscope.circuits.graph import Edge
from vitscope.drawing.figures import COLOURS, INK, MUTED, data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render

STRONGEST = 20  # edges drawn between two layers of the figure
TALLEST = 16  # nodes drawn in a layer of the figure
LEGEND = (
    "A node's number is measured: how far the value falls when it alone is set to its baseline. "
    "Edges are gradient estimates, and orange ones excite."
)
_STEP, _ROW, _TILE = 1.9, 0.72, 0.36  # inches


class Pictures(NamedTuple):
    here: Image.Image  # where the node differs most from its baseline on this image
    examples: list[Image.Image]
    relevance: np.ndarray
    caption: str  # of that map

    def strip(self, side: int = 56) -> Image.Image:
        """This image's crop, and then two examples."""
        crops = [self.here, *self.examples[:2]]
        strip = Image.new("RGB", ((side + 2) * len(crops) - 2, side), "white")
        for place, picture in enumerate(crops):
            strip.paste(picture.resize((side, side)), ((side + 2) * place, 0))
        return strip


def own_scores(circuit: Mapping[str, Any]) -> tuple[str, str]:
    """The scores, and what they are shares of."""
    if circuit["faithfulness"] is None:
        return "The features have no effect on this target.", "It comes from the error nodes alone."
    return (
        f"Faithfulness {circuit['faithfulness']:.2f}, completeness {circuit['completeness']:.2f}.",
        f"All features together take the value from {circuit['empty_value']:.3g}, which the errors give alone, to "
        f"{circuit['value']:.3g}. The scores are the shares of that which these nodes give alone, and which is lost "
        "without them.",
    )


def drawn_edges(circuit: Mapping[str, Any]) -> list[Edge]:
    """A node of the last layer has one edge, to the target, so that one is measured too."""
    last = circuit["nodes"][-1]["layer"]
    measured = {node["id"]: node["measured"] for node in circuit["nodes"] if node["layer"] == last}
    return [edge | {"weight": measured.get(edge["from"], edge["weight"])} for edge in circuit["edges"]]


def circuit_figure(circuit: Mapping[str, Any], photo: Image.Image, pictures: Mapping[str, Pictures]) -> Figure:
    layers = list(circuit["error_shares"])
    whole = [[node for node in circuit["nodes"] if node["layer"] == layer] for layer in layers]
    columns = [[*units[:TALLEST], error] for *units, error in whole]
    width, height = _STEP * len(layers) + 2, _ROW * max(map(len, columns)) + 1.4
    figure = Figure(figsize=(width, height), dpi=min(130, 8000 / max(width, height)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()

    def write(x: float, y: float, text: str, size: float, colour: str = INK) -> None:
        axes.text(x, y, text, size=size, color=colour, va="top", parse_math=False, zorder=4)

    def place(picture: Image.Image, x: float, y: float, tall: float) -> float:
        wide = tall * picture.width / picture.height
        axes.imshow(picture, extent=(x, x + wide, y + tall, y), zorder=3, interpolation="none")
        return wide

    ports = {"target": (width - 1.75, width - 1.75, height / 2)}  # left, right and middle
    for column, (layer, nodes) in enumerate(zip(layers, columns, strict=True)):
        x = 0.15 + column * _STEP
        count = len(whole[column]) - 1
        write(x, 0.12, f"Block {layer}" + f": {TALLEST} of {count}" * (count > TALLEST), 11)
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
    visible = [edge for edge in drawn_edges(circuit) if edge["to"] in ports and edge["weight"]]
    for nodes in columns:
        sources = {node["id"] for node in nodes}
        edges = sorted((e for e in visible if e["from"] in sources), key=lambda e: abs(e["weight"]))[-STRONGEST:]
        for edge in edges:
            (_, x0, y0), (x1, _, y1) = ports[edge["from"]], ports[edge["to"]]
            share, bend = abs(edge["weight"] / edges[-1]["weight"]), (x0 + x1) / 2
            curve = Path([(x0, y0), (bend, y0), (bend, y1), (x1, y1)], [Path.MOVETO, *[Path.CURVE4] * 3])
            colour = COLOURS[edge["weight"] < 0]
            axes.add_patch(
                PathPatch(curve, fill=False, color=colour, linewidth=0.3 + 4 * share, alpha=0.3 + 0.6 * share)
            )
    tall = 1.5 * min(photo.height / photo.width, 1)
    place(photo, width - 1.75, (height - tall) / 2, tall)
    write(width - 1.75, (height + tall) / 2 + 0.08, "\n".join(textwrap.wrap(circuit["target"], 20, max_lines=4)), 10)
    notes = f"{' '.join(own_scores(circuit))} {LEGEND} The left crop is of this image, and the others are top examples."
    write(0.15, height - 0.9, textwrap.fill(notes, int(17 * width)), 7, MUTED)
    axes.set(xlim=(0, width), ylim=(height, 0), aspect="auto")
    return figure


def circuit_page(circuit: Mapping[str, Any], photo: Image.Image, pictures: Mapping[str, Pictures]) -> str:
    small = photo.copy()
    small.thumbnail((280, 280))
    shown = {
        name: {
            "strip": data_uri(of_node.strip()),
            "heatmap": data_uri(overlay(small, of_node.relevance)),
            "caption": of_node.caption,
            "examples": [data_uri(picture.resize((72, 72))) for picture in of_node.examples],
        }
        for name, of_node in pictures.items()
    }
    scores, meaning = own_scores(circuit)
    return render(
        "circuits/circuit.html",
        circuit=dict(circuit, edges=None),
        edges=drawn_edges(circuit),
        photo=data_uri(small),
        pictures=shown,
        scores=scores,
        meaning=meaning,
        legend=LEGEND,
    )
