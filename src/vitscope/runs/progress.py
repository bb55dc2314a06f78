"""Progress bars and status messages. They all go to stderr, so that stdout can be piped."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_EVERY = 30.0  # seconds between lines when stderr is a file and cannot show a bar
RESUMING = 3.0  # seconds. Items that are reported so soon may come from an earlier run, so they do not set the pace.
Watcher = Callable[[str, int, int], None]  # takes a bar's title, the items done, and their total
_watcher: ContextVar[Watcher] = ContextVar("watcher", default=lambda title, done, total: None)


def say(text: str) -> None:
    """Print one line to stderr. User-supplied text in it is never interpreted as markup or terminal codes."""
    Console(stderr=True).print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Call `watcher` at every step of this thread's progress bars, even hidden ones. If it raises, the work stops."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextmanager
def progress_bar(
    title: str, total: int, show: bool = True, status: Callable[[], str] | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of items just finished. `status` returns text to show by the title."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    opened = logged = time.monotonic()
    done, watcher = 0, _watcher.get()
    timed_from = opened, done
    watcher(title, done, total)
    bar = Progress(*columns, console=console, transient=True)
    with bar if show and console.is_terminal else nullcontext():
        task = bar.add_task(title, total=total)

        def advance(count: int) -> None:
            nonlocal done, logged, timed_from
            done += count
            text = f"{title} ({status()})" if status else title
            bar.update(task, advance=count, description=text)
            watcher(text, done, total)
            now = time.monotonic()
            if now - opened < RESUMING:
                timed_from = now, done
            if show and not console.is_terminal and now - logged > LOG_EVERY and timed_from[1] < done < total:
                logged, pace = now, (now - timed_from[0]) / (done - timed_from[1])
                say(f"{text}: {done}/{total}, {duration(pace * (total - done))} left")

        yield advance
