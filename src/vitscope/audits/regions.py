"""Regions: kinds of patch that look alike across the data, such as water, fur or sky. Spherical k-means finds them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.tokens import with_neighbours

SAMPLE = 30_000  # the number of tokens that are clustered
ITERATIONS = 20
SMOOTHING = 0.35  # enough to remove specks, but not a beak or a leg


@dataclass(frozen=True)
class Regions:
    """The `mean` token, and in `centres` one unit vector for each region."""

    mean: Tensor
    centres: Tensor

    @classmethod
    def fit(cls, tokens: Tensor, usable: Tensor, count: int, generator: torch.Generator) -> "Regions":
        """Cluster the `usable` cells of `tokens`, which are (images, rows, columns, width)."""
        places = usable.nonzero()
        sample = tokens[places[torch.randperm(len(places), generator=generator)[:SAMPLE]].unbind(1)].float()
        mean = sample.mean(0)
        return cls(mean, spherical_k_means(F.normalize(sample - mean), count, generator))

    def locate(self, tokens: Tensor) -> Tensor:
        """Return each cell's region, as (images, rows, columns)."""
        similarities = F.normalize(tokens.float() - self.mean, dim=-1) @ self.centres.T
        return with_neighbours(similarities, SMOOTHING).argmax(-1).to(torch.uint8)


def spherical_k_means(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return unit centres for unit `points`, initialised as in k-means++ (Arthur and Vassilvitskii)."""
    distances, seeds = torch.full((len(points),), 2.0), []
    for _ in range(count):
        seeds.append(points[torch.multinomial(distances.square() + 1e-12, 1, generator=generator)[0]])
        distances = distances.minimum(1 - points @ seeds[-1])
    centres = torch.stack(seeds)
    for _ in range(ITERATIONS):
        nearest = (points @ centres.T).argmax(1)
        centres = F.normalize(centres.mul(1e-6).index_add(0, nearest, points))  # an empty cluster stays where it is
    return centres
