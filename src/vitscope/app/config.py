"""The options of `serve`."""

from dataclasses import dataclass

from vitscope.runs.config import Config, option

PORT = 8765
OUT = "vitscope-out/serve"


@dataclass(frozen=True, kw_only=True)
class ServeConfig(Config):
    host: str = option("127.0.0.1", "The address to listen on. 0.0.0.0 lets other machines connect.")
    port: int | None = option(None, f"The port. Default: {PORT}, or any free port if that is taken.", minimum=0)
    limit: int | None = option(None, "Browse and audit a random sample of this many images.", minimum=1)
    seed: int = option(0, "The seed for that sample, and for everything else that is drawn at random.", minimum=0)
