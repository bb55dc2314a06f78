from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_table, print_view
from vitscope.runs.files import make_folder, write_json
from vitscope.runs.saving import saving


@loads(without="labels")
def methods(
    context: typer.Context,
    out: Annotated[Path | None, typer.Option(help="A folder to write methods.json to.")] = None,
    json: o.Json = False,
    model: Annotated[str | None, typer.Option(help=o.MODEL_HELP, rich_help_panel="Model")] = None,
) -> None:
    """List the heatmap methods, and which of them apply to a model."""
    loaded = load_model(context, model) if model else None
    listed = vitscope.methods(loaded)
    if out:
        with saving():
            write_json(make_folder(out) / "methods.json", listed)
    if json:
        return print_json(listed)
    if loaded:
        from vitscope.models.description import describe

        print_view(describe(loaded))
    rows = []
    for method in listed:
        name = f"{method.name} (default)" if method.default else method.name
        rows.append([name, f"Does not apply: {method.why_not}" if method.why_not else method.summary])
    print_table(["method", "what it is"], rows)
