"""`Trainer`: one optimiser step of a sparse coder. Autoencoders and transcoders each subclass it with their loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from vitscope.runs.processes import ProcessGroup
from vitscope.sparse.activations import Packed

BATCH = 2048  # tokens
DEAD_AFTER = 25  # a feature counts as dead after this many steps without firing
Coder = TypeVar("Coder", bound=nn.Module)


class Trainer(ABC, Generic[Coder]):
    """Adam with warm-up and cool-down, which sums the gradients over the processes and tracks dead features.

    Args:
        coder: The module to train.
        param_groups: Adam's parameter groups, each with its peak learning rate.
        features: The total number of features in `coder`.
        steps: The length of the run, which sets the schedule.
        group: The processes that share each batch.
    """

    batch = BATCH
    cool_down = 0.4  # the learning rates fall to 0 over this last fraction of the steps

    def __init__(
        self, coder: Coder, param_groups: list[dict[str, Any]], features: int, steps: int, group: ProcessGroup | None
    ) -> None:
        self.coder, self.steps, self.group = coder.requires_grad_(), steps, group or ProcessGroup()
        self.peak_rates = [param_group["lr"] for param_group in param_groups]
        self.optimiser = torch.optim.Adam(param_groups, betas=(0.9, 0.99), eps=1e-10, fused=True)
        self.device = next(coder.parameters()).device
        self.idle = torch.zeros(features, dtype=torch.int32, device=self.device)  # steps since each one fired
        self.done = 0  # steps
        self.fvu = 1.0  # on recent batches

    @property
    def dead(self) -> Tensor:
        """(features,) booleans."""
        return self.idle >= DEAD_AFTER

    @abstractmethod
    def read(self, batch: Mapping[int, Packed]) -> Tensor:
        """Return the input of `step`, given a batch that holds (tokens, width) for every layer."""

    @abstractmethod
    def backward(self, tokens: Tensor) -> Tensor:
        """Compute the gradients of the loss, summed over the tokens.

        Returns:
            (features,): above 0 for each feature that fired.
        """

    def train_on(self, batch: Mapping[int, Packed]) -> None:
        self.step(self.read(batch))

    def step(self, tokens: Tensor) -> None:
        """Train on this process's share of a batch."""
        with torch.enable_grad():
            fired = self.backward(tokens)
        self.finish_step(fired)

    def finish_step(self, fired: Tensor) -> None:
        """What follows `backward`."""
        self.group.all_reduce([fired, *(weight.grad for weight in self.coder.parameters() if weight.grad is not None)])
        self.idle.add_(1).masked_fill_(fired > 0, 0)
        with torch.no_grad():
            self.update(fired)

    def update(self, fired: Tensor) -> None:
        """Apply the gradients. `fired` is the result of `backward`, summed over the processes."""
        warm_up = min((self.done + 1) / (0.02 * self.steps + 1), 1)
        for param_group, rate in zip(self.optimiser.param_groups, self.peak_rates, strict=True):
            param_group["lr"] = rate * warm_up * min((1 - self.done / self.steps) / self.cool_down, 1)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.done += 1

    def state(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in ("idle", "done", "fvu")}
        return counters | {"coder": self.coder.state_dict(), "optimiser": self.optimiser.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self.coder.load_state_dict(state["coder"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.done, self.fvu = state["done"], state["fvu"]
        self.idle.copy_(state["idle"])
