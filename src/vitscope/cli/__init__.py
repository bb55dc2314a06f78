"""The command line. Torch is imported only when a command runs."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from vitscope import __version__
from vitscope.cli import (
    audit,
    circuit,
    compact,
    compare,
    diagnose,
    edit,
    evaluate,
    explain,
    export,
    features,
    methods,
    occlude,
    probe,
    sample_data,
    serve,
    transcoder,
)
from vitscope.errors import InputError, first_line
from vitscope.runs.progress import say

INTERRUPTED = 130

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_COMMANDS: tuple[Callable[..., None], ...] = (
    audit.audit,
    audit.repair,
    compare.compare,
    export.export,
    serve.serve,
    explain.explain,
    occlude.occlude,
    evaluate.evaluate,
    diagnose.diagnose,
    methods.methods,
    probe.probe,
    circuit.circuit,
    circuit.circuit_eval,
    edit.shortcuts,
    edit.edit,
    sample_data.sample_data,
)
for command in _COMMANDS:
    app.command()(command)
app.add_typer(features.app, name="features")
app.add_typer(transcoder.app, name="transcoder")
app.add_typer(compact.app, name="compact")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"vitscope {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """See why a Vision Transformer decided what it did."""


def _skip_needless_collections() -> None:
    """Python would search all the objects of torch and transformers for garbage, as they are imported and at the exit.

    That takes a fifth of a short command's time. Young objects are collected as often as usual.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def _use_huge_pages() -> None:
    """Each large tensor would be paged in afresh, 4 kB at a time. That takes a fifth of a forward pass in bfloat16."""
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads it when it first allocates


def main(args: list[str] | None = None) -> None:
    """Run the command line. The exit code is 0 on success, 2 on bad input, 3 from `--fail-on`, and otherwise 1."""

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        say(f"Warning: {message}")

    if args is None:  # the process is ours
        _skip_needless_collections()
        _use_huge_pages()
    if isinstance(sys.stdout, io.TextIOWrapper):  # when redirected on Windows, its encoding cannot write γ
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's warning; we have our own limit
        try:
            app(args, prog_name="vitscope")
        except SystemExit as stop:
            if stop.code == INTERRUPTED:
                say("Stopped. Earlier results are intact; run the same command to resume.")
            raise
        except InputError as error:
            say(f"Error: {error}")
            sys.exit(2)
        except OSError as error:
            say(f"Error: {first_line(error)}. Earlier results are intact; check the disk and its permissions.")
            sys.exit(1)
        except (MemoryError, RuntimeError) as error:
            is_out_of_memory = "out of memory" in str(error) or "can't allocate" in str(error)
            if isinstance(error, RuntimeError) and not is_out_of_memory:
                raise
            say("Error: out of memory. Try a smaller --batch-size, or --dtype bfloat16.")
            sys.exit(1)
