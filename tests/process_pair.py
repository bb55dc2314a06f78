"""Two workers under one real `torch.distributed.run`, which many tests share. See the `torchrun` fixture.

Importing torch and transformers is most of the cost of a launch, so each worker imports them once and then forks a
child for each job. A job therefore cannot change, crash or block the worker that runs the next one.
"""

import faulthandler
import gc
import importlib
import inspect
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import chdir, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

LAUNCH = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
START_SECONDS = 300
GRACE_SECONDS = 10  # how long a rank may go on after the other has failed
PRELOADED = "vitscope.cli", "torch._dynamo", "transformers.models.vit.modeling_vit"


@dataclass(frozen=True)
class Job:
    args: tuple
    function: tuple[str, str] | None  # its file and its name; None stands for the command line
    patch: dict
    cwd: Path
    environment: dict
    outputs: Path


@dataclass(frozen=True)
class Rank:
    """How one process ended. `returned` is what the job's function returned."""

    code: int
    stdout: str
    stderr: str
    returned: object


class Ranks(tuple):
    """Rank 0 and rank 1."""

    @property
    def stdout(self):
        """What both printed, as the user of `torchrun` sees it."""
        return "".join(rank.stdout for rank in self)


class ProcessPair:
    """The tests' side. The workers start with the first job, and start again if they have died."""

    def __init__(self, folder, patch):
        self.folder, self.patch, self.environment = folder, patch, dict(os.environ)
        self.launcher, self.workers, self.jobs = None, [], 0

    def run(self, *args, patch=None, cwd=None, check=True, timeout=180):
        function = None
        if callable(args[0]):
            function, args = (inspect.getfile(args[0]), args[0].__name__), args[1:]
        else:
            args = tuple(map(str, args))
        self.jobs += 1
        outputs = self.folder / f"job-{self.jobs}"
        outputs.mkdir()
        # The launcher's own store would still hold the addresses of the last job's processes.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        job = Job(args, function, self.patch | (patch or {}), cwd or Path.cwd(), os.environ | meeting, outputs)
        try:
            if self.launcher is None or self.launcher.poll() is not None:
                self._start()
            codes, is_late = self._finish(job, timeout)
        except BaseException:
            self.stop()
            raise
        ranks = Ranks(_read_rank(outputs, rank, code) for rank, code in enumerate(codes))
        if is_late or (check and any(codes)):
            errors = [f"Rank {number} ended with {rank.code}:\n{rank.stderr}" for number, rank in enumerate(ranks)]
            pytest.fail("\n".join([f"The job did not end in {timeout} s."] * is_late + errors))
        return ranks

    def stop(self):
        for worker in self.workers:
            worker.close()
        if self.launcher is not None:
            self.launcher.terminate()  # it passes the signal on to the workers and their children
            self.launcher.wait()
        self.launcher, self.workers = None, []

    def _start(self):
        self.stop()
        log = self.folder / "launcher.log"
        with socket.socket(socket.AF_UNIX) as server, log.open("w") as written:
            (self.folder / "socket").unlink(missing_ok=True)
            with chdir(self.folder):  # the whole path may be too long for a socket
                server.bind("socket")
            server.listen()
            command = [sys.executable, *LAUNCH, __file__]
            environment = self.environment | {"OMP_NUM_THREADS": "1"}  # a pool of threads does not survive a fork
            self.launcher = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=written, stderr=written)
            deadline = time.monotonic() + START_SECONDS
            while len(self.workers) < 2:
                if wait([server], 1):
                    self.workers.append(Connection(server.accept()[0].detach()))
                elif self.launcher.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"The workers did not start:\n{log.read_text()}")
        self.workers.sort(key=lambda worker: worker.recv())  # each sends its rank

    def _finish(self, job, timeout):
        """The ranks' exit codes, and whether the job ran out of time."""
        for worker in self.workers:
            worker.send(job)
        running = {worker: worker.recv() for worker in self.workers}  # the children's process ids
        codes, deadline = {}, time.monotonic() + timeout
        while running and (ended := wait(list(running), max(deadline - time.monotonic(), 0))):
            for worker in ended:
                codes[worker] = worker.recv()
                del running[worker]
                if codes[worker]:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        is_late = bool(running) and not any(codes.values())
        for worker, child in running.items():
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGTERM)
            codes[worker] = worker.recv()
        return [codes[worker] for worker in self.workers], is_late


def _read_rank(outputs, rank, code):
    stdout, stderr, returned = (outputs / f"{rank}.{kind}" for kind in ("stdout", "stderr", "pickle"))
    printed = (file.read_text(encoding="utf-8") if file.exists() else "" for file in (stdout, stderr))
    return Rank(code, *printed, pickle.loads(returned.read_bytes()) if returned.exists() else None)


def _serve():
    """A worker's side: run each job in a child, until the tests hang up."""
    for name in PRELOADED:
        importlib.import_module(name)
    inspect.getmembers(importlib.import_module("vitscope"))  # every public name is imported on first use
    gc.freeze()  # a child that collected these objects would copy their memory
    client = socket.socket(socket.AF_UNIX)
    client.connect("socket")
    tests, rank = Connection(client.detach()), int(os.environ["RANK"])
    tests.send(rank)
    with suppress(EOFError):
        while True:
            job = tests.recv()
            if (child := os.fork()) == 0:
                tests.close()
                _run_and_exit(job, rank)
            tests.send(child)
            tests.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _run_and_exit(job, rank):
    code = 1
    try:
        for stream, kind in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
            os.dup2(os.open(job.outputs / f"{rank}.{kind}", os.O_WRONLY | os.O_CREAT), stream.fileno())
        faulthandler.register(signal.SIGTERM, chain=True)  # a job that is stopped shows where it was waiting
        os.chdir(job.cwd)
        os.environ.update(job.environment)
        for name, value in job.patch.items():
            mock.patch(name, value).start()
        if job.function is None:
            importlib.import_module("vitscope.cli").main(list(job.args))
        else:
            file, name = job.function
            returned = runpy.run_path(file)[name](*job.args)
            (job.outputs / f"{rank}.pickle").write_bytes(pickle.dumps(returned))
        code = 0
    except SystemExit as stop:
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    _serve()
