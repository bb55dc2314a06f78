"""Where and how strongly the units of one layer fire over a set of images. A unit is a feature or a raw neuron."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.data.preprocess import Size

TOP = 8  # for each unit, the activation maps of this many top images are kept


class TopActivation(NamedTuple):
    image: int
    patch: int  # in reading order; -1 for a class or register token
    value: float


class FeatureStats:
    """Call `add` for each image, and only then read the statistics.

    Attributes:
        counts: (patches, units): the number of images in which a unit fires at a patch.
        first_counts: (units,): the same for the class token.
    """

    def __init__(self, units: int, grid: Size, device: torch.device, maps: bool = True) -> None:
        self.units, self.grid, self.patches = units, grid, grid[0] * grid[1]
        self.counts = torch.zeros(self.patches, units, device=device)
        self.first_counts = torch.zeros(units, device=device)
        self._peaks: list[Tensor] = []  # for each image, (units,): the strongest activation
        self._places: list[Tensor] = []  # for each image, (units,): the patch of that activation
        kept = TOP if maps else 0
        self._maps = torch.zeros(units, kept, self.patches, dtype=torch.uint8, device=device)
        self._mapped_peaks = torch.zeros(units, kept, device=device)
        self._mapped_images = torch.full((units, kept), -1, device=device)

    @property
    def images(self) -> int:
        return len(self._peaks)

    def add(self, values: Tensor) -> None:
        """Record one image's activations, as non-negative (tokens, units)."""
        prefix = len(values) - self.patches
        peak, place = values.max(0)
        self.counts += values[prefix:].sign()
        self.first_counts += values[0].sign() * (prefix > 0)
        if self._maps.shape[1]:
            weakest, slot = self._mapped_peaks.min(1)
            units = (peak > weakest).nonzero()[:, 0]
            self._maps[units, slot[units]] = (255 * values[prefix:, units] / peak[units]).T.round().byte()
            self._mapped_peaks[units, slot[units]], self._mapped_images[units, slot[units]] = peak[units], self.images
        self._peaks.append(peak.cpu())
        self._places.append((place - prefix).clamp_min(-1).int().cpu())

    @cached_property
    def peaks(self) -> Tensor:
        """(units, images): each unit's strongest activation in each image."""
        return torch.stack(self._peaks, dim=1)

    @cached_property
    def _ranked(self) -> tuple[Tensor, Tensor]:
        """Two (units, images): the image at each rank, and the patch of each image's peak."""
        return self.peaks.argsort(dim=1, descending=True, stable=True), torch.stack(self._places, dim=1)

    @cached_property
    def frequencies(self) -> Tensor:
        """(units, patches): the fraction of images in which a unit fires at a patch."""
        return (self.counts / self.images).T.cpu()

    def at_ranks(self, unit: int, ranks: list[int]) -> list[TopActivation]:
        order, places = self._ranked
        images = order[unit, ranks]
        return list(
            map(TopActivation, images.tolist(), places[unit, images].tolist(), self.peaks[unit, images].tolist())
        )

    def firing_images(self, unit: int) -> int:
        return int(self.peaks[unit].count_nonzero())

    def top(self, unit: int, count: int = TOP) -> list[TopActivation]:
        """The unit's strongest activations, at most one in each image."""
        return self.at_ranks(unit, list(range(min(count, self.firing_images(unit)))))

    def by_quantile(self, unit: int) -> list[TopActivation]:
        """Two images at each of the 90%, 70%, 50%, 30% and 10% quantiles of the images in which the unit fires."""
        count = self.firing_images(unit)
        ranks = [int(share * count) + step for share in (0.1, 0.3, 0.5, 0.7, 0.9) for step in (0, 1)]
        return self.at_ranks(unit, [min(rank, count - 1) for rank in ranks] if count > TOP else [])

    def map_of(self, unit: int, image: int) -> Tensor:
        """(patches,): the unit's activations in one of its top images, scaled from 0 to 255."""
        return self._maps[unit, (self._mapped_images[unit] == image).int().argmax()].cpu()

    def histogram(self, unit: int, bins: int = 16) -> list[int]:
        """The number of images by their strongest activation, in equal bins from 0 to the largest."""
        peaks = self.peaks[unit]
        return torch.histc(peaks[peaks > 0], bins, 0, peaks.max().item()).int().tolist()
