"""The steps of an export: write it to a staging folder, check it, and move it to its destination."""

from pathlib import Path

from vitscope.data.preprocess import Preprocess
from vitscope.exporters import destination
from vitscope.exporters.base import SourceModel
from vitscope.exporters.checks import BATCH_SIZES
from vitscope.exporters.config import ExportConfig
from vitscope.exporters.export_result import Export
from vitscope.exporters.formats import exporter_for, write_checked
from vitscope.models.model import Model
from vitscope.runs.run import Run


def export_model(model: Model, path: Path, config: ExportConfig, progress: bool, overwrite: bool) -> Export:
    """`path` is the ONNX file, or the folder for the other formats."""
    source = SourceModel.of(model)
    exporter = exporter_for(source, config.format)
    folder = path.parent if config.is_file else path
    if not config.is_file:
        destination.check_not_source(folder, model)
    with Run(folder, "export", progress) as run:
        destination.roll_back(run)
        earlier = destination.earlier_onnx(path) if config.is_file else destination.earlier_in_folder(folder)
        if progress:
            model.announce()
        run.say(f"Writing the {config.format} export, and reading it back to check it.")
        with destination.staging(run) as staged:
            errors = write_checked(source, config.format, exporter, staged / path.name if config.is_file else staged)
            result = Export(
                out=str(path),
                format=config.format,
                architecture=exporter.architecture,
                files=destination.checksums(staged),
                labels=source.labels,
                batch_sizes=list(BATCH_SIZES),
                output_error=errors.outputs,
                pixel_error=errors.pixels,
                photos=source.photos,
                scale=source.scale,
                notes=_notes(source.preprocess, exporter.preprocess),
                load_with=exporter.loader.format(repr(str(path))),
            )
            if not config.is_file:
                result.save(staged)
            destination.move_into(run, staged, earlier, overwrite)
    return result


def _notes(original: Preprocess, exported: Preprocess) -> list[str]:
    margins = [resize - size for resize, size in zip(original.resize, original.size, strict=True)]
    offset_may_be_fractional = original.fit == "cover" or any(margin % 2 for margin in margins)
    if original.round_crop != exported.round_crop and offset_may_be_fractional:
        return ["This library rounds the centre crop's offset differently, so on some photos it shifts by one pixel."]
    return []
