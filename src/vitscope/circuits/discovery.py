"""Choosing the nodes of a circuit, from the last layer to the first.

1. Keep the n most important nodes of the last layer.
2. One backward pass to the previous layer gives the importance of that layer's nodes.
3. A second pass, from the kept nodes alone, gives the sum of each node's edges into them. Keep the n largest sums.
4. n more passes give the single edges, which only the drawing needs.

The scores P (see nodes.py) are linear in the gradient, so this gives exactly what one pass for every feature would.

A gradient on the unchanged image does not show what a node is worth once the other nodes are removed. The integrated
ranking, which is our addition, averages two scores: one on the unchanged image, and one while a small first circuit
runs alone. The second score by itself would favour any node that merely raises the target.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.circuits.config import DiscoveryConfig
from vitscope.circuits.nodes import mask_of
from vitscope.circuits.replacement_graph import ReplacementGraph

FIRST_CIRCUIT = 16  # nodes per layer


@dataclass
class DiscoveredCircuits:
    """What `discover` finds. Scores are means over the images, with one entry for each unit and a last for the error.

    Attributes:
        importance: By layer, each node's estimated effect on the target.
        kept: By circuit size and then by layer, the numbers of the kept units.
        ranking: By layer, the scores by which the nodes of the first size were chosen.
        edges: By layer, the weights as (the next layer's kept units and its error, all nodes of this layer).
        gradients: By layer, the gradient on the first image's tokens, from which its importance comes.
    """

    importance: dict[int, Tensor] = field(default_factory=dict)
    kept: dict[int, dict[int, Tensor]] = field(default_factory=dict)
    ranking: dict[int, Tensor] = field(default_factory=dict)
    edges: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)


def discover(
    images: Sequence[ReplacementGraph],
    sizes: Sequence[int],
    config: DiscoveryConfig,
    edges: bool = False,
    given: Mapping[int, Tensor] | None = None,
    errors_compete: bool = False,
) -> DiscoveredCircuits:
    """Find the circuit that the images share, at each size.

    Args:
        images: One graph for each image.
        sizes: The numbers of units to keep in each layer.
        config: How to rank the units.
        edges: Whether to compute the single edges too, for the first size.
        given: By layer, units to keep whatever their rank.
        errors_compete: Whether an error node takes one of the places, if its rank earns it. Its number follows the
            last unit's.
    """
    circuits = DiscoveredCircuits(kept={size: {} for size in sizes})
    within = _within_first_circuit(images, config) if given is None else {}
    generator = torch.Generator().manual_seed(config.seed)
    gradients: list[Tensor | None] = [None] * len(images)
    for layer in reversed(images[0].layers):
        later = images[0].following(layer)
        groups = []
        if later is not None:
            kept = {size: circuits.kept[size][later] for size in sizes}
            count = images[0].counts[later]
            groups = [mask_of(kept[size], count + 1)[:-1] for size in sizes] if config.discovery == "edges" else []
            groups += list(F.one_hot(kept[sizes[0]], count).bool()) if edges else []
        rows = []
        for position, image in enumerate(images):
            gradient, scores = _scores(image, layer, gradients[position], groups, config, edges)
            gradients[position] = gradient
            rows.append(scores)
            circuits.gradients.setdefault(layer, gradient)
        importance, *into = torch.stack(rows).mean(0)
        circuits.importance[layer] = importance
        if edges and later is not None:
            circuits.edges[layer] = torch.stack(into[-len(kept[sizes[0]]) - 1 :])
        for position, size in enumerate(sizes):
            if config.discovery == "random":
                ranking = torch.rand(len(importance), generator=generator).to(importance.device)
            elif config.discovery == "edges" and later is not None:
                ranking = into[position]
            else:
                ranking = importance
            if within:
                ranking = _shares(ranking) + _shares(within[layer])
            circuits.ranking.setdefault(layer, ranking)
            chosen = ranking.topk(min(size, len(ranking))).indices if errors_compete else top(ranking, size)
            circuits.kept[size][layer] = given[layer] if given else chosen
    return circuits


def _within_first_circuit(images: Sequence[ReplacementGraph], config: DiscoveryConfig) -> dict[int, Tensor]:
    """Return each node's importance while a small first circuit runs alone, if the ranking uses it."""
    if not config.integrated or config.discovery == "random":
        return {}
    first = discover(images, [FIRST_CIRCUIT], replace(config, discovery="nodes", integrated=False))
    masks = {layer: mask_of(kept, images[0].counts[layer]) for layer, kept in first.kept[FIRST_CIRCUIT].items()}
    return mean_by_layer([image.importance_within(masks, config.plain_gradients) for image in images])


def _shares(scores: Tensor) -> Tensor:
    return (scores / scores[:-1].abs().sum()).nan_to_num(0, 0, 0)


def mean_by_layer(by_image: Sequence[Mapping[int, Tensor]]) -> dict[int, Tensor]:
    return {layer: torch.stack([scores[layer] for scores in by_image]).mean(0) for layer in by_image[0]}


def top(scores: Tensor, size: int) -> Tensor:
    """Return the numbers of the `size` best units. The error node, whose score is last, is not a candidate."""
    return scores[:-1].topk(min(size, len(scores) - 1)).indices


def _scores(
    image: ReplacementGraph,
    layer: int,
    above: Tensor | None,
    groups: Sequence[Tensor],
    config: DiscoveryConfig,
    into_error: bool,
) -> tuple[Tensor, Tensor]:
    """Take the gradient one layer back, from `above` at the next layer.

    Returns:
        The gradient at `layer`, and a matrix with a column for each of its nodes. The rows are the importance, the
        summed edges into each of `groups`, and with `into_error` the edge into the next layer's error node.
    """
    nodes, later = image.nodes[layer], image.following(layer)
    pull = image.backwards(layer, config.plain_gradients)
    if above is None or later is None:
        gradient = pull(None)
        return gradient, nodes.scores(gradient)[None]
    through_all = image.nodes[later].through(above)
    gradient = pull(above if config.pass_through else through_all)
    gradient = gradient + image.direct_gradient(layer, config.plain_gradients)
    rows = [nodes.scores(gradient), *(nodes.scores(pull(image.nodes[later].through(above, group))) for group in groups)]
    if into_error:
        rows.append(nodes.scores(pull(above - through_all)) if config.pass_through else torch.zeros_like(rows[0]))
    return gradient, torch.stack(rows)
