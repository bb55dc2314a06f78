from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from vitscope.cli import options as o, targets
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_result
from vitscope.cli.reading import reads
from vitscope.explanations.config import GPU_BATCH, GalleryConfig
from vitscope.runs.processes import is_follower
from vitscope.runs.progress import say


@loads()
@reads("images")
@o.takes(GalleryConfig)
def explain(
    context: typer.Context,
    options: o.Values,
    images: Annotated[
        list[str] | None,
        typer.Argument(help="Images, URLs, folders, tables or shards. Default: a sample photo.", show_default=False),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="What to explain: a class index, a label or part of one, 'A vs B', a CLIP prompt, or words of an "
            "answer. Repeat it for a row each. Default: the top class, or the whole answer."
        ),
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="A name from 'vitscope methods'. Repeat it for a column each.")
    ] = None,
    out: Annotated[Path, typer.Option(help="A folder, or for one image a .png file.")] = Path("vitscope-out"),
    json: o.Json = False,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"The number of images in each pass through the model. Default: {GalleryConfig.batch_size}, or up to "
            f"{GPU_BATCH} on a GPU that has room for them.",
        ),
    ] = None,
    features: o.TargetFeatures = None,
    model: o.AnyModel = None,
    similar_to: targets.SimilarTo = None,
    region: targets.Region = None,
    detection: targets.Detection = None,
) -> None:
    """Draw a heatmap of the pixels that led to the model's prediction."""
    from vitscope.api.explain import explain_to_folder
    from vitscope.attribution.registry import method_named
    from vitscope.data.dataset import gather
    from vitscope.data.images import SAMPLE
    from vitscope.models.batch_size import spare_images

    config = GalleryConfig(**options)
    methods = [method_named(name) for name in method or ()]
    labels: Sequence[str | None] = target or [None]
    examples = gather(images or [SAMPLE], config.limit, config.seed, progress=True)
    loaded = load_model(context, model)
    batch_size = batch_size or min(max(spare_images(loaded), config.batch_size), GPU_BATCH)
    gallery = explain_to_folder(
        loaded,
        examples,
        out,
        replace(config, batch_size=batch_size),
        targets=[targets.target_of(label, similar_to, region, detection) for label in labels],
        methods=methods or [None],
        features=features,
        shared=True,
    )
    if is_follower():
        return
    print_result(gallery, json)
    if gallery.left_out:
        say(f"--only {config.only} left out {gallery.left_out} of {len(examples)} images.")
    if gallery.skipped:
        say(f"{len(gallery.skipped)} of {len(examples)} images were skipped.")
        raise typer.Exit(2)
