"""Methods that need nothing but the plain gradient, or no gradient at all."""

import hashlib
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.attribution.base import Attribution, Pass, Request, times_input
from vitscope.models.inner import InnerModel
from vitscope.targets.resolving import Targets
from vitscope.tracing.trace import Trace


def input_x_grad(request: Request) -> Attribution:
    trace = Trace(request.model.network)
    return times_input(request, Pass(request, trace), trace)


def saliency(request: Request) -> Attribution:
    """The gradient's largest magnitude over the colours (Simonyan et al., arXiv 1312.6034)."""
    run = Pass(request, Trace(request.model.network))
    return Attribution(run.gradients([run.pixels])[0].abs().amax(1), run.outputs.detach())


def integrated_gradients(request: Request, steps: int = 32) -> Attribution:
    """From a normalised input of zero, by Gauss-Legendre quadrature (Sundararajan et al., arXiv 1703.01365)."""
    model = request.model
    outputs = model.predict(request.pixels)
    nodes, weights = (torch.tensor(v).float().view(-1, 1, 1, 1) for v in np.polynomial.legendre.leggauss(steps))
    maps = []
    for image, target in zip(request.pixels.to(outputs), request.targets.bind(outputs), strict=True):
        mean_gradient = torch.zeros_like(image)
        for node, weight in zip(nodes.split(request.batch_size), weights.split(request.batch_size), strict=True):
            path = replace(request, pixels=image * (node.to(image) + 1) / 2, targets=Targets([target] * len(node)))
            run = Pass(path, Trace(model.network))
            mean_gradient += (run.gradients([run.pixels])[0] * weight.to(image) / 2).sum(0)
        maps.append((image * mean_gradient).sum(0))
    return Attribution(torch.stack(maps), outputs)


def grad_cam(request: Request) -> Attribution:
    """Selvaraju et al., arXiv 1610.02391, on the last tokens that all reach the head.

    With a class token these are the last block's input, since the patches of its output have no gradient.
    """
    model, size = request.model, request.pixels.shape
    trace = Trace(model.network)
    run = Pass(request, trace)
    tokens = trace.inputs[-1] if model.pooling == "class" else trace.outputs[-1]
    (gradient,) = run.gradients([tokens])
    states, gradient = (model.structure.by_image(t).flatten(1, -2) for t in (tokens.detach().float(), gradient))
    order = model.structure.token_order
    on_patches = gradient[:, model.num_prefix_tokens :] if order is None else gradient[:, order.flatten()]
    cam = (states * on_patches.mean(1, keepdim=True)).sum(-1).relu()
    return request.from_cells(model.on_grid(cam, size), run.outputs)


def rise(request: Request, masks: int = 500, cells: int = 7, keep: float = 0.5) -> Attribution:
    """Petsiuk et al., arXiv 1806.07421: each pixel's mean score over the smooth random masks that show it."""
    model = request.model
    outputs = model.predict(request.pixels)
    targets = request.targets.bind(outputs)
    height, width = request.pixels.shape[2:]
    cell = -(-height // cells), -(-width // cells)
    generator = torch.Generator().manual_seed(request.seed)
    coarse = (torch.rand(masks, 1, cells, cells, generator=generator) < keep).float()
    offsets = torch.stack([torch.randint(side, (masks,), generator=generator) for side in cell], dim=1)
    pixels = request.pixels.to(outputs)
    total, shown = torch.zeros_like(pixels[:, 0]), torch.zeros_like(pixels[0, 0])
    for grids, shifts in zip(coarse.split(request.batch_size), offsets.split(request.batch_size), strict=True):
        large = F.interpolate(grids, (height + cell[0], width + cell[1]), mode="bilinear")
        batch = torch.stack(
            [m[:, y : y + height, x : x + width] for m, (y, x) in zip(large, shifts.tolist(), strict=True)]
        ).to(pixels)
        shown += batch.sum((0, 1))
        for index, target in enumerate(targets):
            masked = model.predict(pixels[index] * batch, request.batch_size)
            probabilities = model.probabilities(masked) if target.is_class else None
            scores = Targets([target])(masked if probabilities is None else probabilities).detach()
            total[index] += (scores.view(-1, 1, 1) * batch[:, 0]).sum(0)
    return Attribution(total / shown.clamp_min(1e-6), outputs)


def activation_map(request: Request) -> Attribution:
    """The target feature's activation on each token."""
    model = request.model
    assert isinstance(model, InnerModel)
    layer = len(model.blocks) - 1
    values = model.read(model.hidden_states(request.pixels, [layer])[layer])
    return request.from_tokens(_on_tokens(request, values, values.sum(1)), values.sum(1))


@runtime_checkable
class SelfExplaining(Protocol):
    """A model whose outputs are the sums of its own `evidence`, which is (images, outputs, rows, columns)."""

    has_evidence: bool

    def evidence(self, pixels: Tensor) -> Tensor: ...


def evidence(request: Request) -> Attribution:
    """Each patch's contribution to the target, as a self-explaining model reports it."""
    assert isinstance(request.model, SelfExplaining)
    by_patch = request.model.evidence(request.pixels)
    outputs = by_patch.sum((2, 3))
    return request.from_tokens(_on_tokens(request, by_patch.flatten(2).mT, outputs), outputs)


def _on_tokens(request: Request, values: Tensor, outputs: Tensor) -> Tensor:
    """Each image's target, applied to each of its (tokens, outputs)."""
    targets = request.targets.bind(outputs)
    return torch.stack([Targets([target])(tokens) for target, tokens in zip(targets, values, strict=True)])


def random(request: Request) -> Attribution:
    """Uniform noise on each patch: the chance level. It differs between images and targets, but not between runs."""
    outputs = request.model.predict(request.pixels)
    cells = []
    for image, target in zip(request.pixels, request.targets.bind(outputs), strict=True):
        digest = hashlib.sha256(
            image.detach().float().cpu().numpy().tobytes() + f"{request.seed} {target.span or target.index}".encode()
        )
        generator = torch.Generator().manual_seed(int.from_bytes(digest.digest()[:7]))
        cells.append(torch.rand(request.model.grid(image.shape), generator=generator))
    return request.from_cells(torch.stack(cells).to(outputs), outputs)
