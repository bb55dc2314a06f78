from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_line, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.runs.shell import command_line
from vitscope.transcoders.config import InspectionConfig, TranscoderEvaluationConfig, TranscoderTrainingConfig

app = typer.Typer(
    no_args_is_help=True, help="Replace the MLPs with a cross-layer transcoder, and see which blocks do the work."
)

Folder = Annotated[
    Path, typer.Argument(help="A folder from 'vitscope transcoder train'.", show_default=False, metavar="DIR")
]


@app.command()
@loads()
@reads("data")
@o.takes(TranscoderTrainingConfig)
def train(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    out: o.Out = Path("vitscope-out/transcoder"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    model: o.ModelName = o.DEFAULT_MODEL,
) -> None:
    """Train a cross-layer transcoder on all of the MLPs. Run the same command again to resume."""
    from vitscope.data.dataset import read_data
    from vitscope.transcoders.training_view import training_view

    # Read the data first, so that a mistake in it is reported before the model is loaded.
    examples = read_data(data, options.pop("limit"), options["seed"], split="train", progress=True)
    trained = vitscope.train_transcoder(
        load_model(context, model), examples, out, shared=True, overwrite=overwrite, **options
    )
    if not trained.folder:  # under torchrun, only the process that saved it prints
        return
    if json:
        return print_json({"out": str(out), **trained.summary()})
    print_view([*training_view(trained), f"Transcoder: {out}"])


@app.command()
@loads()
@reads("data")
@o.takes(TranscoderEvaluationConfig)
def evaluate(
    context: typer.Context,
    options: o.Values,
    transcoder: Folder,
    data: o.Data,
    window: Annotated[
        list[str] | None,
        typer.Option(help="The blocks to replace, as in 7-11. It may be repeated. Default: the last five, and all."),
    ] = None,
    controls: Annotated[
        str, typer.Option(help="What to compare with: mean, diagonal, both with a comma between them, or none.")
    ] = ",".join(TranscoderEvaluationConfig.controls),
    diagonal: Annotated[
        Path | None, typer.Option(help="For the diagonal control, a transcoder that was trained with --diagonal.")
    ] = None,
    out: o.Out = Path("vitscope-out/transcoder-report"),
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Measure how well the transcoder replaces the MLPs, and which blocks contribute. Run it again to resume."""
    options |= {"windows": window, "controls": [] if controls == "none" else controls.split(","), "diagonal": diagonal}
    result = vitscope.evaluate_transcoder(transcoder, data, out, model=load_model(context, model), **options)
    print_result(result, json, f"Report: {out / 'report.html'}")


@app.command()
@loads()
@reads("data")
@o.takes(InspectionConfig)
def inspect(
    context: typer.Context,
    options: o.Values,
    transcoder: Folder,
    image: Annotated[str, typer.Argument(help="The image's path or URL.", show_default=False)],
    data: Annotated[str | None, typer.Option(help="Images to search for the most similar ones.")] = None,
    out: o.Out = Path("vitscope-out/transcoder-image"),
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Split one image's final representation among blocks and features, and find similar images."""
    loaded = load_model(context, model)
    result = vitscope.inspect_transcoder(transcoder, image, out, data=data, model=loaded, **options)
    print_result(result, json, f"Page: {out / 'image.html'}")


@app.command()
@loads()
def replace(
    context: typer.Context,
    transcoder: Folder,
    window: Annotated[str | None, typer.Option(help="The blocks to replace, as in 7-11. Default: all.")] = None,
    tokens: Annotated[
        str, typer.Option(help="The tokens on which the MLPs are replaced: class, patches or all.")
    ] = "all",
    out: o.Out = Path("vitscope-out/replacement"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Save a model in which the transcoder replaces some of the MLPs. Pass its folder as --model afterwards."""
    vitscope.replace_mlps(
        transcoder, out, model=load_model(context, model), layers=window, tokens=tokens, overwrite=overwrite
    )
    if json:
        return print_json({"out": str(out)})
    print_line(f"Use the model with: --model {command_line(out)}")
