"""What stands in for the patches that an occlusion metric hides."""

import random
from collections.abc import Sequence

from torch import Tensor

from vitscope.attribution.hider import mean_colour
from vitscope.attribution.smoothing import blurred
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.metrics.hiding import donor_pixels
from vitscope.targets.views import View

BLUR = 1 / 16  # the Gaussian's standard deviation, as a share of the image's side


def fill_pixels(fill: str, view: View, donor: Example | None) -> Tensor:
    """Return the fill of this name, for the view's image."""
    if fill == "mean":
        return mean_colour(view.model)
    if fill == "blur":
        frames = view.pixels.float().reshape(-1, *view.image.by_frame(view.pixels[0]).shape[-2:])
        return blurred(frames, BLUR * frames[0].numel() ** 0.5).view_as(view.pixels).to(view.pixels.dtype)
    assert donor is not None
    return donor_pixels(view, donor)


def donors_of(examples: Sequence[Example], seed: int) -> list[Example]:
    """Draw a donor for each image, among those with another label, or among all others if the labels are alike."""
    if len(examples) < 2:
        raise InputError("A donor fill takes its patches from another image. Give two or more, or use --fill blur.")
    generator, has_classes, donors = random.Random(seed), len({example.label for example in examples}) > 1, []
    for position, example in enumerate(examples):
        drawn = position
        while drawn == position or (has_classes and examples[drawn].label == example.label):
            drawn = generator.randrange(len(examples))
        donors.append(examples[drawn])
    return donors
