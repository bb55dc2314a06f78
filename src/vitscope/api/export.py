"""`export`: a model as files that transformers, timm or an ONNX runtime opens without vitscope."""

import os
from pathlib import Path

from vitscope.api.models import ModelLike, load
from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError, check_choice
from vitscope.exporters import destination
from vitscope.exporters.base import Source
from vitscope.exporters.checks import BATCH_SIZES
from vitscope.exporters.export_result import Export
from vitscope.exporters.formats import FORMATS, exporter_for, write_checked
from vitscope.extras import require
from vitscope.models.model import Model
from vitscope.runs.run import Run


def export(
    model: ModelLike, out: str | os.PathLike[str], format: str = "transformers", *, progress: bool = True
) -> Export:
    """Write a model with its labels and preprocessing, in float32, for use without vitscope.

    The export is read back with its own library. It reaches `out` only if it gives the model's outputs at two batch
    sizes, and the model's pixels on a photo.

    model:     anything that `load` takes: a plain or repaired model, a probe, a zero-shot head or an edit.
    out:       a folder that is new, empty or an earlier export. For ONNX, a NAME.onnx or a folder for model.onnx.
    format:    "transformers", "timm" or "onnx". If it cannot hold the model, the error says which can.
    progress:  whether to show progress.
    """
    path = export_path(out, format)
    loaded = _exportable(load(model))
    source = Source.of(loaded)
    exporter = exporter_for(source, format)
    is_file = format == "onnx"
    folder = path.parent if is_file else path
    if not is_file:
        destination.check_not_source(folder, loaded)
    with Run(folder, "export", progress) as run:
        earlier = destination.earlier_onnx(path) if is_file else destination.earlier_in_folder(folder)
        if progress:
            loaded.announce()
        run.say(f"Writing for {format}, and reading it back.")
        with destination.staging(run) as staged:
            errors = write_checked(source, format, exporter, staged / path.name if is_file else staged)
            result = Export(
                out=str(path),
                format=format,
                architecture=exporter.architecture,
                files=destination.checksums(staged),
                labels=source.labels,
                batch_sizes=list(BATCH_SIZES),
                output_error=errors.outputs,
                pixel_error=errors.pixels,
                notes=_notes(source.preprocess, exporter.preprocess),
                load_with=exporter.loader.format(repr(str(path))),
            )
            if not is_file:
                result.save(staged)
            destination.move_into(folder, staged, earlier)
    return result


def export_path(out: str | os.PathLike[str], format: str) -> Path:
    """The folder or the file to write. It checks all that can be checked without the model."""
    check_choice("format", format, FORMATS)
    path = Path(out).expanduser()
    if format != "onnx":
        if path.suffix == ".onnx":
            raise InputError(
                f"The {format} format is a folder, and {path} is not. Add --format onnx, or give a folder."
            )
        return path
    for package in ("onnx", "onnxruntime"):
        require(package, "onnx", "Exporting to ONNX")
    return path if path.suffix == ".onnx" else path / "model.onnx"


def _exportable(model: Model) -> Model:
    if model.kind == "compact":
        raise InputError(f"{model.name} is a compact model, which has an INT8 export. Use 'vitscope compact export'.")
    if model.kind != "plain":
        raise InputError(f"{model.name} is a {model.kind} model, which no format here holds. Use its save_pretrained.")
    return model


def _notes(ours: Preprocess, theirs: Preprocess) -> list[str]:
    margins = [resize - size for resize, size in zip(ours.resize, ours.size, strict=True)]
    if ours.round_crop != theirs.round_crop and (ours.fit == "cover" or any(margin % 2 for margin in margins)):
        return ["This library rounds the centre crop's offset the other way, so on some photos it lies a pixel over."]
    return []
