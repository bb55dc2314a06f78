"""Frames: plain borders, bars or dark corners that only some of the images have.

The corners of a frame recur as exactly as a sticker does, so they are found as pasted marks. Swapping them one by one
would leave most of the frame in place. So they also count as part of the background, which is swapped whole.
"""

import numpy as np
from scipy.ndimage import binary_erosion
from torch import Tensor

from vitscope.audits.cue_maps import to_mask

SAME_GREY = 4  # out of 255
LEAST_OF_THE_EDGE = 0.2  # a bar along one side covers a quarter
MOST = 0.65  # of the images. The rest allows for chance matches of a corner in images that have no frame.
LEAST_WITHOUT = 3  # images


def is_part_of_frame(cells: np.ndarray, shows: np.ndarray, miniatures: Tensor) -> bool:
    """Whether a mark has the grey of a plain stretch of the edge, which only the images that show it have.

    Args:
        cells: Where the mark lies, as (images, rows, columns).
        shows: Whether each image shows it.
        miniatures: The images in grey, as (images, side, side).
    """
    if (~shows).sum() < LEAST_WITHOUT:
        return False
    # Row by row, since a float copy of all miniatures would be large.
    by_row = [_usual_greys(row.float().numpy(), shows) for row in miniatures.unbind(1)]
    usual, is_fixed = map(np.stack, zip(*by_row, strict=True))
    under_mark = is_fixed & to_mask(cells[shows].mean(0) > 0.2, usual.shape).numpy()
    if not under_mark.any():
        return False
    is_plain = is_fixed & (np.abs(usual - np.median(usual[under_mark])) < SAME_GREY)
    edge = ~binary_erosion(np.ones_like(is_fixed))
    return bool(is_plain[edge].mean() >= LEAST_OF_THE_EDGE and is_plain[under_mark].mean() > MOST)


def _usual_greys(greys: np.ndarray, shows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's usual grey in the images that show the mark, and whether only those images have it."""
    usual = np.median(greys[shows], axis=0)
    is_usual = np.abs(greys - usual) < SAME_GREY
    return usual, (is_usual[shows].mean(0) > MOST) & (is_usual[~shows].mean(0) < 1 - MOST)
