"""Threads that read, draw and write while the model runs. Pillow and NumPy release the GIL while they work."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
WORKERS = min(os.cpu_count() or 1, 8)


def in_workers(
    work: Callable[[T], R], items: Iterable[T], ahead: int = WORKERS, promptly: bool = False
) -> Iterator[tuple[T, Future[R]]]:
    """Yield each item with its future, in order. If `items` raises, the work already started is yielded first.

    After Ctrl-C that happens only with `promptly`, since the model would otherwise go on with the inputs.

    Args:
        work: The function to run on each item, in a worker thread.
        items: The items. They are iterated in the calling thread.
        ahead: How many items to start before their results are asked for.
        promptly: Yield each result as soon as it is ready. Use it for work on the model's outputs, not on its inputs.
    """
    pending: deque[tuple[T, Future[R]]] = deque()
    with ThreadPoolExecutor(WORKERS, "vitscope") as pool:
        try:
            for item in items:
                pending.append((item, pool.submit(work, item)))
                while len(pending) > ahead or (promptly and pending and pending[0][1].done()):
                    yield pending.popleft()
        except (Exception, KeyboardInterrupt) as error:
            if promptly or not isinstance(error, KeyboardInterrupt):
                yield from pending
            raise
        yield from pending
