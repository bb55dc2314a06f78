"""`serve`: start the workbench, and return its URL."""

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
from vitscope.app.config import OUT, PORT, ServeConfig
from vitscope.app.jobs import JobQueue
from vitscope.app.workbench import Workbench
from vitscope.audits.audit_result import Audit
from vitscope.data.aliases import DataLike
from vitscope.errors import InputError
from vitscope.extras import require
from vitscope.runs.records import Record
from vitscope.runs.results import Table, Viewable


@dataclass(frozen=True, eq=False)
class Server(Record, Viewable):
    """A running workbench. As a context manager, it stops at the end of the `with` block.

    Attributes:
        url: The URL to open. It includes the token.
        port: The port on which the server listens.
        token: The secret that each request needs. Anyone who has it can see the images and run the model.
    """

    url: str
    port: int
    token: str = field(repr=False)
    _uvicorn: Any = field(repr=False)
    _thread: threading.Thread = field(repr=False)
    _queue: JobQueue = field(repr=False)

    def wait(self) -> None:
        """Block until the server is stopped, and return nothing. Otherwise the server ends when your script does."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # on Windows, Ctrl-C does not interrupt a wait that has no timeout

    def stop(self) -> None:
        """Cancel any unfinished work and close the port. It returns nothing."""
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
    data: DataLike | None = None,
    out: str | os.PathLike[str] = OUT,
    *,
    versus: ModelLike | Sequence[ModelLike] = (),
    features: FeaturesLike | None = None,
    audit: Audit | str | os.PathLike[str] | None = None,
    test: DataLike | None = None,
    host: str = ServeConfig.host,
    port: int | None = ServeConfig.port,
    limit: int | None = ServeConfig.limit,
    seed: int = ServeConfig.seed,
    progress: bool = True,
) -> Server:
    """Start the workbench: a local web page on which to explore a model. It needs the `app` extra.

    Args:
        model: Anything that `load` takes.
        data: The images to browse and to audit. By default, two sample photos.
        out: The folder for everything that you save. What it already holds for this model is opened again.
        versus: Other models, to compare side by side.
        features: Features or a transcoder to explore, or the folder of either.
        audit: An audit to repair: the result of `audit`, or its folder.
        test: Labelled images on which to check an audited model, and to score a repair.
        host: The address to listen on. Only this machine can reach the default.
        port: By default 8765, or any free port if that is taken. 0 means any free port.
        limit: Browse and audit a random sample of this many images.
        seed: The seed for that sample, and for everything else that is drawn at random.
        progress: Whether to print what was read.

    Returns:
        The server, which is already running in the background. Open its `url`, and call its `wait` or `stop`.

    Example:
        ```python
        with vitscope.serve("./my-vit", "photos/") as server:
            print(server.url)  # call server.wait() here to keep it running
        ```
    """
    config = ServeConfig(host=host, port=port, limit=limit, seed=seed)
    check_installed()
    others: Sequence[Any] = versus if isinstance(versus, list | tuple) else [versus]
    listener = _listen(config.host, config.port)
    try:
        bench = Workbench.open([model, *others], data, out, features, audit, test, config, progress)
    except BaseException:
        listener.close()
        raise
    return _start(bench, listener, config.host)


def _start(bench: Workbench, listener: socket.socket, host: str) -> Server:
    """Serve the workbench from a background thread."""
    import uvicorn

    from vitscope.app.guard import Guard
    from vitscope.app.routes import build_app

    address, port = ipaddress.ip_address(listener.getsockname()[0]), listener.getsockname()[1]
    if not address.is_loopback:
        warnings.warn(
            f"Other machines can reach {host}, and nothing is encrypted. On a network that you do not trust, "
            "leave out --host and use an SSH tunnel.",
            stacklevel=3,
        )
    token = secrets.token_urlsafe(24)
    name = socket.gethostname() if address.is_unspecified else host
    guarded = Guard(build_app(bench), token, f"vitscope-{port}", name, any_address=address.is_unspecified)
    config = uvicorn.Config(
        guarded, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=2
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="vitscope-server", daemon=True)
    thread.start()
    host_in_url = f"[{name}]" if ":" in name else name  # an IPv6 address
    url = f"http://{host_in_url}:{port}/?token={token}"
    return Server(url, port, token, server, thread, bench.queue)


def check_installed() -> None:
    for module in ("fastapi", "uvicorn"):
        require(module, "app", "The workbench")


def _listen(host: str, port: int | None) -> socket.socket:
    """Open the port. Connections then wait for the server, so its URL can be given out before it has started."""
    if not host.strip():
        raise InputError("The host is empty. Leave out --host, or give 0.0.0.0 to let other machines connect.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, PORT if port is None else port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        if port is None:
            return _listen(host, 0)
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.") from error
