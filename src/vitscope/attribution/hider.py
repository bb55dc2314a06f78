"""Runs a model on an image with some patches hidden. Metrics do that, and so does a method that measures."""

import torch
from torch import Tensor

from vitscope.data.preprocess import IMAGENET_MEAN
from vitscope.models.model import Model
from vitscope.tracing.geometry import patch_sums, to_pixels


def mean_colour(model: Model) -> Tensor:
    """The fill that stands for an empty image. It broadcasts to the model's input."""
    if model.preprocess.channels == 3 and model.preprocess.is_of_photos:
        return model.preprocess.from_unit(torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
    return torch.zeros(())  # after normalisation, 0 is the mean of that kind of input


class Hider:
    """Hidden pixels take the value of `fill`, which is by default the mean colour."""

    def __init__(
        self, model: Model, pixels: Tensor, batch_size: int = 8, seed: int = 0, fill: Tensor | None = None
    ) -> None:
        self.model, self.pixels, self.batch_size, self.seed = model, pixels, batch_size, seed
        self.fill = mean_colour(model) if fill is None else fill

    def patch_ranks(self, relevance: Tensor) -> Tensor:
        return self.ranks(patch_sums(relevance, self.model.structure.patch))

    def ranks(self, scores: Tensor) -> Tensor:
        """Rank 0 is the highest score. Ties are broken at random, since reading order would favour the top rows."""
        shuffle = torch.randperm(scores.numel(), generator=torch.Generator().manual_seed(self.seed))
        order = shuffle[scores.flatten()[shuffle].argsort(descending=True, stable=True)]
        return order.argsort().view_as(scores)

    def without_patches(self, hidden: Tensor) -> Tensor:
        """The outputs for each of the masks (masks, rows, columns)."""
        return self.without_pixels(self._by_pixel(hidden), self.fill)

    def hidden_images(self, hidden: Tensor) -> Tensor:
        """The images that `without_patches` would run."""
        return self._filled(self._by_pixel(hidden), self.fill)

    def without_pixels(self, hidden: Tensor, fill: Tensor) -> Tensor:
        parts = hidden.split(self.batch_size)
        return torch.cat([self.model.predict(self._filled(part, fill), len(part)) for part in parts])

    def _by_pixel(self, hidden: Tensor) -> Tensor:
        return to_pixels(hidden.float(), self.pixels.shape, self.model.structure.patch).bool()

    def _filled(self, hidden: Tensor, fill: Tensor) -> Tensor:
        return torch.where(hidden[:, None], fill, self.pixels)
