from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from vitscope.cli import options as o, targets
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_result
from vitscope.cli.reading import reads
from vitscope.runs.processes import is_follower
from vitscope.runs.progress import say


@loads()
@reads("images")
def explain(
    context: typer.Context,
    images: Annotated[
        list[str] | None,
        typer.Argument(help="Images, URLs, folders, tables or shards. With none, a sample photo.", show_default=False),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="An index, a label or part of one, 'A vs B', a CLIP prompt, or words of an answer. "
            "Repeat for a grid. Default: the top class, or the whole answer."
        ),
    ] = None,
    method: Annotated[list[str] | None, typer.Option(help="See 'vitscope methods'. Repeat for a grid.")] = None,
    layer: Annotated[int | None, typer.Option(help="Map the tokens' relevance after this block, from 0.")] = None,
    save_raw: Annotated[bool, typer.Option("--save-raw", help="Also write the arrays, as .npz.")] = False,
    out: Annotated[Path, typer.Option(help="A folder, or for one image a .png file.")] = Path("vitscope-out"),
    json: o.Json = False,
    batch_size: o.BatchSize = 4,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    prompt: o.Prompt = None,
    answer: o.Answer = None,
    tiles: o.Tiles = True,
    max_tokens: o.MaxTokens = 32,
    checkpoint: o.Checkpoint = None,
    features: o.TargetFeatures = None,
    model: o.AnyModel = None,
    check: Annotated[
        bool | None,
        typer.Option(help="Test each map: hide its top tenth, and a random tenth. Default: for a single image."),
    ] = None,
    only: Annotated[
        str | None, typer.Option(help="With labelled data: 'wrong' keeps the mistakes, 'right' the others.")
    ] = None,
    similar_to: targets.SimilarTo = None,
    region: targets.Region = None,
    detection: targets.Detection = None,
) -> None:
    """Draw a heatmap of the pixels that made the model's decision."""
    from vitscope.api.explain import explain_to_folder
    from vitscope.attribution.registry import method_named
    from vitscope.data.dataset import gather
    from vitscope.data.images import SAMPLE
    from vitscope.vlm.question import Question

    methods = [method_named(name) for name in method or ()]
    labels: Sequence[str | None] = target or [None]
    examples = gather(images or [SAMPLE], limit, seed, progress=True)
    gallery = explain_to_folder(
        load_model(context, model),
        examples,
        out,
        [targets.target_of(label, similar_to, region, detection) for label in labels],
        methods or [None],
        layer=layer,
        save_raw=save_raw,
        batch_size=batch_size,
        seed=seed,
        question=Question(prompt, answer, tiles, max_tokens, checkpoint),
        features=features,
        shared=True,
        check=check,
        only=only,
    )
    if is_follower():
        return
    print_result(gallery, json)
    if gallery.left_out:
        say(f"{gallery.left_out} of {len(examples)} predictions are not {only}, and were left out.")
    if gallery.skipped:
        say(f"{len(gallery.skipped)} of {len(examples)} images were skipped.")
        raise typer.Exit(2)
