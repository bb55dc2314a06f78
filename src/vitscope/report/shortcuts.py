"""The page on which a person judges suspected shortcuts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from vitscope.report.figures import data_uri
from vitscope.report.heatmaps import overlay
from vitscope.report.pages import render

_SIDE = 104


def suspect_picture(views: Sequence[tuple[Image.Image, np.ndarray, Image.Image]]) -> str:
    """For each (image, map, crop): where the feature mattered, and that place close up."""
    strip = Image.new("RGB", ((2 * _SIDE + 6) * max(len(views), 1) - 6, _SIDE), "grey")
    for place, (image, weights, close) in enumerate(views):
        strip.paste(overlay(image.resize((_SIDE, _SIDE)), weights), ((2 * _SIDE + 6) * place, 0))
        strip.paste(close.resize((_SIDE, _SIDE)), ((2 * _SIDE + 6) * place + _SIDE, 0))
    return data_uri(strip)


def shortcuts_page(result: Mapping[str, Any], pictures: Sequence[Sequence[str]], command: str) -> str:
    return render("shortcuts.html", result=result, pictures=pictures, command=command)
