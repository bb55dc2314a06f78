from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_result


@loads()
def occlude(
    context: typer.Context,
    image: Annotated[str, typer.Argument(help="An image or a URL.", show_default=False)],
    patches: Annotated[str | None, typer.Option(help="The patches to hide, row by row from 0: 3-7,12.")] = None,
    top: Annotated[int | None, typer.Option(min=0, help="Or hide this many of the map's top patches.")] = None,
    donor: Annotated[str | None, typer.Option(help="Take the patches from this image, and do not hide them.")] = None,
    steps: Annotated[int | None, typer.Option(min=2, help="Trace the score as more is hidden, in these steps.")] = None,
    target: Annotated[str | None, typer.Option(help="As in 'vitscope explain'. Default: the top class.")] = None,
    method: Annotated[str | None, typer.Option(help="The map for --top and --steps. See 'vitscope methods'.")] = None,
    out: o.Out = Path("vitscope-out/occlusion"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    seed: o.Seed = 0,
    prompt: o.Prompt = None,
    answer: o.Answer = None,
    tiles: o.Tiles = True,
    max_tokens: o.MaxTokens = 32,
    features: o.TargetFeatures = None,
    model: o.AnyModel = None,
) -> None:
    """Hide patches of an image, or take them from another, and see how the scores change."""
    from vitscope.explanations.occlusion import PICTURE

    result = vitscope.occlude(
        load_model(context, model),
        image,
        target,
        method,
        out,
        patches=patches,
        top=top,
        donor=donor,
        steps=steps,
        features=features,
        prompt=prompt,
        answer=answer,
        tiles=tiles,
        max_tokens=max_tokens,
        batch_size=batch_size,
        seed=seed,
    )
    print_result(result, json, f"Picture: {out / PICTURE}")
