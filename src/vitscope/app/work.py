"""Lasting work, such as an audit. It belongs to the server and not to a tab, so it goes on through a reload."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from vitscope.app.jobs import Job, JobQueue, Reply
from vitscope.app.memory import Link


class _Entry(NamedTuple):
    title: str
    link: Link
    job: Job


class Work:
    """The work that is running, and that which has ended but has not been dismissed, by the name of its result."""

    def __init__(self, queue: JobQueue) -> None:
        self._queue, self._lock = queue, threading.Lock()
        self._entries: dict[str, _Entry] = {}

    def start(self, name: str, title: str, link: Link, work: Callable[[], None]) -> None:
        """Do nothing if the same work is already running. `link` is where its result will be shown."""

        def run() -> Reply:
            work()
            return {}

        with self._lock:
            if name not in self._entries or self._entries[name].job.outcome.done():
                self._entries[name] = _Entry(title, link, self._queue.submit(f"work {name}", run, "lasting"))

    def dismiss(self, name: str) -> None:
        """Stop the work if it is still running."""
        with self._lock:
            if entry := self._entries.pop(name, None):
                entry.job.cancel()

    def describe(self) -> list[Reply]:
        """Each entry has its "progress", or else the job's outcome."""
        with self._lock:
            return [
                {"name": name, "title": title, "link": link}
                | (job.outcome.result() if job.outcome.done() else {"progress": job.progress})
                for name, (title, link, job) in self._entries.items()
            ]
