"""`contrastive-reslrp`, the default. It is ours, and it is not a conserving decomposition.

1. LRP runs with CP attention, the residual γ rule and a linear γ in the blocks.
2. The target is set against what all classes share (see `rules.contrast`), so that another class's object turns
   from evidence for the target into evidence against it.
3. Patches whose tokens have become attention sinks take their neighbours' relevance.
4. A slight blur lets the noise of neighbouring pixels cancel, and values that are faint for this map are shrunk.

No second map scales the first, so nothing can hide a cue to which relevance has flowed.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from vitscope.attribution.base import Attribution, Request, times_input
from vitscope.attribution.lrp import ruled_pass
from vitscope.attribution.smoothing import blurred, find_sinks, mend_sinks, shrunk
from vitscope.data.preprocess import Size
from vitscope.rules.contrast import ContrastRules
from vitscope.rules.recipe import LRP

# No patch γ: it draws the photo's own edges into the map, and they are still there under random weights.
RECIPE = LRP(attention="cp", residual_gamma=0.75, mlp_gamma=0.05, attention_gamma=0.05, patch_gamma=0, head_gamma=0)
SMALLEST_PATCH = 5  # pixels, for the blur: a share of the 4 in Swin's patches would leave the noise in


@dataclass(frozen=True)
class ContrastiveResLRP:
    """One setting serves all models. benchmarks/tuning.py varies each part on images kept for tuning."""

    recipe: LRP = RECIPE
    contrast: float = 0.7  # the share of the common relevance that is taken out
    sink_norm: float = 3.0  # a sink's norm is this many times the median token's
    blur: float = 0.15  # of a patch's side
    knee: float = 2.0  # values are halved at this many times the map's mean magnitude

    def __call__(self, request: Request) -> Attribution:
        # With constant weights, much of a detection's relevance ends at the image's border.
        recipe = (
            replace(self.recipe, attention="attnlrp") if request.model.structure.task == "detection" else self.recipe
        )
        rules, patch = ContrastRules(request.model, recipe), request.model.structure.patch
        run = ruled_pass(request, rules)
        rules.take_out_common(self.contrast, run.round_scores)
        sinks = find_sinks(rules, request.pixels.shape, self.sink_norm)
        relevance, outputs, tokens = times_input(request, run, rules)
        mended = mend_sinks(relevance, request.for_each_round(sinks), patch)
        return Attribution(self.denoise(mended, patch, request.model.call.frames), outputs, tokens)

    def denoise(self, relevance: Tensor, patch: Size, frames: int = 0) -> Tensor:
        """Of (images, H, W), in which each image may be stacked `frames`."""
        by_frame = relevance.reshape(len(relevance) * max(frames, 1), -1, relevance.shape[-1])
        return shrunk(blurred(by_frame, self.blur * max(patch[0], SMALLEST_PATCH)).view_as(relevance), self.knee)
