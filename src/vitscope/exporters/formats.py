"""The exporter for each format. If a format does not support a model, the error names those that do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from vitscope.errors import InputError, first_line
from vitscope.exporters.base import Exporter, SourceModel, Unsupported
from vitscope.exporters.checks import Differences, check
from vitscope.exporters.onnx_format import OnnxExporter
from vitscope.exporters.timm_format import TimmExporter
from vitscope.exporters.transformers_format import transformers_exporter

EXPORTERS: dict[str, Callable[[SourceModel], Exporter]] = {
    "transformers": transformers_exporter,
    "timm": TimmExporter,
    "onnx": OnnxExporter,
}


def exporter_for(source: SourceModel, format: str) -> Exporter:
    try:
        return EXPORTERS[format](source)
    except Unsupported as reason:
        raise _refusal(source, format, reason, [name for name in EXPORTERS if name != format]) from reason


def write_checked(source: SourceModel, format: str, exporter: Exporter, path: Path) -> Differences:
    """Write the export to `path`, read it back, and compare it with the model."""
    try:
        with _failing_as_unsupported("writing it"):
            exporter.write(path)
        with _failing_as_unsupported("running the export"):
            return check(source, exporter.preprocess, exporter.read(path))
    except Unsupported as reason:
        # Both libraries lose behaviour that is not in the weights, such as a hook. Only an ONNX trace keeps it.
        others = ["transformers", "timm"] if format == "onnx" else ["onnx"]
        raise _refusal(source, format, reason, others) from reason


@contextmanager
def _failing_as_unsupported(step: str) -> Iterator[None]:
    """Turn a library's error into `Unsupported`, unless it is about the disk or the memory."""
    try:
        yield
    except (Unsupported, InputError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each library fails with error classes of its own
        if "os error" in str(error):  # how safetensors reports a full disk
            raise OSError(first_line(error)) from error
        raise Unsupported(f"{step} failed ({first_line(error)})") from error


def _refusal(source: SourceModel, format: str, reason: Unsupported, others: list[str]) -> InputError:
    if working := [name for name in others if _supports(source, name)]:
        remedy = f"Use --format {' or '.join(working)}."
    elif source.preprocess.fit == "patches":
        remedy = "Use --format onnx with --resize squash."
    else:
        remedy = "No other format does either. In Python, as_module() gives the model as a plain torch module."
    return InputError(f"The {format} format does not support {source.name}: {reason}. {remedy}")


def _supports(source: SourceModel, format: str) -> bool:
    try:
        EXPORTERS[format](source)
    except Unsupported:
        return False
    return True
