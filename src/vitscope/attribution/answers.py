"""Relevance for the tokens of a vision-language model's answer: one forward pass, then a backward pass for each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.attribution.base import Attribution, Request, token_relevance
from vitscope.attribution.choosing import Choice, best_candidates
from vitscope.attribution.contrastive import ContrastiveResLRP
from vitscope.attribution.hider import Hider
from vitscope.attribution.smoothing import blurred
from vitscope.data.preprocess import Size
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.rules.audit import audit, claim_first_audit
from vitscope.rules.batched import gradients_of_each
from vitscope.rules.checkpoint import Checkpoints
from vitscope.rules.mode import Rules
from vitscope.rules.recipe import LRP
from vitscope.targets.resolving import Target
from vitscope.tracing.geometry import patch_sums, to_pixels
from vitscope.tracing.hooks import Hooks, differentiable
from vitscope.tracing.trace import Trace
from vitscope.vlm.model import Dialogue

MEMORY = 4 * 2**30  # by default, a pass that would keep more bytes than this is checkpointed
KEPT = 30  # roughly how many values a block keeps for each token and channel
AT_ONCE = 8  # targets that share one recomputation; each holds a gradient of the stream
GATE_BLUR = 0.05  # of the canvas's side


class TokenRelevance(NamedTuple):
    pixels: Tensor  # (H, W), on the canvas
    tokens: Tensor  # for each token that the language model reads, the image's among them
    candidate: str | None  # the heatmap that a choice by measurement kept


def gated(relevance: Tensor, patch: Size) -> Tensor:
    """Multiply a heatmap by a smoothed copy of itself, so that evidence counts where its neighbours agree.

    This removes the specks that attention sinks leave. The class gate of classifiers does not work here: the language
    model reads the photo through those same sinks, so its attention does not show where the evidence is.
    """
    cells = patch_sums(relevance, patch)
    around = F.unfold(F.pad(cells[None, None], (1, 1, 1, 1), mode="replicate"), 3)
    gate = blurred(around.median(1).values.view(1, *cells.shape), GATE_BLUR * cells.numel() ** 0.5).abs()
    gate = to_pixels((gate / gate.max()).nan_to_num(1.0), relevance.shape, patch, smooth=True)
    return (blurred(relevance[None], 0.1 * patch[0]) * gate)[0]


def ungated(relevance: Tensor, patch: Size) -> Tensor:
    """Only blur a heatmap and shrink its faint values. A cue that is as small as a speck stays."""
    return ContrastiveResLRP().denoise(relevance[None], patch)[0]


@dataclass(frozen=True)
class AnswerMethod:
    """Input × gradient under `recipe`, or the plain gradient without one.

    Each token's heatmap is then finished in a way that `finishes` names, if it names any. Between several, a test on
    the image chooses for each token, so that a word has the same heatmap alone as within the whole answer.
    """

    recipe: LRP | None
    finishes: tuple[str, ...] = ()
    tested_share: float = 0.05  # of the patches; so few that a cue which the gate has dimmed is no longer among them
    lead: float = 1.0  # the logits by which another finish must beat the first. A decisive cue is worth several.

    def __call__(self, request: Request) -> Attribution:
        dialogue = cast(Dialogue, request.model)
        maps, outputs = [], []
        for canvas, target in zip(request.pixels, request.targets, strict=True):
            run = AnswerPass(dialogue, canvas, self, request.seed)
            tokens = range(*target.span or (0, dialogue.num_outputs))
            groups = [range(token, token + 1) for token in tokens] if self.finishes else [tokens]
            maps.append(torch.stack([relevance.pixels for relevance in run.relevances(groups)]).sum(0))
            outputs.append(run.scores.detach())
        return Attribution(torch.stack(maps), torch.stack(outputs))

    def finish(self, hider: Hider, tokens: range, relevance: Tensor) -> tuple[Tensor, str | None]:
        """Return the finished heatmap of these tokens, and the name of its finish if a test chose it."""
        patch = cast(Dialogue, hider.model).origin.structure.patch
        if not self.finishes:
            return relevance, None
        heatmaps = torch.stack([FINISHES[name](relevance, patch) for name in self.finishes])
        by_cell = patch_sums(heatmaps, hider.model.structure.patch).cpu()  # a dialogue hides cells of several patches
        choice = Choice(hider, Target(span=(tokens.start, tokens.stop)), by_cell)
        (best,) = best_candidates([choice], self.tested_share, self.lead)
        return heatmaps[best].clone(), self.finishes[best] if len(heatmaps) > 1 else None


FINISHES = {"gated": gated, "ungated": ungated}
GATED = AnswerMethod(replace(LRP(), patch_gamma=0), ("gated",))
MEASURED = replace(GATED, finishes=("gated", "ungated"))


def kept_bytes(model: Dialogue) -> int:
    """Roughly how many bytes a forward pass keeps for its backward pass, without checkpointing."""
    weight = next(model.network.embedding.parameters())
    patches = model.canvas.pack(model.pixels).numel() // weight[0].numel()
    text = model.module.config.get_text_config()
    values = patches * len(weight) * len(model.blocks) + len(model.is_image) * text.hidden_size * text.num_hidden_layers
    return int(KEPT * values * weight.element_size())


class AnswerPass:
    """One traced pass over a canvas. Unless the dialogue decides, it is checkpointed if it would exceed `MEMORY`."""

    def __init__(self, model: Dialogue, canvas: Tensor, method: AnswerMethod, seed: int) -> None:
        self.model, self.method, self.hider = model, method, Hider(model, canvas.detach().cpu(), 1, seed)

        def fresh() -> Trace:
            return Rules(model, method.recipe) if method.recipe else Trace(model.network)

        self.trace = fresh()
        wanted = kept_bytes(model) > MEMORY if model.checkpoint is None else model.checkpoint
        inspect = _auditor(model.origin, method.recipe)
        self.checkpoints = Checkpoints(self.trace, fresh, inspect) if wanted else None
        with differentiable(), Hooks() as hooks:
            if self.checkpoints:
                self.checkpoints.attach(hooks)
            self.canvas = canvas.detach().to(model.device, model.dtype, copy=True).requires_grad_()
            logits = model.logits(self.canvas, self.trace)
            self.scores = model.of_answer(logits)
        if not self.scores.isfinite().all():
            raise InputError(
                f"{model.name} returned NaN or infinity in {model.dtype}. Try --dtype bfloat16 or float32."
            )
        inspect(self.scores)
        self.probabilities = model.of_answer(logits.detach().softmax(-1))

    def relevances(self, groups: Sequence[range]) -> Iterator[TokenRelevance]:
        """Yield the relevance for each group of the answer's tokens. A group's target is the sum of its logits."""
        first = len(self.model.blocks)
        inputs, outputs = self.trace.inputs, self.trace.outputs
        # What enters the language model: its embeddings, and whatever DeepStack adds between its blocks.
        entering = {first: inputs[first].detach()} | {
            index: (inputs[index] - outputs[index - 1]).detach()
            for index in range(first + 1, len(inputs))
            if inputs[index] is not outputs[index - 1]
        }
        for start in range(0, len(groups), AT_ONCE):
            some = groups[start : start + AT_ONCE]
            for group, (at_canvas, *at_blocks) in zip(some, self._gradients(some, list(entering)), strict=True):
                tokens = sum(
                    token_relevance(x, g.float())[0] for x, g in zip(entering.values(), at_blocks, strict=True)
                )
                pixels = (self.canvas.detach().float() * at_canvas.float()).sum(0)
                if not pixels.isfinite().all():
                    raise InputError(f"The gradient overflowed in {self.model.dtype}. Try --dtype bfloat16 or float32.")
                heatmap, candidate = self.method.finish(self.hider, group, pixels)
                yield TokenRelevance(heatmap, torch.as_tensor(tokens), candidate)

    def _gradients(self, groups: Sequence[Sequence[int]], blocks: list[int]) -> Sequence[Sequence[Tensor]]:
        with differentiable():
            scores = [self.scores[list(group)].sum() for group in groups]
            if self.checkpoints:
                return self.checkpoints.gradients(scores, self.canvas, blocks)
            watched = [self.canvas, *(self.trace.inputs[index] for index in blocks)]
            return gradients_of_each(scores, watched, AT_ONCE)


def _auditor(model: Model, recipe: LRP | None) -> Callable[[Tensor], None]:
    """A function that warns of operations without a rule in a piece of the graph. Only a model's first pass does."""
    if not recipe or not recipe.norm or "plain" in (recipe.attention, recipe.language_attention):
        return lambda _: None
    return partial(audit, model.name) if claim_first_audit(model) else lambda _: None
