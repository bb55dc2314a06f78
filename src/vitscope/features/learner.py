"""One autoencoder's training: its loss, its optimiser, and the search for its k."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vitscope.features import sparse
from vitscope.features.autoencoder import Autoencoder
from vitscope.team import Team

RATE = 0.1
AUXILIARY = 1 / 32
DEAD_AFTER = 25  # steps without firing
LEAST_K = 4
MARGIN = 0.95  # the search aims this far under the limit, so that it also holds on images that it never saw


def most_k(width: int, features: int) -> int:
    """Beyond this a code is hardly sparse: 160 at a width of 384."""
    return max(min(5 * width // 12, features // 2), 1)


@dataclass(frozen=True)
class Search:
    """Steer k during the run, so that the FVU on these standardised tokens ends just under `max_fvu`."""

    tokens: Tensor
    max_fvu: float


def unexplained(coder: Autoencoder, tokens: Tensor) -> float:
    """The fraction of variance unexplained, FVU, on standardised tokens."""
    with torch.no_grad():
        error = (coder.decode(coder.codes(tokens)) - tokens).square().sum()
        return (error / (tokens - tokens.mean(0)).square().sum()).item()


class Learner:
    def __init__(self, coder: Autoencoder, steps: int, search: Search | None = None, team: Team | None = None) -> None:
        self.coder, self.steps, self.search, self.team = coder.requires_grad_(), steps, search, team or Team()
        # Adam moves each weight by about its rate, so wider rows and longer runs take a smaller one.
        self.rate = RATE * coder.width**-0.5 * min(1000 / steps, 1) ** 0.5
        self.optimiser = torch.optim.Adam(coder.parameters(), self.rate, betas=(0.9, 0.99), eps=1e-10, fused=True)
        self.idle = torch.zeros(coder.features, dtype=torch.int32, device=coder.decoder.device)
        self.done = 0
        self.fvu = 1.0  # on recent batches

    @property
    def dead(self) -> Tensor:
        return self.idle >= DEAD_AFTER

    def step(self, tokens: Tensor) -> None:
        """Learn from this process's share of a batch of standardised tokens."""
        coder = self.coder
        with torch.enable_grad():
            codes = coder.codes(tokens)
            guess = coder.decode(codes)
            error = guess.detach() - tokens
            outputs, gradients = [guess], [error]  # the gradient of half the squared error
            if self.dead.any():
                outputs.append(self.auxiliary_loss(tokens, error))
                gradients.append(torch.ones_like(outputs[1]))
            torch.autograd.backward(outputs, gradients)
        fired = codes.active.totals(codes.values.detach())
        self.team.add_up([fired, *(weight.grad for weight in coder.parameters() if weight.grad is not None)])
        self._update()
        self.idle.add_(1).masked_fill_(fired > 0, 0)
        self.done += 1
        if self.done % max(min(self.steps // 30, 20), 1) == 0:
            self.fvu = (error.square().sum() / (tokens - tokens.mean(0)).square().sum()).item()
            if self.search and self.done > 0.1 * self.steps:
                self._steer(self.search)

    def auxiliary_loss(self, tokens: Tensor, error: Tensor, every: int = 8) -> Tensor:
        """The top dead features reconstruct what the live ones miss. A sample of the tokens is enough for that."""
        coder, dead = self.coder, self.dead.nonzero()[:, 0]
        centred = tokens[::every] - coder.decoder_bias.detach()
        scores = torch.addmm(coder.encoder_bias[dead], centred, coder.encoder.index_select(0, dead).T)
        values, indices = scores.topk(min(coder.width // 2, len(dead)), sorted=False)
        # No ReLU: a feature that is negative everywhere would get no gradient through it.
        codes = sparse.Codes(values, sparse.Active(indices, len(dead)))
        guess = sparse.decode(codes, coder.decoder.index_select(0, dead))
        return AUXILIARY * every * (guess + error[::every]).square().sum() / 2

    @torch.no_grad()
    def _update(self) -> None:
        rows, progress = self.coder.decoder, self.done / self.steps
        assert rows.grad is not None
        rows.grad.addcmul_(rows, torch.linalg.vecdot(rows.grad, rows)[:, None], value=-1)  # a row keeps unit length
        warm_up = min((self.done + 1) / (0.02 * self.steps + 1), 1)
        self.optimiser.param_groups[0]["lr"] = self.rate * warm_up * min((1 - progress) / 0.4, 1)
        self.optimiser.step()
        self.optimiser.zero_grad()
        rows.div_(rows.norm(dim=1, keepdim=True))

    def _steer(self, search: Search) -> None:
        coder, left = self.coder, 1 - self.done / self.steps
        assert coder.k is not None
        goal = MARGIN * search.max_fvu * (1 + 0.4 * left**2)  # training alone will close this much of the gap
        ratio = self.team.agree(unexplained(coder, search.tokens)) / goal
        # Late in the run the coder can no longer adapt to a smaller k.
        factor = min(max(ratio, 0.8 if left > 0.15 else 1), 1.2)
        wanted = math.ceil(coder.k * factor)
        coder.k = min(max(wanted, LEAST_K), most_k(coder.width, coder.features))

    def state(self) -> dict[str, Any]:
        names = "idle", "done", "fvu"
        own = {name: getattr(self, name) for name in names}
        return own | {"k": self.coder.k, "coder": self.coder.state_dict(), "optimiser": self.optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.coder.load_state_dict(state["coder"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.coder.k, self.done, self.fvu = state["k"], state["done"], state["fvu"]
        self.idle.copy_(state["idle"])
