from pathlib import Path
from typing import Annotated

import typer

from vitscope.cli import options as o
from vitscope.cli.output import print_json, print_line


def sample_data(
    count: Annotated[int, typer.Option(min=1, max=2000, help="Training images for each class.")] = 24,
    out: o.Out = Path("vitscope-out/sample-data"),
    json: o.Json = False,
    seed: Annotated[int, typer.Option(min=0, help="Another seed draws other images.")] = 0,
) -> None:
    """Draw a small labelled set with a planted shortcut, for the tutorial."""
    from vitscope.api.sample_data import sample_data

    tables = sample_data(out, count=count, seed=seed)
    print_json(tables) if json else print_line(
        f"In training, the sticker gives away the class: {' '.join(tables.values())}"
    )
