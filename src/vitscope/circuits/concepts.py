"""A circuit's story: a few groups of its features, each with its effect as a group on the real model.

The grouping is our own. Nodes that act in attention sinks form one group, and so do those that act on the class token,
and those with no place. Nodes that clearly speak against the target are grouped apart. Each other node is described by
its place and by which nodes it feeds. Ward's method joins the strongest ones that are alike, and each weaker one joins
the nearest group.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import get_args

import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from vitscope.circuits.graph import Edge, Node
from vitscope.circuits.objective import Prediction
from vitscope.circuits.places import Tokens, tokens_of
from vitscope.circuits.runner import ImageGraph
from vitscope.runs.records import Record

MOST_CONCEPTS, MOST_AGAINST = 7, 2
NODES_PER_CONCEPT = 3  # at least, on average
LEADERS_PER_CONCEPT = 5  # the strongest nodes, which decide what the groups are
CLEARLY_AGAINST = 0.05  # of the largest measured effect of any node
FEEDING_WEIGHT = 0.6  # relative to the place
NAMING_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Concept(Record):
    """A group of a circuit's nodes that act in the same place, or feed the same nodes.

    Attributes:
        nodes: Their ids, the most effective first.
        name: The name of one that has a quarter or more of their single effects, if such a one has a name. Otherwise
            it is the name, if any, that the model of `name_with` gives to most of their top examples.
        tokens: The kind of token on which they mostly act: "patches", "class token", "attention sinks" or "none".
        place: Where they act on the first image, in a few words.
        effect: How far the real model's value drops when all of them are at their baseline. It is negative if the
            concept speaks against the target.
    """

    nodes: list[str] = field(repr=False)
    name: str | None
    tokens: Tokens = field(repr=False)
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


def group_nodes(nodes: Sequence[Node], edges: Sequence[Edge], shares: Mapping[str, Tensor]) -> list[list[Node]]:
    """`shares` are those of `Places`. Error nodes are in no group, and each group begins with its strongest node."""
    units = sorted((node for node in nodes if node.number is not None), key=lambda node: -abs(node.measured or 0))
    limit = -CLEARLY_AGAINST * abs(units[0].measured or 0)
    by_tokens: dict[Tokens, list[Node]] = {tokens: [] for tokens in get_args(Tokens)}
    against: list[Node] = []
    for node in units:
        tokens = tokens_of(shares[node.id])
        is_against = (node.measured or 0) < limit and tokens in ("patches", "class token")
        (against if is_against else by_tokens[tokens]).append(node)

    vectors = _descriptions(units, edges, shares)
    on_patches = by_tokens.pop("patches")
    groups = [*filter(None, by_tokens.values()), *_clusters(against, vectors, MOST_AGAINST)]
    return [*_clusters(on_patches, vectors, MOST_CONCEPTS - len(groups)), *groups]


def _descriptions(units: Sequence[Node], edges: Sequence[Edge], shares: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return, by id, a vector of each node's place and of the nodes that it feeds."""
    rows = {node.id: row for row, node in enumerate(units)}
    feeds = torch.eye(len(units))
    for edge in edges:
        if edge["from"] in rows and edge["to"] in rows:
            feeds[rows[edge["from"]], rows[edge["to"]]] = min(abs(edge.get("measured", 0)), 1)
    where = torch.stack([shares[name] for name in rows]).sqrt()
    where[:, :-2] -= where[:, :-2].mean(1, keepdim=True)  # otherwise all widespread nodes would be alike
    return dict(zip(rows, torch.cat([F.normalize(where), FEEDING_WEIGHT * F.normalize(feeds)], dim=1), strict=True))


def _clusters(nodes: Sequence[Node], vectors: Mapping[str, Tensor], most: int) -> list[list[Node]]:
    """`nodes` begin with the strongest."""
    count = min(most, len(nodes) // NODES_PER_CONCEPT)
    if count < 2:
        return [list(nodes)] if nodes else []
    points = torch.stack([vectors[node.id] for node in nodes])
    leaders = points[: LEADERS_PER_CONCEPT * count]
    of_leaders = torch.from_numpy(fcluster(linkage(leaders.numpy(), "ward"), count, "maxclust")).long() - 1
    centres = torch.stack([leaders[of_leaders == number].mean(0) for number in of_leaders.unique()])
    numbers = torch.cat([of_leaders, (points[len(leaders) :] @ F.normalize(centres).T).argmax(1)]).tolist()
    return [[node for node, own in zip(nodes, numbers, strict=True) if own == each] for each in range(len(centres))]


def name_of(group: Sequence[Node]) -> str | None:
    """A node that does little must not lend its name to the group's effect."""
    least = NAMING_SHARE * sum(abs(node.measured or 0) for node in group)
    return next((node.name for node in group if node.name and abs(node.measured or 0) >= least > 0), None)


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


def control_units(
    image: ImageGraph, like: Sequence[Node], circuit: Sequence[Node]
) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
    """Choose as many units of each layer as `like` has, among those that fire on the image and are not in the circuit.

    Returns:
        By layer, a random choice, and the units that are furthest from their baseline.
    """
    generator, taken, drawn, most_active = torch.Generator().manual_seed(0), numbers_by_layer(circuit), {}, {}
    for layer, numbers in numbers_by_layer(like).items():
        change, fires = image.change(layer), image.fires(layer)
        if layer == len(image.model.blocks) - 1:  # only the head comes after it
            read = image.model.structure.read_among(len(change))
            change, fires = change[read], fires[read]
        fires = fires.any(0).cpu()
        fires[taken[layer]] = False
        pool = fires.nonzero()[:, 0]
        drawn[layer] = pool[torch.randperm(len(pool), generator=generator)[: len(numbers)]].tolist()
        most_active[layer] = pool[change.norm(dim=0).cpu()[pool].argsort(descending=True)[: len(numbers)]].tolist()
    return drawn, most_active
