"""The job queue. Only one job uses the models at a time.

Short jobs run in the order in which they were submitted, and so do long ones. At each step of a progress bar, a long
job pauses for any waiting short ones, so that a click is answered while a repair runs. Short and long jobs each have
their own thread, because torch's modes and vitscope's hooks are local to a thread.
"""

import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vitscope.errors import InputError, first_line
from vitscope.runs.progress import watching

Reply = dict[str, Any]  # JSON for the page
REPLACED: Reply = {"replaced": True}


class _Stopped(BaseException):
    """Like KeyboardInterrupt, it gets past `except Exception`, and leaves a run that can be resumed."""


class Job:
    """The work for one request.

    Attributes:
        progress: What the job is doing.
        outcome: A future that gives a "result" with its "warnings", an "error", or `REPLACED`.
    """

    outcome: Future[Reply]

    def __init__(self, work: Callable[[], Reply]) -> None:
        self._work, self._is_stale = work, False
        self.progress: Reply = {"title": "Waiting for other work"}

    def cancel(self) -> None:
        """A waiting job never starts, and a running one stops at the next step of a progress bar."""
        self._is_stale = True

    def run(self, between_steps: Callable[[], None]) -> Reply:
        def step(title: str, done: int, total: int) -> None:
            self.progress = {"title": title, "done": done, "total": total}
            between_steps()
            if self._is_stale:
                raise _Stopped

        try:
            step("Working", 0, 0)
            with watching(step), warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                result = self._work()
        except _Stopped:
            return REPLACED
        except InputError as error:
            return {"error": str(error)}
        except Exception as error:  # the server keeps running for the next job
            traceback.print_exc()
            return {"error": f"That failed: {first_line(error)}. The server's terminal has the details."}
        messages = (str(each.message) for each in caught if issubclass(each.category, UserWarning))
        return {"result": result, "warnings": list(dict.fromkeys(messages))}


class JobQueue:
    def __init__(self) -> None:
        self._short, self._long = ThreadPoolExecutor(1, "vitscope-short"), ThreadPoolExecutor(1, "vitscope-long")
        self._turn = threading.Semaphore(0)  # released when a long job hands the models back
        self._newest: dict[str, Job] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(self, slot: str, work: Callable[[], Reply], is_long: bool = False) -> Job:
        """Queue a job. A `slot` is one panel in one browser tab, and a new job for a slot cancels the previous one."""
        job = Job(work)
        with self._lock:
            if self._is_closed:
                raise InputError("The server is stopping. Start it again.")
            if stale := self._newest.get(slot):
                stale.cancel()
            self._newest[slot] = job
            job.outcome = self._long.submit(self._run_long, job) if is_long else self._short.submit(job.run, _nothing)
        job.outcome.add_done_callback(lambda _: self._forget(slot, job))
        return job

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for job in self._newest.values():
                job.cancel()
        self._long.shutdown()
        self._short.shutdown()

    def _run_long(self, job: Job) -> Reply:
        def let_others_pass() -> None:
            self._turn.release()
            self._take_turn()

        self._take_turn()
        try:
            return job.run(let_others_pass)
        finally:
            self._turn.release()

    def _take_turn(self) -> None:
        """Queue behind the short jobs, and then block their thread until `_turn` is released."""
        has_come = threading.Event()

        def hold() -> None:
            has_come.set()
            self._turn.acquire()

        self._short.submit(hold)
        has_come.wait()

    def _forget(self, slot: str, job: Job) -> None:
        with self._lock:
            if self._newest.get(slot) is job:
                del self._newest[slot]


def _nothing() -> None:
    pass
