"""`contrastive-reslrp`, on which the default method builds. It is our own, and its values do not add up to the logit.

1. LRP runs with CP attention, the residual γ rule and a linear γ in the blocks.
2. Most of the relevance that all classes share is removed (see `rules.contrast`), so that another class's object
   counts as evidence against the target instead of for it.
3. Patches whose tokens have become attention sinks take their neighbours' relevance, unless their pixels matter.
4. A slight blur lets the noise of neighbouring pixels cancel, and values that are faint for this heatmap are shrunk.

The heatmap is not multiplied by a gate, so no gate can hide a cue that received relevance.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vitscope.attribution.base import Attribution, Pass, Request, times_input
from vitscope.attribution.lrp import ruled_pass
from vitscope.attribution.smoothing import blurred, find_sinks, mend_sinks, shrunk
from vitscope.data.preprocess import Size
from vitscope.rules.contrast import ContrastRules
from vitscope.rules.recipe import LRP
from vitscope.tracing.endings import final_activations
from vitscope.tracing.geometry import patch_sums

# No patch γ: it draws the photo's own edges into the heatmap, even under random weights.
RECIPE = LRP(attention="cp", residual_gamma=0.75, mlp_gamma=0.05, attention_gamma=0.05, patch_gamma=0, head_gamma=0)
SMALLEST_PATCH = 5  # the least patch size that the blur assumes; Swin's 4 pixels would leave the noise in


@dataclass(frozen=True)
class ContrastiveResLRP:
    """All models get the same settings. benchmarks/tuning.py varies each of them on the tuning images."""

    recipe: LRP = RECIPE
    contrast: float = 0.7  # the share of the common relevance that is taken out
    sink_norm: float = 3.0  # a sink's norm is this many times the median token's
    suspect_share: float = 0.5  # of the relevance; see `without_cues`. ViT-B/16's and SigLIP2's sinks held under 0.35.
    blur: float = 0.15  # of a patch's side
    knee: float = 2.0  # values are halved at this many times the map's mean magnitude

    def __call__(self, request: Request) -> Attribution:
        rules, run = self.forward(request)
        sinks = find_sinks(rules, request.pixels.shape, self.sink_norm)
        with rules.taking_out_common(self.contrast, run.round_scores):
            attribution = times_input(request, run, rules)
        heatmaps, _ = self.finish(run, attribution.relevance, sinks)
        return attribution._replace(relevance=heatmaps)

    def forward(self, request: Request) -> tuple[ContrastRules, Pass]:
        recipe = self.recipe
        if request.model.structure.task == "detection":
            # With constant attention weights, much of a detection's relevance ends at the image's border.
            recipe = replace(recipe, attention="attnlrp")
        rules = ContrastRules(request.model, recipe)
        return rules, ruled_pass(request, rules)

    def finish(self, run: Pass, relevance: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
        """Return the heatmap of each target, and the sinks that were mended in it."""
        model, patch = run.request.model, run.request.model.structure.patch
        sinks = without_cues(run, relevance, run.request.for_each_round(sinks), self.suspect_share)
        return self.denoise(mend_sinks(relevance, sinks, patch), patch, model.call.frames), sinks

    def denoise(self, relevance: Tensor, patch: Size, frames: int = 0) -> Tensor:
        """Blur and shrink (images, H, W). Each image may be a stack of `frames`, which are blurred separately."""
        return shrunk(blurred(relevance, self.blur * max(patch[0], SMALLEST_PATCH), frames), self.knee)


def without_cues(run: Pass, relevance: Tensor, sinks: Tensor, suspect_share: float) -> Tensor:
    """Unmark the sinks of each target for which they are evidence, since a decisive cue's token can be as large.

    Sinks that hold over `suspect_share` of the relevance are hidden, in one more pass. They are a cue if that changes
    the score by over half of what they hold. A true sink just moves to another patch. A probability can
    saturate and show no change, so on a model that returns one, such sinks always count as a cue.
    """
    if not sinks.any():
        return sinks
    sizes = patch_sums(relevance, run.request.model.structure.patch).abs()
    held, sinks = (sizes * sinks).sum((1, 2)), sinks.clone()
    is_suspect = held > suspect_share * sizes.sum((1, 2))
    if final_activations(run.outputs):
        return sinks & ~is_suspect[:, None, None]
    targets, scores = [target for bound in run.rounds for target in bound], torch.cat(run.round_scores)
    for row in is_suspect.nonzero()[:, 0].tolist():
        hidden = targets[row](run.request.hider(row).without_patches(sinks[row, None].cpu())[0])
        sinks[row] &= (scores[row] - hidden).abs() <= held[row] / 2
    return sinks
