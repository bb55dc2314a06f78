"""One run at a time in an output folder. The system frees the lock when a process ends, however it ends."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import ParamSpec, TypeVar

from filelock import FileLock, Timeout

from vitscope.data.files import make_folder, remove_checkpoints, remove_temporaries
from vitscope.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")


def writes(function: Callable[P, R]) -> Callable[P, R]:
    """For a function with an `out` folder: claim it for the call, and clear its checkpoints once the call succeeds."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        from vitscope.team import is_follower  # it imports torch, which `claimed` must not

        out = signature(function).bind(*args, **kwargs).arguments.get("out")
        if out is None or is_follower():  # under torchrun, the first process claims it for all
            return function(*args, **kwargs)
        with claimed(Path(out)):
            result = function(*args, **kwargs)
            remove_checkpoints(Path(out))
            return result

    return run


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    existed, path = folder.exists(), make_folder(folder).resolve() / ".vitscope.lock"
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from error
    except PermissionError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    try:
        with lock:
            try:
                remove_temporaries(folder)
                yield
            finally:
                with suppress(OSError):
                    os.remove(path)
    finally:
        if not existed:
            with suppress(OSError):  # unless something was written
                folder.rmdir()
