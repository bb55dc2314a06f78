"""Training a model's last blocks on pairs of an image and its swap, under the loss of `refit`, with the head fixed.

Each pair is made when it is needed, so memory does not grow with the images. The logits of the classes that the data
lack are held to what they were, by a squared error.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.training_set import Row
from vitscope.data.dataset import read_pixels
from vitscope.errors import InputError
from vitscope.models.heads import Weights, with_weights
from vitscope.models.model import Model
from vitscope.models.passes import checkpoint_for
from vitscope.runs.run import Run
from vitscope.tracing.hooks import differentiable

RATE = 2e-5  # Adam's, which falls to zero
LEAST_STEPS = 60  # otherwise, each pair is seen once


def check_blocks(model: Model, blocks: int) -> None:
    if not 0 <= blocks < len(model.blocks):
        raise InputError(f"--blocks is {blocks}. For {model.name}, give 0 to {len(model.blocks) - 1}.")
    if blocks and model.dtype != torch.float32:
        raise InputError(f"Blocks cannot be trained in {model.dtype}. Give --dtype float32.")


def fine_tune(
    run: Run,
    model: Model,
    blocks: int,
    rows: Sequence[Row],
    classes: Tensor,
    importance: Tensor,
    logits: Tensor,
    pair_weight: float,
    batch_size: int,
    seed: int,
) -> Weights:
    """New weights for the last `blocks`. The model itself stays as it is.

    classes, importance, logits:  each row's class, its weight in the loss, and the model's logits on it. A row of no
                                  importance is held out.
    """
    trained = {weight for block in model.blocks[-blocks:] for weight in block.parameters()}
    copies = {name: weight.clone() for name, weight in model.as_module().named_parameters() if weight in trained}
    pairs = torch.tensor([[row.original, at] for at, row in enumerate(rows) if row.is_changed and importance[at]])
    per_step = max(batch_size // 2, run.group.size)
    steps, frozen = max(-(-len(pairs) // per_step), LEAST_STEPS), len(model.blocks) - blocks - 1
    draws = torch.multinomial(
        importance[pairs].sum(1), steps * per_step, replacement=True, generator=torch.Generator().manual_seed(seed)
    )
    absent = torch.ones(logits.shape[1], dtype=torch.bool).index_fill(0, classes, False)

    with differentiable():
        twin = with_weights(model, copies, model.name)
        weights = {name: weight for name, weight in twin.as_module().named_parameters() if name in copies}
        optimiser = torch.optim.Adam([weight.requires_grad_() for weight in weights.values()])

        def loss(places: Tensor) -> Tensor:
            pixels = read_pixels([rows[place].example for place in places.flatten().tolist()], model.preprocess)
            outputs = twin.read_out(twin.hidden_states(pixels, [frozen])[frozen], pixels, after=frozen).cpu()
            outputs = (outputs.log() if model.link == "identity" else outputs).unflatten(0, places.shape)
            apart = (outputs[:, 0] - outputs[:, 1])[:, ~absent]
            drift = outputs - logits[places]
            drift = drift - drift.mean(2, keepdim=True)  # a shift of all logits changes nothing
            return (
                F.cross_entropy(outputs.flatten(0, 1), classes[places.flatten()])
                + pair_weight * apart.var(1, correction=0).mean()
                + (drift.square() * absent).sum(2).mean() / absent.sum().clamp_min(1)
            )

        def state(done: int) -> tuple[int, list[Tensor], dict[str, object]]:
            return done, [weight.detach() for weight in weights.values()], optimiser.state_dict()

        examples = [rows[place].example for place in pairs[:, 1].tolist()]
        checkpoint, done = checkpoint_for(run, model, examples, "blocks", blocks, batch_size, seed), 0
        if saved := run.group.broadcast(checkpoint.read()):
            done = saved[0]
            optimiser.load_state_dict(saved[2])
            for weight, value in zip(weights.values(), saved[1], strict=True):
                weight.data.copy_(value)
        with run.bar("Training the last blocks", steps - done) as advance:
            for step in range(done, steps):
                share = pairs[draws.view(steps, -1)[step, run.group.rank :: run.group.size]]
                weighted = loss(share) * len(share) / per_step
                gradients = torch.autograd.grad(weighted, list(weights.values()), materialize_grads=True)
                for weight, gradient in zip(weights.values(), gradients, strict=True):
                    weight.grad = gradient.contiguous()
                run.group.all_reduce([weight.grad for weight in weights.values() if weight.grad is not None])
                optimiser.param_groups[0]["lr"] = RATE * (1 - step / steps)
                optimiser.step()
                if run.group.is_main:
                    checkpoint.keep(partial(state, step + 1), now=step + 1 == steps)
                advance(1)
    return {name: weight.detach().cpu() for name, weight in weights.items()}
