from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.output import print_result
from vitscope.cli.reading import reads

Weights = Annotated[
    str | None, typer.Option(help="Your own state dict or checkpoint for that architecture.", rich_help_panel="Models")
]
Labels = Annotated[
    str | None,
    typer.Option(help="Its class names: cat,dog or a file. For CLIP, the zero-shot classes.", rich_help_panel="Models"),
]


@reads("data")
def compare(
    a: Annotated[str, typer.Argument(help=f"The first model. {o.MODEL_HELP}", show_default=False)],
    b: Annotated[str, typer.Argument(help="The second model.", show_default=False)],
    data: o.Data,
    out: o.Out = Path("vitscope-out/compare"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    weights_a: Weights = None,
    weights_b: Weights = None,
    labels_a: Labels = None,
    labels_b: Labels = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 or mps.", rich_help_panel="Models")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.", rich_help_panel="Models")] = None,
) -> None:
    """Say which of two classifiers is better, on which classes and groups, and show the images where they differ."""
    from vitscope.audits.comparison_result import PAGE
    from vitscope.data.dataset import read_data

    examples = read_data(data, limit, seed, progress=True)
    before = vitscope.load(a, weights=weights_a, labels=labels_a, device=device, dtype=dtype)
    after = vitscope.load(b, weights=weights_b, labels=labels_b, device=device, dtype=dtype)
    result = vitscope.compare(before, after, examples, out, batch_size=batch_size)
    print_result(result, json, f"Report: {out / PAGE}")
