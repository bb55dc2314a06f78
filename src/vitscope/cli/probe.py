from pathlib import Path

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_view
from vitscope.cli.reading import reads
from vitscope.probes.config import ProbeConfig
from vitscope.runs.shell import command_line


@loads(without="labels")
@reads("data")
@o.takes(ProbeConfig)
def probe(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    model: o.ModelName,
    out: o.ModelOut = Path("vitscope-out/probe"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Fit a linear head on a backbone, so that it makes predictions that can be explained."""
    from vitscope.data.dataset import read_data

    examples = read_data(data, options.pop("limit"), options["seed"], split="train", progress=True)
    options["multi_label"] |= bool(context.params.get("sigmoid"))
    fitted = vitscope.fit_probe(load_model(context, model, sigmoid=None), examples, out, overwrite=overwrite, **options)
    if json:
        return print_json({"out": str(out), "labels": fitted.model.labels, **fitted})
    print_view([*fitted.view(), f"Use it with: --model {command_line(out)}"])
