"""`serve`: start the workbench, and give its address."""

import ipaddress
import os
import secrets
import socket
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, Self

from vitscope.api.dictionaries import FeaturesLike
from vitscope.api.models import ModelLike
from vitscope.app.jobs import JobQueue
from vitscope.app.workbench import Workbench
from vitscope.audits.audit_result import Audit
from vitscope.errors import InputError
from vitscope.extras import require
from vitscope.runs.records import Record
from vitscope.runs.results import Table, Viewable

PORT = 8765


@dataclass(frozen=True, eq=False)
class Server(Record, Viewable):
    """A running workbench. A `with` block stops it at its end.

    url:    the address to open, with the token.
    port:   on which it listens.
    token:  whoever has it can see the images, and run the model.
    """

    url: str
    port: int
    token: str = field(repr=False)
    _uvicorn: Any = field(repr=False)
    _thread: threading.Thread = field(repr=False)
    _queue: JobQueue = field(repr=False)

    def wait(self) -> None:
        """Return once it has been stopped. A script that ends without this takes the server with it."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # on Windows, Ctrl-C does not interrupt a wait without end

    def stop(self) -> None:
        """Drop the work that waits, and close the port."""
        self._uvicorn.should_exit = True
        self._queue.close()
        self._thread.join()

    def view(self) -> list[Table | str]:
        return [f"Open {self.url}"]

    def _repr_html_(self) -> str:
        return f'<a href="{escape(self.url)}" target="_blank">Open the workbench</a>'

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.stop()


def serve(
    model: ModelLike,
    data: Any = None,
    out: str | os.PathLike[str] = "vitscope-out/serve",
    *,
    versus: ModelLike | Sequence[ModelLike] = (),
    features: FeaturesLike | None = None,
    audit: Audit | str | os.PathLike[str] | None = None,
    test: Any = None,
    host: str = "127.0.0.1",
    port: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Server:
    """Start a local page on which to explore a model. It returns at once; `wait` on the result, or `stop` it.

    model:     anything that `load` takes.
    data:      images to browse; by default two sample photos.
    out:       the folder for uploads, circuits, edits and repairs.
    versus:    other models, to set side by side.
    features:  features or a transcoder, or the folder of either, to look into.
    audit:     the result of `audit`, or its folder, to repair.
    test:      labelled images on which to report a repair.
    host:      where to listen. Only this machine can reach the default.
    port:      by default 8765, or any free one if that is taken. 0 is any free one.
    limit:     browse a random sample of this many images.
    seed:      for that sample, and for all that the page draws at random.
    progress:  whether to say what was read.
    """
    check_installed()
    import uvicorn

    from vitscope.app.guard import Guard
    from vitscope.app.routes import build_app

    others = versus if isinstance(versus, list | tuple) else [versus]
    listener = _listen(host, port)
    try:
        bench = Workbench.open(model, others, data, out, features, audit, test, limit, seed, progress)
    except BaseException:
        listener.close()
        raise
    address, port = ipaddress.ip_address(listener.getsockname()[0]), listener.getsockname()[1]
    if not address.is_loopback:
        warnings.warn(
            f"Other machines can reach {host}, and nothing is encrypted. On a network that you do not trust, "
            "leave out --host and use an SSH tunnel.",
            stacklevel=2,
        )
    token, queue = secrets.token_urlsafe(24), JobQueue()
    name = socket.gethostname() if address.is_unspecified else host
    guarded = Guard(build_app(bench, queue), token, f"vitscope-{port}", name, any_address=address.is_unspecified)
    config = uvicorn.Config(
        guarded, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="vitscope-server", daemon=True)
    thread.start()
    url = f"http://{f'[{name}]' if ':' in name else name}:{port}/?token={token}"
    return Server(url, port, token, server, thread, queue)


def check_installed() -> None:
    for module in ("fastapi", "uvicorn"):
        require(module, "app", "The workbench")


def _listen(host: str, port: int | None) -> socket.socket:
    """From now on connections wait for the server, so its address can be given out at once."""
    if not host.strip():
        raise InputError("The host is empty. Leave out --host, or give 0.0.0.0 to let other machines in.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, PORT if port is None else port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        if port is None:
            return _listen(host, 0)
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.") from error
