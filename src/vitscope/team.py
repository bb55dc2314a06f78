"""The processes that `torchrun` starts. Alone, a process is a team of one and nothing is sent."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the process that speaks and writes the results."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def unshare(self, own: Sequence[T]) -> list[T]:
        """From each process's results for its `share`, all of them in the items' order."""
        shares = self.gather(own)
        return [shares[index % self.size][index // self.size] for index in range(sum(map(len, shares)))]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size > 1:
            for sending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                sending.wait()

    def gather(self, value: T) -> list[T]:
        """Every process's value. All wait for each other."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The leader's value, so that rounding never sends processes different ways."""
        return self.gather(value)[0]


def is_follower() -> bool:
    return os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    """Join the other processes, unless the caller has done so."""
    starts = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    if starts:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # NCCL refuses processes that share a GPU.
        own_gpu = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
        dist.init_process_group("cpu:gloo,cuda:nccl" if own_gpu else "gloo", timeout=timedelta(hours=6))
    try:
        yield Team(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Team()
    finally:
        if starts:
            dist.destroy_process_group()


def joined_if(shared: bool, device: torch.device) -> AbstractContextManager[Team]:
    """Only on request, since a training script may well call vitscope from one of its processes alone."""
    return joined(device) if shared else nullcontext(Team())
