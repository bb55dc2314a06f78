"""`contrastive-reslrp`, the default method. It is our own, and its values do not add up to the logit.

1. LRP runs with CP attention, the residual γ rule and a linear γ in the blocks.
2. Most of the relevance that all classes share is removed (see `rules.contrast`), so that another class's object
   counts as evidence against the target instead of for it.
3. Patches whose tokens have become attention sinks take their neighbours' relevance.
4. A slight blur lets the noise of neighbouring pixels cancel, and values that are faint for this heatmap are shrunk.

The heatmap is not multiplied by a gate, so no gate can hide a cue that received relevance.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from vitscope.attribution.base import Attribution, Request, times_input
from vitscope.attribution.lrp import ruled_pass
from vitscope.attribution.smoothing import blurred, find_sinks, mend_sinks, shrunk
from vitscope.data.preprocess import Size
from vitscope.rules.contrast import ContrastRules
from vitscope.rules.recipe import LRP

# No patch γ: it draws the photo's own edges into the heatmap, even under random weights.
RECIPE = LRP(attention="cp", residual_gamma=0.75, mlp_gamma=0.05, attention_gamma=0.05, patch_gamma=0, head_gamma=0)
SMALLEST_PATCH = 5  # the least patch size that the blur assumes; Swin's 4 pixels would leave the noise in


@dataclass(frozen=True)
class ContrastiveResLRP:
    """All models get the same settings. benchmarks/tuning.py varies each of them on the tuning images."""

    recipe: LRP = RECIPE
    contrast: float = 0.7  # the share of the common relevance that is taken out
    sink_norm: float = 3.0  # a sink's norm is this many times the median token's
    blur: float = 0.15  # of a patch's side
    knee: float = 2.0  # values are halved at this many times the map's mean magnitude

    def __call__(self, request: Request) -> Attribution:
        model, recipe = request.model, self.recipe
        if model.structure.task == "detection":
            # With constant attention weights, much of a detection's relevance ends at the image's border.
            recipe = replace(recipe, attention="attnlrp")
        rules, patch = ContrastRules(model, recipe), model.structure.patch
        run = ruled_pass(request, rules)
        rules.take_out_common(self.contrast, run.round_scores)
        sinks = find_sinks(rules, request.pixels.shape, self.sink_norm)
        relevance, outputs, tokens = times_input(request, run, rules)
        mended = mend_sinks(relevance, request.for_each_round(sinks), patch)
        return Attribution(self.denoise(mended, patch, model.call.frames), outputs, tokens)

    def denoise(self, relevance: Tensor, patch: Size, frames: int = 0) -> Tensor:
        """Blur and shrink (images, H, W). Each image may be a stack of `frames`, which are blurred separately."""
        by_frame = relevance.reshape(len(relevance) * max(frames, 1), -1, relevance.shape[-1])
        return shrunk(blurred(by_frame, self.blur * max(patch[0], SMALLEST_PATCH)).view_as(relevance), self.knee)
