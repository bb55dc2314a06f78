"""A circuit's story: a few groups of its features, each with its effect as a group on the real model.

The grouping is our own. Each node is described by where it fires and by which nodes it feeds, and Ward's method joins
those that are alike. Nodes that clearly speak against the target are grouped apart from the others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from vitscope.circuits.graph import Edge, Node
from vitscope.circuits.objective import Prediction
from vitscope.circuits.runner import ImageGraph
from vitscope.runs.records import Record

MOST_CONCEPTS, MOST_AGAINST = 7, 2
NODES_PER_CONCEPT = 3  # at least, on average
CLEARLY_AGAINST = 0.05  # of the largest measured effect of any node
FEEDING_WEIGHT = 0.6  # relative to the place
NAMING_SHARE = 0.25
_FEW = 0.1  # of the patches
_WIDESPREAD = 0.3  # of a place's standard deviation, in sides of the image. An even spread has 0.41.


@dataclass(frozen=True, eq=False)
class Concept(Record):
    """A group of a circuit's nodes that fire in the same place, or feed the same nodes.

    Attributes:
        nodes: Their ids, the most effective first.
        name: The name of one that has a quarter or more of their single effects, if such a one has a name. Otherwise
            it is the name, if any, that the model of `name_with` gives to most of their top examples.
        place: Where they fire on the first image, in a few words.
        effect: How far the real model's value drops when all of them are at their baseline. It is negative if the
            concept speaks against the target.
    """

    nodes: list[str] = field(repr=False)
    name: str | None
    place: str
    effect: float


@dataclass(frozen=True, eq=False)
class Removal(Record):
    """The real model, with some features at their baseline.

    Attributes:
        features: Their number.
        value: The target's value.
        prediction: What the model then predicts for the first image, if it has classes.
    """

    features: int
    value: float
    prediction: Prediction | None


def group_nodes(nodes: Sequence[Node], edges: Sequence[Edge], places: Mapping[str, Tensor]) -> list[list[Node]]:
    """`places` has each unit's place, from `place_of`. Error nodes are in no group."""
    units = sorted((node for node in nodes if node.number is not None), key=lambda node: -abs(node.measured or 0))
    rows = {node.id: row for row, node in enumerate(units)}
    feeds = torch.eye(len(units))
    for edge in edges:
        if edge["from"] in rows and edge["to"] in rows:
            feeds[rows[edge["from"]], rows[edge["to"]]] = min(abs(edge.get("measured", 0)), 1)
    where = torch.stack([places[node.id] for node in units])
    vectors = torch.cat([F.normalize(where), FEEDING_WEIGHT * F.normalize(feeds)], dim=1).numpy()

    limit = -CLEARLY_AGAINST * abs(units[0].measured or 0)
    against, others = ([node for node in units if ((node.measured or 0) < limit) == side] for side in (True, False))
    opposing = _clusters(against, vectors[[rows[node.id] for node in against]], MOST_AGAINST)
    return [*_clusters(others, vectors[[rows[node.id] for node in others]], MOST_CONCEPTS - len(opposing)), *opposing]


def _clusters(nodes: Sequence[Node], vectors: np.ndarray, most: int) -> list[list[Node]]:
    count = min(most, len(nodes) // NODES_PER_CONCEPT)
    numbers = fcluster(linkage(vectors, "ward"), count, "maxclust") if count > 1 else np.zeros(len(nodes))
    return [[node for node, own in zip(nodes, numbers, strict=True) if own == each] for each in np.unique(numbers)]


def name_of(group: Sequence[Node]) -> str | None:
    """A node that does little must not lend its name to the group's effect."""
    least = NAMING_SHARE * sum(abs(node.measured or 0) for node in group)
    return next((node.name for node in group if node.name and abs(node.measured or 0) >= least > 0), None)


def place_of(on_prefix: Tensor, on_grid: Tensor, grid: Sequence[int]) -> Tensor:
    """Return a unit's distance from its baseline on each cell of `grid`, and last on the class and register tokens."""
    cells = F.interpolate(on_grid.abs()[None, None], tuple(grid))
    return F.normalize(torch.cat([cells.flatten(), on_prefix.norm()[None]]), dim=0).cpu()


def joint_place(group: Sequence[Node], places: Mapping[str, Tensor]) -> Tensor:
    """Each node counts by the size of its measured effect."""
    return torch.tensor([abs(node.measured or 0) + 1e-12 for node in group]) @ torch.stack(
        [places[node.id] for node in group]
    )


def describe_place(place: Tensor, grid: Sequence[int]) -> str:
    energy = F.normalize(place.double().square(), p=1, dim=0)
    if energy[-1] > 0.5 or not energy.any():
        return "on the class token"
    rows, columns = ((torch.arange(side) + 0.5) / side for side in grid)
    weights, points = F.normalize(energy[:-1], p=1, dim=0).float(), torch.cartesian_prod(rows, columns)
    centre = weights @ points
    if (weights @ (points - centre).square().sum(1)).sqrt() > _WIDESPREAD:
        is_sparse = 1 / weights.square().sum() < _FEW * len(weights)
        return "on a few scattered patches" if is_sparse else "across the image"
    row, column = (3 * centre).long().tolist()
    words = " ".join(filter(None, [("top", "", "bottom")[row], ("left", "", "right")[column]]))
    return f"at the {words}" if words else "in the middle"


def remove(images: Sequence[ImageGraph], numbers: Mapping[int, Sequence[int]]) -> Removal:
    """Run the real model with these units, given by layer, at their baseline."""
    device = images[0].model.device
    removed = {layer: torch.tensor(of_layer, device=device) for layer, of_layer in numbers.items() if of_layer}
    outputs = [image.outputs_without(removed) for image in images]
    value = fmean(image.objective(each).item() for image, each in zip(images, outputs, strict=True))
    return Removal(sum(map(len, numbers.values())), value, images[0].objective.prediction(outputs[0]))


def numbers_by_layer(nodes: Sequence[Node]) -> dict[int, list[int]]:
    numbers: dict[int, list[int]] = {}
    for node in nodes:
        if node.number is not None:
            numbers.setdefault(node.layer, []).append(node.number)
    return numbers


def other_active_units(image: ImageGraph, like: Sequence[Node], circuit: Sequence[Node]) -> dict[int, list[int]]:
    """Draw as many units of each layer as `like` has, among those that fire on the image and are not in the circuit."""
    generator, taken, drawn = torch.Generator().manual_seed(0), numbers_by_layer(circuit), {}
    for layer, numbers in numbers_by_layer(like).items():
        fires = (image.change(layer) > 0).any(0).cpu()
        fires[taken[layer]] = False
        pool = fires.nonzero()[:, 0]
        drawn[layer] = pool[torch.randperm(len(pool), generator=generator)[: len(numbers)]].tolist()
    return drawn
