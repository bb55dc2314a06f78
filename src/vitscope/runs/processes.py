"""The processes that `torchrun` starts. A single process is a group of one, which sends nothing and needs no torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the process that prints and writes the results."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's part of the items. The main process's part is empty only if there are no items.

        Each part is contiguous, so that each process reads its own shards.
        """
        start, stop = (-(-len(items) * rank // self.size) for rank in (self.rank, self.rank + 1))
        return items[start:stop]

    def unshare(self, results: Sequence[T]) -> list[T]:
        """Given each process's results for its `share`, return all results in the order of the items."""
        return [result for share in self.gather(results) for result in share]

    def all_reduce(self, tensors: Sequence["torch.Tensor"]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size > 1:
            import torch.distributed as dist

            for sending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                sending.wait()

    def gather(self, value: T) -> list[T]:
        """Return every process's value. The processes wait for each other."""
        values = [value] * self.size
        if self.size > 1:
            import torch.distributed as dist

            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Return the main process's value, so that rounding differences never make the processes diverge."""
        return self.gather(value)[0]

    def barrier(self) -> None:
        self.gather(None)


def is_follower() -> bool:
    """Whether torchrun started this process, and it is not the main one."""
    return os.environ.get("RANK", "0") != "0" and "MASTER_ADDR" in os.environ


@contextmanager
def joined(device: "torch.device") -> Iterator[ProcessGroup]:
    """Join the other processes of torchrun, unless the caller has already set up a process group."""
    import torch
    import torch.distributed as dist

    starts_group = (
        not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    )
    if starts_group:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        # NCCL refuses processes that share a GPU.
        own_gpu = device.type == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= torch.cuda.device_count()
        dist.init_process_group("cpu:gloo,cuda:nccl" if own_gpu else "gloo", timeout=timedelta(hours=6))
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ProcessGroup()
    finally:
        if starts_group:
            dist.destroy_process_group()


def has_process_group() -> bool:
    import torch.distributed as dist

    return dist.is_initialized()
