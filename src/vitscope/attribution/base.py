"""What all methods share: their result, and one differentiable pass through the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from vitscope.attribution.hider import Hider
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.rules.batched import Gradients, gradients_of_each
from vitscope.targets.resolving import Targets
from vitscope.tracing.geometry import spread
from vitscope.tracing.trace import Trace


class Attribution(NamedTuple):
    relevance: Tensor  # (images, H, W), float32
    outputs: Tensor  # the model's outputs on the unchanged images
    tokens: Tensor | None = None  # (images, tokens) at the layer that was asked for
    candidates: Sequence[str] | None = None  # for each image, the heatmap that a choice by measurement kept


@dataclass(frozen=True)
class Request:
    """A batch to explain. `layer` asks for the tokens' relevance at that block's output as well.

    A method that `shares_pass` may get several rounds of targets, where a round has one target for each image. Its
    result has a row for each target.
    """

    model: Model
    pixels: Tensor
    targets: Targets
    layer: int | None = None
    seed: int = 0
    batch_size: int = 8  # for methods that run many perturbed copies

    @property
    def rounds(self) -> list[slice]:
        """Where each round lies in the targets."""
        return [slice(start, start + len(self.pixels)) for start in range(0, len(self.targets), len(self.pixels))]

    def for_each_round(self, by_image: Tensor) -> Tensor:
        return torch.cat([by_image] * len(self.rounds))

    def hider(self, row: int) -> Hider:
        """What hides patches of the image to which the target in this row belongs."""
        return Hider(self.model, self.pixels[row % len(self.pixels)].detach().cpu(), self.batch_size, self.seed)

    def without_repeats(self) -> "Request":
        """If the batch repeats the same images, keep each image once, so that the targets form several rounds."""
        pixels, count = self.pixels, len(self.pixels)
        periods = (period for period in range(1, count) if count % period == 0)
        period = next((period for period in periods if torch.equal(pixels[period:], pixels[:-period])), count)
        return replace(self, pixels=pixels[:period])

    def from_cells(self, cells: Tensor, outputs: Tensor) -> Attribution:
        """The result of a method that scores a grid of tokens instead of pixels."""
        return Attribution(spread(cells.float(), self.pixels.shape, self.model.structure.patch), outputs.detach())

    def from_tokens(self, scores: Tensor, outputs: Tensor) -> Attribution:
        return self.from_cells(self.model.on_grid(scores, self.pixels.shape), outputs)


Attributor = Callable[[Request], Attribution]


class Pass:
    """One traced forward pass, with the targets bound to its outputs."""

    def __init__(self, request: Request, trace: Trace, all_tokens: bool = False) -> None:
        model = request.model
        self.pixels = request.pixels.detach().to(model.device, model.dtype, copy=True).requires_grad_()
        self.outputs = model(self.pixels, trace, all_tokens)
        if not self.outputs.isfinite().all():
            raise InputError(f"{model.name} returned NaN or infinity in {model.dtype}. Try --dtype float32.")
        self.request = request
        trace.start_targets(self.outputs)
        self.rounds = [Targets(request.targets[part]).bind(self.outputs) for part in request.rounds]
        with trace:  # a target function gets the rules too
            self.round_scores = [targets(self.outputs) for targets in self.rounds]
        self.targets, self.scores = self.rounds[0], self.round_scores[0]

    def gradients(self, tensors: Sequence[Tensor], keep: bool = False) -> tuple[Tensor, ...]:
        """The gradients of the first round's scores."""
        return gradients(self.scores, tensors, keep)

    def gradients_by_round(self, tensors: Sequence[Tensor], keep: bool = False) -> list[Gradients]:
        """The gradients of each round. Rounds share a backward pass, up to the batch size.

        Function targets get a pass each, since each may end in a head of its own.
        """
        if len(self.rounds) == 1:
            return [self.gradients(tensors, keep)]
        has_functions = any(target.function for target in self.request.targets)
        at_once = 1 if has_functions else max(self.request.batch_size // len(self.pixels), 1)
        scores = [scores.sum() for scores in self.round_scores]
        by_round = gradients_of_each(scores, tensors, at_once)
        return [tuple(gradient.float() for gradient in by_tensor) for by_tensor in by_round]


def gradients(scores: Tensor, tensors: Sequence[Tensor], keep: bool = False) -> tuple[Tensor, ...]:
    """Each image's gradient of its own score, in float32; zero for a tensor that the score does not depend on."""
    by_tensor = torch.autograd.grad(scores.sum(), tensors, retain_graph=keep, materialize_grads=True)
    return tuple(gradient.float() for gradient in by_tensor)


def token_relevance(tokens: Tensor, gradient: Tensor) -> Tensor:
    return (tokens.detach().float() * gradient).sum(-1).flatten(1)


def times_input(request: Request, run: Pass, trace: Trace) -> Attribution:
    """Activation × gradient at the input, and at the requested layer."""
    layers = [] if request.layer is None else [trace.outputs[request.layer]]
    by_round = run.gradients_by_round([run.pixels, *layers])
    by_image = request.model.structure.by_image
    relevance = torch.cat([(run.pixels.detach().float() * at_input).sum(1) for at_input, *_ in by_round])
    tokens = [token_relevance(by_image(x), by_image(at_layer)) for x in layers for *_, at_layer in by_round]
    return Attribution(relevance, request.for_each_round(run.outputs.detach()), torch.cat(tokens) if layers else None)


def min_max(scores: Tensor) -> Tensor:
    """Scale each image's scores to [0, 1]. Constant scores become 1."""
    axes = tuple(range(1, scores.ndim))
    low, high = scores.amin(axes, keepdim=True), scores.amax(axes, keepdim=True)
    return ((scores - low) / (high - low)).nan_to_num(1.0)
