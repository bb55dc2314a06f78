"""What is kept of each image's pixels. Making it reads every file, so a bad one stops a long run early."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.copies import miniatures
from vitscope.data.dataset import check_files
from vitscope.data.example import Example
from vitscope.models.model import Model
from vitscope.models.passes import collect_several
from vitscope.runs.keys import digest
from vitscope.runs.run import Run


class Previews(NamedTuple):
    """Small copies of each image, as the model sees it.

    Attributes:
        thumbnails: Its colours on a 3×3 grid, to notice later if it has changed.
        miniatures: What `data/copies.py` compares.
        sharpness: How much a pixel differs from the mean of the 3×3 around it, on average, in 255ths of white.
        digests: The bytes of the digest of its pixels.
    """

    thumbnails: Tensor
    miniatures: Tensor
    sharpness: Tensor
    digests: Tensor


def read_previews(run: Run, model: Model, examples: Sequence[Example]) -> Previews:
    def shrink(pixels: Tensor) -> Previews:
        colours = model.preprocess.to_rgb(pixels)
        grey = 255 * colours.mean(1)
        detail = grey - F.avg_pool2d(grey, 3, 1, 1, count_include_pad=False)
        thumbnails = (255 * F.adaptive_avg_pool2d(colours, 3)).round().short()
        digests = torch.tensor([list(bytes.fromhex(digest(image))) for image in pixels], dtype=torch.uint8)
        return Previews(thumbnails, miniatures(colours), detail.abs().mean((1, 2)), digests)

    if annotated := [example for example in examples if example.regions or example.clean is not None]:
        check_files(annotated, model.preprocess, masks=True, progress=False, twins=True)
    return Previews(*collect_several(run, model, examples, 8, "Checking the files", shrink, Previews._fields))
