"""Regions: kinds of patch that look alike across the data, such as water, fur or sky. Spherical k-means finds them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.tokens import Tokens, with_neighbours

SAMPLE = 30_000  # the number of tokens that are clustered
ITERATIONS = 20
MOST_REMOVED = 8  # directions
SMOOTHING = 0.35  # enough to remove specks, but not a beak or a leg


@dataclass(frozen=True)
class Regions:
    """The `mean` token, and in `centres` one unit vector for each region."""

    mean: Tensor
    centres: Tensor

    @classmethod
    def fit(cls, tokens: Tokens, classes: Tensor, usable: Tensor, count: int, generator: torch.Generator) -> "Regions":
        """Cluster the `usable` cells of the late tokens.

        A fine-tuned model writes its prediction into every token, and clusters of those would be whole photos. So the
        directions in which the classes' mean tokens differ most are removed first.
        """
        places = usable.nonzero()
        images, rows, columns = places[torch.randperm(len(places), generator=generator)[:SAMPLE]].unbind(1)
        sample, labels = tokens.late[images, rows, columns].float(), classes[images]
        mean = sample.mean(0)
        of_classes = torch.stack([sample[labels == label].mean(0) for label in labels.unique()]) - mean
        directions = torch.linalg.svd(of_classes, full_matrices=False).Vh[: min(len(of_classes) - 1, MOST_REMOVED)]
        sample -= mean  # in place, since this step sets the peak of an audit's memory
        sample -= sample @ directions.T @ directions
        return cls(mean, spherical_k_means(F.normalize(sample, out=sample), count, generator))

    def locate(self, tokens: Tokens) -> Tensor:
        """Return each cell's region, as (images, rows, columns)."""
        similarities = F.normalize(tokens.late.float() - self.mean, dim=-1) @ self.centres.T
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
