from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_result
from vitscope.explanations.config import OccludeConfig


@loads()
@o.takes(OccludeConfig)
def occlude(
    context: typer.Context,
    options: o.Values,
    image: Annotated[str, typer.Argument(help="An image file or a URL.", show_default=False)],
    donor: Annotated[str | None, typer.Option(help="Take the patches from this image instead of hiding them.")] = None,
    target: Annotated[str | None, typer.Option(help="As in 'vitscope explain'. Default: the top class.")] = None,
    method: Annotated[
        str | None, typer.Option(help="The method that ranks patches for --top and --steps. See 'vitscope methods'.")
    ] = None,
    out: o.Out = Path("vitscope-out/occlusion"),
    json: o.Json = False,
    features: o.TargetFeatures = None,
    model: o.AnyModel = None,
) -> None:
    """Hide patches of an image, or take them from a donor image, and see how the scores change."""
    from vitscope.explanations.occlusion import PICTURE

    loaded = load_model(context, model)
    result = vitscope.occlude(loaded, image, target, method, out, donor=donor, features=features, **options)
    print_result(result, json, f"Picture: {out / PICTURE}")
