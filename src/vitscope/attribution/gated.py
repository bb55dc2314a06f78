"""`gated-reslrp`. It is our own, and its values do not add up to the logit. Its gate can hide a cue that matters.

1. ResLRP, with a small linear γ in the MLPs, gives each pixel's relevance.
2. Patches whose tokens have become attention sinks take their neighbours' relevance.
3. The class gate of the last blocks, smoothed and sharpened, scales the map: LRP finds the objects, and the gate
   says which of them is the target.
4. A slight blur takes out the patch grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.attribution.base import Attribution, Request, times_input
from vitscope.attribution.gate import pooling_gradients, readable_blocks
from vitscope.attribution.lrp import ruled_pass
from vitscope.attribution.smoothing import blurred, find_sinks, from_neighbours, mend_sinks
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import LRP
from vitscope.targets.resolving import Targets
from vitscope.tracing.geometry import to_pixels

# No patch γ: it draws the photo's own edges into the heatmap, even under random weights.
RECIPE = LRP(attention="attnlrp", residual_gamma=0.75, mlp_gamma=0.05, patch_gamma=0, attention_gamma=0, head_gamma=0)


@dataclass(frozen=True)
class GatedResLRP:
    """All models get the same settings."""

    recipe: LRP = RECIPE
    sink_norm: float = 3.0  # a sink's norm is this many times the median token's
    gate_depth: float = 0.25  # the last share of the blocks
    gate_blur: float = 0.1  # of the image's side
    gate_power: float = 2.0
    blur: float = 0.1  # of a patch's side

    def __call__(self, request: Request) -> Attribution:
        model, size = request.model, request.pixels.shape
        patch = model.structure.patch
        rules = Rules(model, self.recipe)
        run = ruled_pass(request, rules)
        sinks = find_sinks(rules, size, self.sink_norm)
        gate = torch.cat([self._gate(rules, targets, size, sinks) for targets in run.rounds])
        relevance, outputs, tokens, _ = times_input(request, run, rules)

        relevance = mend_sinks(relevance, request.for_each_round(sinks), patch)
        relevance = blurred(relevance, self.blur * patch[0]) * to_pixels(gate, size, patch, smooth=True)
        if tokens is not None:
            grid = model.on_grid(tokens, size).shape[1:]
            tokens[:, model.num_prefix_tokens :] *= F.interpolate(gate[:, None], grid, mode="bilinear").flatten(1)
        return Attribution(relevance, outputs, tokens)

    def _gate(self, trace: Rules, targets: Targets, size: Sequence[int], sinks: Tensor) -> Tensor:
        """(images, rows, columns) from 0 to 1."""
        blocks = readable_blocks(trace)[-math.ceil(self.gate_depth * len(trace.model.blocks)) :]
        by_head = pooling_gradients(trace.model, trace, targets, size, blocks)
        # The first term is above 0 nearly everywhere, so patches keep their order where the heads disagree.
        votes = by_head.relu().mean(2) + by_head.mean(2).relu()
        gate = from_neighbours(trace.model.on_grid(votes.sum(0), size), sinks)
        gate = blurred(gate, self.gate_blur * gate[0].numel() ** 0.5)
        return (gate / gate.amax((1, 2), keepdim=True)).nan_to_num(1.0) ** self.gate_power
