"""Random crops and flips, which make a few images go further in training."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vitscope.data.example import Composed, Example, Input
from vitscope.data.preprocess import Preprocess

LEAST_AREA = 0.4  # of the image
ENOUGH_IMAGES, MOST_VIEWS = 2000, 3


def random_view(pixels: Tensor, frames: int, generator: np.random.Generator) -> Tensor:
    """Enlarge a part of (channels, height, width) pixels to their size, and mirror it half of the time.

    Stacked `frames` are all cropped alike.
    """
    planes = pixels.unflatten(1, (max(frames, 1), -1))
    size, share = planes.shape[2:], generator.uniform(LEAST_AREA, 1) ** 0.5
    height, width = (max(round(share * side), 1) for side in size)
    top, left = generator.integers(size[0] - height + 1), generator.integers(size[1] - width + 1)
    view = F.interpolate(planes[..., top : top + height, left : left + width], size, mode="bilinear").flatten(1, 2)
    return view.flip(-1) if generator.random() < 0.5 else view


def extra_views(examples: Sequence[Example], preprocess: Preprocess) -> list[Example]:
    """Return a view of each image, then a second one, and so on while the images are few.

    The views do not depend on the seed, so stored activations serve any run.
    """

    def start(number: int) -> Callable[[], Tensor]:
        return partial(compose, examples[number % len(examples)].reader(preprocess), number)

    def compose(read: Callable[[], Input], number: int) -> Tensor:
        image = read()
        return random_view(image.pixels, image.frames, np.random.default_rng(number))

    def view(number: int) -> Example:
        return Example(examples[number % len(examples)].name, Composed(partial(start, number)))

    return list(map(view, range(min((ENOUGH_IMAGES - 1) // len(examples), MOST_VIEWS) * len(examples))))
