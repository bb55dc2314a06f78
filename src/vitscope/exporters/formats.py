"""The table of formats. Where one cannot hold a model, the error names those that can."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from vitscope.errors import InputError, first_line
from vitscope.exporters.base import Exporter, Source, Unsupported
from vitscope.exporters.checks import Errors, check
from vitscope.exporters.onnx_format import OnnxExporter
from vitscope.exporters.timm_format import TimmExporter
from vitscope.exporters.transformers_format import transformers_exporter

FORMATS: dict[str, Callable[[Source], Exporter]] = {
    "transformers": transformers_exporter,
    "timm": TimmExporter,
    "onnx": OnnxExporter,
}


def exporter_for(source: Source, format: str) -> Exporter:
    try:
        return FORMATS[format](source)
    except Unsupported as reason:
        raise _refusal(source, format, reason, [name for name in FORMATS if name != format]) from reason


def write_checked(source: Source, format: str, exporter: Exporter, path: Path) -> Errors:
    """Write the export to `path`, read it back, and compare it with the model."""
    try:
        with _quoting("writing it"):
            exporter.write(path)
        with _quoting("running the export"):
            return check(source, exporter.preprocess, exporter.read(path))
    except Unsupported as reason:
        # What the weights do not show, such as a hook, is lost on both libraries. Only a trace keeps it.
        others = ["transformers", "timm"] if format == "onnx" else ["onnx"]
        raise _refusal(source, format, reason, others) from reason


@contextmanager
def _quoting(step: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, InputError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each library fails with error classes of its own
        if "os error" in str(error):  # how safetensors reports a full disk
            raise OSError(first_line(error)) from error
        raise Unsupported(f"{step} failed ({first_line(error)})") from error


def _refusal(source: Source, format: str, reason: Unsupported, others: list[str]) -> InputError:
    if able := [name for name in others if _holds(source, name)]:
        remedy = f"Use --format {' or '.join(able)}."
    elif source.preprocess.fit == "patches":
        remedy = "Use --format onnx with --resize squash."
    else:
        remedy = "No other format can; in Python, as_module() gives the model as a plain torch module."
    return InputError(f"The {format} format cannot hold {source.name}: {reason}. {remedy}")


def _holds(source: Source, format: str) -> bool:
    try:
        FORMATS[format](source)
    except Unsupported:
        return False
    return True
