"""`measured-reslrp`, the default method. It is our own, and its values do not add up to the logit.

It makes two heatmaps from that of `contrastive-reslrp`, and keeps the one that does better in a test (see `choosing`).

1. "patched" adds a score from inside the model to each patch (see `patching`). It comes from the same backward pass.
2. "combined" also adds that score for the ordinary gradient, which follows what LRP holds constant. Only its positive
   values count. They find cues that LRP misses, but also put noise on the background, so they are not always kept.

Taking out what all classes share can overshoot, and turn the whole object into evidence against its own class. So
where the contrastive heatmap is mostly negative, "combined" is made without that step. Such a heatmap has little
evidence to hide, so the test then shows each candidate's most relevant patches alone.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.attribution.base import Attribution, Pass, Request
from vitscope.attribution.choosing import best_candidate
from vitscope.attribution.contrastive import ContrastiveResLRP
from vitscope.attribution.patching import Patching
from vitscope.attribution.smoothing import find_sinks, shrunk
from vitscope.data.preprocess import Size
from vitscope.models.model import Model
from vitscope.rules.contrast import ContrastRules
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


class Candidates(NamedTuple):
    """What the method chooses from. Each tensor has a row for each target.

    Attributes:
        heatmaps: The heatmaps by name. "combined" is first, and so wins a tie.
        is_negative: Whether the contrastive heatmap is mostly negative.
        outputs: The model's outputs.
    """

    heatmaps: dict[str, Tensor]
    is_negative: Tensor
    outputs: Tensor


@dataclass(frozen=True)
class MeasuredResLRP:
    """All models get the same settings, which were chosen on the tuning images of benchmarks/suites.py."""

    contrastive: ContrastiveResLRP = field(default_factory=ContrastiveResLRP)
    depth: float = 0.75  # the share of the blocks that are patched. Later tokens say little about their own patch.
    tested_share: float = 0.3  # of the patches
    knee: float = 2.0  # each candidate is shrunk again, as in `contrastive`

    def __call__(self, request: Request) -> Attribution:
        if request.layer is not None or not can_measure(request.model):
            return self.contrastive(request)
        heatmaps, is_negative, outputs = self.candidates(request)
        names = []
        for row, (target, alone) in enumerate(zip(request.targets.bind(outputs), is_negative.tolist(), strict=True)):
            own = {name: by_target[row] for name, by_target in heatmaps.items()}
            names.append(best_candidate(request.hider(row), target, own, self.tested_share, alone=alone))
        kept = torch.stack([heatmaps[name][row] for row, name in enumerate(names)])
        return Attribution(kept, outputs, candidates=names)

    def candidates(self, request: Request) -> Candidates:
        patching, patch = Patching(request, self.depth), request.model.structure.patch
        contrastive, safe, outputs = self._lrp(request, patching)
        by_gradient = _by_plain_gradient(replace(request, targets=request.targets.bind(outputs)), patching, safe.sinks)
        combined = with_patch_scores(safe.heatmaps, safe.patch_scores + by_gradient.relu(), patch)
        patched = with_patch_scores(contrastive.heatmaps, contrastive.patch_scores, patch)
        heatmaps = {"combined": shrunk(combined, self.knee), "patched": shrunk(patched, self.knee)}
        return Candidates(heatmaps, _is_negative(contrastive.heatmaps).flatten(), outputs)

    def _lrp(self, request: Request, patching: Patching) -> tuple[Relevance, Relevance, Tensor]:
        """Return the contrastive relevance, the same without the contrast where that may overshoot, and the outputs."""
        rules, run = self.contrastive.forward(request)
        with rules.taking_out_common(self.contrastive.contrast, run.round_scores):
            contrastive = safe = self._backward(rules, run, patching)
        overshoots = _is_negative(contrastive.heatmaps)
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


def _is_negative(heatmaps: Tensor) -> Tensor:
    return heatmaps.sum((1, 2), keepdim=True) < 0


def _by_plain_gradient(request: Request, patching: Patching, sinks: Tensor) -> Tensor:
    trace = Trace(request.model.network)
    run = Pass(request, trace)
    if request.model.structure.task == "classes":
        bypass_final_activation(run.outputs)
    return patching.scores(trace, run.gradients_by_round(patching.inputs(trace)), sinks)


def with_patch_scores(heatmaps: Tensor, scores: Tensor, patch: Size) -> Tensor:
    """Add a score to each patch, in units of the heatmap's mean patch. It goes to the pixels that have relevance."""
    unit = patch_sums(heatmaps, patch).abs().mean((1, 2), keepdim=True)
    detail = heatmaps.abs().sqrt()
    per_detail = (unit * scores / patch_sums(detail, patch)).nan_to_num(0, 0, 0)
    return heatmaps + detail * to_pixels(per_detail, heatmaps.shape, patch)
