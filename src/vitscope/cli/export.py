from pathlib import Path
from typing import Annotated

import typer

from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_result
from vitscope.exporters.config import ExportConfig


@loads()
@o.takes(ExportConfig)
def export(
    context: typer.Context,
    options: o.Values,
    model: Annotated[str, typer.Argument(help=o.MODEL_HELP, show_default=False)],
    out: Annotated[Path, typer.Option(help="A new folder, or NAME.onnx for ONNX.")] = Path("vitscope-out/export"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write a model with its labels and preprocessing, for use without vitscope, and check the files."""
    from vitscope.api.export import export, export_path

    export_path(out, ExportConfig(**options))  # a mistake is reported before the model is loaded
    print_result(export(load_model(context, model), out, overwrite=overwrite, **options), json)
