"""The job queue. Only one job uses the models at a time.

Jobs run in three lanes, each in the order in which they were submitted: short ones such as a heatmap, long ones such as
its check, and lasting ones such as an audit. At each step of a progress bar, a job pauses for any that wait in a faster
lane, so that a click is answered while a repair runs. Each lane has its own thread, because torch's modes and
vitscope's hooks are local to a thread.
"""

import threading
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from vitscope.errors import InputError, first_line
from vitscope.runs.progress import watching

Reply = dict[str, Any]  # JSON for the page
REPLACED: Reply = {"replaced": True}
Length = Literal["short", "long", "lasting"]
T = TypeVar("T")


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


class _Lane:
    """A thread whose work takes turns with that of the `faster` lane."""

    def __init__(self, name: str, faster: "_Lane | None") -> None:
        self.thread, self._faster = ThreadPoolExecutor(1, f"vitscope-{name}"), faster
        self._turn = threading.Semaphore(0)  # released when this lane hands the models back

    def submit(self, work: Callable[[Callable[[], None]], T]) -> Future[T]:
        """`work` gets a function to call between its steps."""
        return self.thread.submit(self._run, work)

    def _run(self, work: Callable[[Callable[[], None]], T]) -> T:
        if (faster := self._faster) is None:
            return work(lambda: None)

        def let_others_pass() -> None:
            self._turn.release()
            self._take_turn(faster)

        self._take_turn(faster)
        try:
            return work(let_others_pass)
        finally:
            self._turn.release()

    def _take_turn(self, faster: "_Lane") -> None:
        """Queue behind the faster jobs, and then block their thread until `_turn` is released."""
        has_come = threading.Event()

        def hold(_: object) -> None:
            has_come.set()
            self._turn.acquire()

        faster.submit(hold)
        has_come.wait()


class JobQueue:
    def __init__(self) -> None:
        short = _Lane("short", None)
        long = _Lane("long", short)
        self._lanes: dict[Length, _Lane] = {"lasting": _Lane("lasting", long), "long": long, "short": short}
        self._newest: dict[str, Job] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def submit(self, slot: str, work: Callable[[], Reply], length: Length = "short") -> Job:
        """Queue a job. A `slot` is one panel in one browser tab, and a new job for a slot cancels the previous one."""
        job = Job(work)
        with self._lock:
            if self._is_closed:
                raise InputError("The server is stopping. Start it again.")
            if stale := self._newest.get(slot):
                stale.cancel()
            self._newest[slot] = job
            job.outcome = self._lanes[length].submit(job.run)
        job.outcome.add_done_callback(lambda _: self._forget(slot, job))
        return job

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for job in self._newest.values():
                job.cancel()
        for lane in self._lanes.values():  # the slowest first, since it needs the others to end its turn
            lane.thread.shutdown()

    def _forget(self, slot: str, job: Job) -> None:
        with self._lock:
            if self._newest.get(slot) is job:
                del self._newest[slot]
