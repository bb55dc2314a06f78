"""Where on the image a circuit's nodes act. This is our own addition.

Where a feature fires can mislead: the last block's features fire on patches that the head never reads. So a node's
place is its importance, token by token. Two kinds of token have no place of their own. The class token gathers evidence
from the patches, so a heatmap traces it back to them. An attention sink is a patch that the model has taken over for
other work, so it is not traced at all. A decisive cue can have as large a token as a sink, so their pixels are tested.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.attribution.base import Request, times_input
from vitscope.attribution.contrastive import ContrastiveResLRP, without_cues
from vitscope.attribution.hider import Hider
from vitscope.attribution.registry import Method
from vitscope.attribution.smoothing import find_sinks
from vitscope.circuits.config import Units
from vitscope.circuits.graph import Node
from vitscope.circuits.objective import Objective
from vitscope.models.inner import InnerModel
from vitscope.models.model import Model
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.ids import FeatureId
from vitscope.targets.resolving import Target, Targets
from vitscope.tracing.endings import final_activations
from vitscope.tracing.hooks import differentiable
from vitscope.tracing.trace import Trace

Tokens = Literal["patches", "class token", "attention sinks", "none"]

SINKS_EFFECT = 0.1  # of all features' effect: the most by which hiding the pixels of sinks may change the value
_FEW = 0.1  # of the patches
_WIDESPREAD = 0.3  # of a heatmap's standard deviation, in sides of the image. An even spread has 0.41.


class NodeOnTokens(NamedTuple):
    """One node on one image. Each tensor has an entry for each token.

    Attributes:
        importance: The terms of the node's importance, before they are summed.
        gradient: The target's gradient on the node's activation, as `Dictionary.as_model` reads it.
    """

    importance: Tensor
    gradient: Tensor


class Place(NamedTuple):
    """Where a group of nodes acts. `heatmap` is (rows, columns), and is never negative."""

    tokens: Tokens
    words: str
    heatmap: Tensor


@dataclass(frozen=True)
class Places:
    """The places of a circuit's nodes on one image.

    Attributes:
        value: The objective's value on these pixels.
        effect: How much of that value all features give together, on these pixels.
        on_tokens: By id. It begins with a node of the first layer, whose grid all places share.
    """

    model: Model
    features: Dictionary
    units: Units
    objective: Objective
    pixels: Tensor
    value: float
    effect: float
    on_tokens: Mapping[str, NodeOnTokens]

    @cached_property
    def shares(self) -> dict[str, Tensor]:
        """By id, a node's share on each ordinary patch, then on the class and register tokens, and last on the sinks.

        Only the tokens on which it acts in its overall direction count.
        """
        shares, prefix = {}, self.model.num_prefix_tokens
        for name, node in self.on_tokens.items():
            acts = (node.importance * node.importance.sum().sign()).clamp_min(0)
            cells = F.interpolate(self._on_grid(acts)[None, None], self.sinks.shape)[0, 0]
            cells = F.normalize(cells.flatten(), p=1, dim=0) * acts[prefix:].sum()  # a coarser grid repeats its cells
            sinks = self.sinks.flatten()
            parts = [cells * ~sinks, acts[:prefix].sum()[None], cells[sinks].sum()[None]]
            shares[name] = F.normalize(torch.cat(parts), p=1, dim=0).cpu()
        return shares

    @cached_property
    @torch.no_grad()
    def sinks(self) -> Tensor:
        """A mask of the attention sinks on the first layer's grid. It is empty if their pixels matter."""
        pixels, trace = self.pixels[None].to(self.model.device, self.model.dtype), Trace(self.model.network)
        self.model(pixels, trace)
        sinks = find_sinks(trace, pixels.shape, ContrastiveResLRP.sink_norm)
        if sinks.any():
            hidden = self.objective(Hider(self.objective.model, self.pixels).without_patches(sinks.cpu())).item()
            sinks &= abs(hidden - self.value) <= SINKS_EFFECT * abs(self.effect)
        if sinks.any():
            sinks = self._without_saturated_cues(sinks)
        grid = self._on_grid(next(iter(self.on_tokens.values())).importance).shape
        return F.interpolate(sinks[None].float(), grid)[0, 0].bool()

    def of_group(self, group: Sequence[Node]) -> Place:
        """Each node counts by the size of its measured effect. The most effective one comes first."""
        weights = torch.tensor([abs(node.measured or 0) + 1e-12 for node in group])
        shares = weights @ torch.stack([self.shares[node.id] for node in group])
        tokens = tokens_of(shares)
        if tokens == "attention sinks":
            return Place(tokens, "in attention sinks", self.sinks.float().cpu())
        if tokens == "class token":
            heatmap = self._traced(next(node for node in group if tokens_of(self.shares[node.id]) == tokens), group)
            source = f", from evidence {describe(heatmap)}" if heatmap.any() else ""
            return Place(tokens, f"on {prefix_words(self.model)}{source}", heatmap)
        heatmap = shares[:-2].view(self.sinks.shape)
        return Place(tokens, describe(heatmap), heatmap)

    def _without_saturated_cues(self, sinks: Tensor) -> Tensor:
        """A probability can saturate, and show no change when a cue is hidden. Then relevance tells cues from sinks."""
        method = ContrastiveResLRP()
        request = Request(self.objective.model, self.pixels[None], Targets([self.objective.target]))
        with differentiable():
            rules, run = method.forward(request)
            if not final_activations(run.outputs):
                return sinks
            with rules.taking_out_common(method.contrast, run.round_scores):
                relevance = times_input(request, run, rules).relevance
            return without_cues(run, relevance, sinks, method.suspect_share)

    def _traced(self, leader: Node, group: Sequence[Node]) -> Tensor:
        """Return the `contrastive-reslrp` heatmap of what the group's nodes in the leader's block do to the target.

        A feature that acts by being absent leaves no trace.
        """
        nodes = [node for node in group if node.layer == leader.layer]
        acts = [self.on_tokens[node.id] for node in nodes]
        weights = torch.stack([each.gradient * each.importance.sum().sign() for each in acts], dim=1)
        reader = self._reader(leader.layer, [node.number for node in nodes if node.number is not None])
        weighted = replace(
            reader, read=lambda x: (reader.read(x) * weights).sum(-1, keepdim=True), labels=[leader.id], num_outputs=1
        )
        method = ContrastiveResLRP() if self.sinks.any() else ContrastiveResLRP(sink_norm=math.inf)
        request = Request(weighted, self.pixels[None], Targets([Target(0)]))
        relevance = Method("Tracing the class token", method)(request).relevance
        rows, columns = self.sinks.shape
        return F.adaptive_avg_pool2d(relevance, (rows, columns))[0].clamp_min(0).cpu()

    def _reader(self, layer: int, numbers: list[int]) -> InnerModel:
        if self.units == "neurons":
            return InnerModel.of(self.model, layer, lambda x: x[..., numbers], list(map(str, numbers)), "neurons")
        return self.features.reader(self.model, [FeatureId(layer, number) for number in numbers])

    def _on_grid(self, by_token: Tensor) -> Tensor:
        return self.model.on_grid(by_token[None], self.pixels.shape)[0]


def tokens_of(shares: Tensor) -> Tokens:
    """Return the kind of token that has the largest part of these `Places.shares`."""
    parts: dict[Tokens, Tensor] = {
        "patches": shares[:-2].sum(),
        "class token": shares[-2],
        "attention sinks": shares[-1],
    }
    return max(parts, key=lambda tokens: parts[tokens].item()) if shares.any() else "none"


def prefix_words(model: Model) -> str:
    """Name the tokens that come before the patches."""
    return "the class or register tokens" if model.num_prefix_tokens > 1 else "the class token"


def describe(heatmap: Tensor) -> str:
    """Say in a few words where a heatmap is strong."""
    if not heatmap.any():
        return "with no place on this image"
    weights = F.normalize((heatmap / heatmap.max()).flatten().square(), p=1, dim=0)
    points = torch.cartesian_prod(*((torch.arange(side) + 0.5) / side for side in heatmap.shape))
    centre = weights @ points
    if (weights @ (points - centre).square().sum(1)).sqrt() > _WIDESPREAD:
        is_sparse = 1 / weights.square().sum() < _FEW * len(weights)
        return "on a few scattered patches" if is_sparse else "across the image"
    row, column = (3 * centre).long().tolist()
    words = " ".join(filter(None, [("top", "", "bottom")[row], ("left", "", "right")[column]]))
    return f"at the {words}" if words else "in the middle"
