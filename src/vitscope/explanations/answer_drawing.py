"""Draws a vision-language model's answer word by word: as a grid of heatmaps, or as a page with clickable words."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from vitscope.drawing.figures import INK, MUTED, WARNING, data_uri
from vitscope.drawing.heatmaps import overlay
from vitscope.drawing.pages import render
from vitscope.metrics.check import Check

_COLUMNS, _SIDE = 5, 2.6  # inches


class Word(NamedTuple):
    """What is drawn for one word, or for a longer part of the answer."""

    span: tuple[int, int]
    text: str
    method: str
    candidate: str | None
    relevance: np.ndarray
    probability: float
    image_share: float
    context: list[tuple[str, float]]
    check: Check | None = None

    @property
    def note(self) -> str:
        figures = f"p = {self.probability:.2g}, image {self.image_share:.0%}"
        return figures if self.candidate is None else f"{figures}, {self.candidate}"


def answer_figure(photo: Image.Image, prompt: str, groups: Sequence[Sequence[Word]]) -> Figure:
    """Each group holds the words of one method, and starts a new row."""
    columns = min(1 + max(map(len, groups)), _COLUMNS)
    starts = np.cumsum([0, *(math.ceil((1 + len(group)) / columns) for group in groups)])
    room_for_check = 0.45 if groups[0][0].check else 0
    height = _SIDE * min(max(photo.height / photo.width, 0.3), 1.5) + 0.55 + room_for_check
    figure = Figure(figsize=(columns * _SIDE, starts[-1] * height + 0.4), dpi=130, layout="constrained")
    figure.suptitle(textwrap.shorten(prompt, 26 * columns), x=0.01, ha="left", color=INK, parse_math=False)
    cells = figure.subplots(starts[-1], columns, squeeze=False).ravel()
    for axes in cells:
        axes.set_axis_off()
    for start, group in zip(starts, groups, strict=False):
        panels = [(photo, "what the model saw", group[0].method[:36])] + [
            (overlay(photo, w.relevance), w.text, w.note) for w in group
        ]
        for axes, (picture, title, note) in zip(cells[start * columns :], panels, strict=False):
            axes.imshow(picture)
            title = " ".join(title.split()) or "(space)"
            title = title if len(title) < 27 else f"{title[:24]}..."
            axes.set_title(title, loc="left", pad=16, size=11, weight="bold", color=INK, parse_math=False)
            axes.text(0, 1.02, note, transform=axes.transAxes, size=8, color=MUTED, parse_math=False)
        for axes, word in zip(cells[start * columns + 1 :], group, strict=False):
            if check := word.check:
                colour = WARNING if check.is_warning else MUTED
                lines = "\n".join(textwrap.fill(line, 50) for line in (*check.lines, check.verdict))
                axes.text(0, -0.02, lines, transform=axes.transAxes, size=7, color=colour, va="top")
    return figure


def answer_page(photo: Image.Image, prompt: str, tokens: Sequence[str], groups: Sequence[Sequence[Word]]) -> str:
    views = [word for group in groups for word in group]
    methods = [_line(tokens, group, views) for group in groups]
    shown = [
        {"word": word, "picture": data_uri(overlay(photo, word.relevance)), "context": _shaded(word.context)}
        for word in views
    ]
    return render("explanations/answer.html", prompt=prompt, photo=data_uri(photo), methods=methods, views=shown)


def _line(tokens: Sequence[str], group: Sequence[Word], views: Sequence[Word]) -> dict[str, Any]:
    """The answer as running text, with a button for each of the smallest parts. Buttons for longer parts follow it."""
    numbers = {word.span: next(i for i, view in enumerate(views) if view is word) for word in group}
    line, position = [], 0
    while position < len(tokens):
        span = min((span for span in numbers if span[0] == position), default=(position, position + 1))
        line.append(("".join(tokens[slice(*span)]), numbers.pop(span, None)))
        position = span[1]
    larger = [("Whole answer" if span == (0, len(tokens)) else views[i].text, i) for span, i in numbers.items()]
    return {"name": group[0].method, "line": line, "larger": larger}


def _shaded(context: Sequence[tuple[str, float]]) -> list[tuple[str, float, float]]:
    """(text, relevance, relevance divided by the largest magnitude) for each token."""
    largest = max(abs(value) for _, value in context) or 1.0
    return [(text, value, value / largest) for text, value in context if text]
