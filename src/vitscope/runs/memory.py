"""Refusing work that will not fit in memory, before it starts."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from vitscope.errors import InputError


def free_memory(device: torch.device) -> int:
    """Return the free bytes. Main memory is divided among the processes that torchrun started on this machine."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_memory(device: torch.device, needed: int, remedy: str) -> None:
    if needed > (free := free_memory(device)):
        raise InputError(
            f"This needs {needed / 1e9:,.1f} GB of memory on {device}, but only {free / 1e9:,.1f} GB is free. {remedy}"
        )
