from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_result
from vitscope.cli.reading import reads
from vitscope.evaluation.config import DiagnoseConfig


@loads()
@reads("data")
@o.takes(DiagnoseConfig)
def diagnose(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    target: Annotated[str | None, typer.Option(help="One target for all images. Default: the top class.")] = None,
    out: o.Out = Path("vitscope-out/diagnose"),
    json: o.Json = False,
    model: Annotated[
        list[str] | None, typer.Option(help=f"{o.MODEL_HELP} Repeat it to compare models.", rich_help_panel="Model")
    ] = None,
) -> None:
    """Measure how much the terms of each residual addition cancel, and how much that amplifies LRP's relevance."""
    from vitscope.data.dataset import read_data

    # Read before the models load, so that bad data is reported at once.
    examples = read_data(data, options.pop("limit"), options["seed"], progress=True)
    models = [load_model(context, name, labels=None) for name in model or [o.DEFAULT_MODEL]]
    # With several models, --labels goes only to the zero-shot models.
    labels = context.params["labels"]
    models = [vitscope.load(each, labels=labels if each.text or len(models) == 1 else None) for each in models]
    result = vitscope.diagnose(models, examples, target=target, out=out, **options)
    print_result(result, json, f"Saved the plots and the JSON in {out}")
