import numpy as np
from PIL import Image

from vitscope.drawing.heatmaps import overlay


def test_the_overlay_puts_heat_where_the_relevance_is():
    relevance = np.zeros((32, 32), np.float32)
    relevance[0:8, 24:32], relevance[24:32, 0:8] = 1, -1
    drawn = overlay(Image.new("RGB", (400, 100), "grey"), relevance)
    (red, _, blue), against, idle = (drawn.getpixel(place) for place in ((350, 12), (50, 88), (200, 50)))
    assert red > blue + 50 and against[2] > against[0] and len(set(idle)) == 1
