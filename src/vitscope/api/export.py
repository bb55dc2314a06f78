"""`export`: write a model as files that transformers, timm or an ONNX runtime opens without vitscope."""

import os
from pathlib import Path

from vitscope.api.models import ModelLike, load
from vitscope.errors import InputError
from vitscope.exporters.config import ExportConfig
from vitscope.exporters.export_result import Export
from vitscope.exporters.exporting import export_model
from vitscope.extras import require
from vitscope.models.model import Model


def export(
    model: ModelLike,
    out: str | os.PathLike[str],
    format: str = ExportConfig.format,
    *,
    progress: bool = True,
    overwrite: bool = False,
) -> Export:
    """Write a model with its labels and preprocessing, in float32, for use without vitscope.

    The export is read back with its own library and checked. It is moved to `out` only if its outputs match the
    model's at two batch sizes, and its preprocessing matches the model's on a photo, if the model takes photos.

    Args:
        model: Anything that `load` takes: a plain or repaired model, a probe, a zero-shot head or an edit.
        out: A folder that is new, empty or an earlier export. For ONNX, a NAME.onnx or a folder for model.onnx.
        format: "transformers", "timm" or "onnx". If the format does not support the model, the error says which does.
        progress: Whether to show progress.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The files that were written, how closely they match the model, and in `.load_with` the code that opens them.

    Example:
        ```python
        result = vitscope.export("google/vit-base-patch16-224", "exported/", format="timm")
        print(result.output_error, result.load_with)
        ```
    """
    config = ExportConfig(format=format)
    path = export_path(out, config)
    return export_model(_require_exportable(load(model)), path, config, progress, overwrite)


def export_path(out: str | os.PathLike[str], config: ExportConfig) -> Path:
    """Return the folder or file to write, after every check that does not need the model."""
    path = Path(out).expanduser()
    if config.is_file:
        for package in ("onnx", "onnxruntime"):
            require(package, "onnx", "Exporting to ONNX")
        return path if path.suffix == ".onnx" else path / "model.onnx"
    if path.suffix == ".onnx":
        raise InputError(
            f"The {config.format} format writes a folder, but {path} names an ONNX file. "
            "Add --format onnx, or give a folder."
        )
    return path


def _require_exportable(model: Model) -> Model:
    if model.kind == "compact":
        raise InputError(f"{model.name} is a compact model, with its own INT8 export. Use 'vitscope compact export'.")
    if model.kind != "plain":
        raise InputError(
            f"{model.name} is a {model.kind} model, which no export format supports. Use its own save_pretrained."
        )
    return model
