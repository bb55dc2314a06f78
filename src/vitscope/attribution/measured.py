"""`measured-reslrp`, the default method. It is our own, and its values do not add up to the logit.

It makes two heatmaps, and chooses between them by a test (see `choosing`).

1. "contrastive" is the heatmap of `contrastive-reslrp`.
2. "combined" adds two scores from inside the model to each patch (see `patching`). One comes from LRP's backward pass.
   The other comes from the ordinary gradient, which follows what LRP holds constant, and so finds cues that LRP misses.

Taking out what all classes share can overshoot, and turn the whole object into evidence against its own class. So
where the contrastive heatmap is mostly negative, "combined" is made without that step. Such a heatmap has little
evidence to hide, so the test then shows each candidate's most relevant patches alone.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.attribution.base import Attribution, Pass, Request
from vitscope.attribution.choosing import Choice, best_candidates
from vitscope.attribution.contrastive import ContrastiveResLRP
from vitscope.attribution.patching import Patching, of_unit_size
from vitscope.attribution.smoothing import blurred, find_sinks, shrunk
from vitscope.data.preprocess import Size
from vitscope.models.model import Model
from vitscope.rules.contrast import ContrastRules
from vitscope.targets.resolving import Targets
from vitscope.tracing.endings import bypass_final_activation
from vitscope.tracing.geometry import patch_sums, to_pixels
from vitscope.tracing.trace import Trace


class Relevance(NamedTuple):
    """One backward pass of LRP. Each tensor has a row for each target.

    Attributes:
        heatmaps: The finished heatmaps.
        sinks: The patches that were mended as attention sinks.
        patch_scores: The scores from `Patching`.
    """

    heatmaps: Tensor
    sinks: Tensor
    patch_scores: Tensor

    @property
    def is_negative(self) -> Tensor:
        return self.heatmaps.sum((1, 2)) < 0


class Candidates(NamedTuple):
    """What the method chooses from. Each tensor has a row for each target.

    Attributes:
        heatmaps: The heatmaps by name. "combined" is first, and so is kept in a close test.
        is_negative: Whether the contrastive heatmap is mostly negative.
        outputs: The model's outputs.
        targets: The targets, bound to those outputs.
    """

    heatmaps: dict[str, Tensor]
    is_negative: Tensor
    outputs: Tensor
    targets: Targets


@dataclass(frozen=True)
class MeasuredResLRP:
    """All models get the same settings, which were chosen on the tuning images of benchmarks/suites.py."""

    contrastive: ContrastiveResLRP = field(default_factory=ContrastiveResLRP)
    depth: float = 0.75  # the share of the blocks that are patched. Later tokens say little about their own patch.
    gradient_blur: float = 0.6  # in patches. The gradient's noise differs from patch to patch, and a cue does not.
    knee: float = 2.0  # "combined" is shrunk again, as in `contrastive`
    tested_share: float = 0.3  # of the patches
    lead: float = 1.0  # in logits. "combined" is better on average, so "contrastive" must win by more than this.

    def __call__(self, request: Request) -> Attribution:
        if request.layer is not None or not can_measure(request.model):
            return self.contrastive(request)
        heatmaps, is_negative, outputs, targets = self.candidates(request)
        names, stacked = list(heatmaps), torch.stack(list(heatmaps.values()), 1)
        by_patch = patch_sums(stacked, request.model.structure.patch).cpu()
        rows = zip(targets, by_patch, is_negative.tolist(), strict=True)
        choices = [
            Choice(request.hider(row), target, patches, alone) for row, (target, patches, alone) in enumerate(rows)
        ]
        best = best_candidates(choices, self.tested_share, self.lead)
        kept = torch.stack([stacked[row, position] for row, position in enumerate(best)])
        return Attribution(kept, outputs, candidates=[names[position] for position in best])

    def candidates(self, request: Request) -> Candidates:
        model, patching = request.model, Patching(request, self.depth)
        contrastive, safe, outputs = self._by_lrp(request, patching)
        targets = request.targets.bind(outputs)
        by_gradient = _by_plain_gradient(replace(request, targets=targets), patching, safe.sinks)
        by_gradient = of_unit_size(blurred(by_gradient, self.gradient_blur, model.call.frames))
        combined = with_patch_scores(safe.heatmaps, safe.patch_scores, by_gradient, model.structure.patch)
        heatmaps = {"combined": shrunk(combined, self.knee), "contrastive": contrastive.heatmaps}
        return Candidates(heatmaps, contrastive.is_negative, outputs, targets)

    def _by_lrp(self, request: Request, patching: Patching) -> tuple[Relevance, Relevance, Tensor]:
        """Return the contrastive relevance, the same without the contrast where that may overshoot, and the outputs."""
        rules, run = self.contrastive.forward(request)
        with rules.taking_out_common(self.contrastive.contrast, run.round_scores):
            contrastive = safe = self._backward(rules, run, patching)
        overshoots = contrastive.is_negative[:, None, None]
        if rules.has_common and overshoots.any():
            whole = self._backward(rules, run, patching)
            safe = Relevance(*(torch.where(overshoots, *pair) for pair in zip(whole, contrastive, strict=True)))
        return contrastive, safe, request.for_each_round(run.outputs.detach())

    def _backward(self, rules: ContrastRules, run: Pass, patching: Patching) -> Relevance:
        by_round = run.gradients_by_round([run.pixels, *patching.inputs(rules)], keep=True)
        at_pixels = torch.cat([(run.pixels.detach().float() * at_input).sum(1) for at_input, *_ in by_round])
        sinks = find_sinks(rules, run.pixels.shape, self.contrastive.sink_norm)
        heatmaps, sinks = self.contrastive.finish(run, at_pixels, sinks)
        return Relevance(heatmaps, sinks, patching.scores(rules, [at_blocks for _, *at_blocks in by_round], sinks))


def can_measure(model: Model) -> bool:
    """Without a grid of tokens there are no patch scores, and so nothing to choose."""
    return not model.structure.why_not("grid")


def _by_plain_gradient(request: Request, patching: Patching, sinks: Tensor) -> Tensor:
    trace = Trace(request.model.network)
    run = Pass(request, trace)
    if request.model.structure.task == "classes":
        bypass_final_activation(run.outputs)
    return patching.scores(trace, run.gradients_by_round(patching.inputs(trace)), sinks)


def with_patch_scores(heatmaps: Tensor, by_lrp: Tensor, by_gradient: Tensor, patch: Size) -> Tensor:
    """Add both scores to each patch, in units of the heatmap's mean patch. They go to the pixels that have relevance.

    The gradient's score is the noisier one. Its negative values would put parts of an object below the background, so
    they are dropped. The others would speckle the background, so they count by how much relevance their patch has.
    """
    unit = patch_sums(heatmaps, patch).abs().mean((1, 2), keepdim=True)
    detail = heatmaps.abs().sqrt()
    detail_by_patch = patch_sums(detail, patch)
    scores = by_lrp + by_gradient.relu() * of_unit_size(detail_by_patch)
    per_detail = (unit * scores / detail_by_patch).nan_to_num(0, 0, 0)
    return heatmaps + detail * to_pixels(per_detail, heatmaps.shape, patch)
