from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_line, print_result, print_view
from vitscope.cli.reading import reads

app = typer.Typer(
    no_args_is_help=True, help="Replace the MLPs with a cross-layer transcoder, and see which layers do the work."
)

Folder = Annotated[
    Path, typer.Argument(help="A folder from 'vitscope transcoder train'.", show_default=False, metavar="DIR")
]
Tokens = Annotated[str, typer.Option(help="class, patches or all.")]


@app.command()
@loads()
@reads("data")
def train(
    context: typer.Context,
    data: o.Data,
    activation: Annotated[str, typer.Option(help="relu-topk, abs-topk or jumprelu.")] = "relu-topk",
    features: Annotated[int | None, typer.Option(min=1, help="For each layer. Default: eight times the width.")] = None,
    k: Annotated[
        int | None, typer.Option(min=1, help="Active on a token. Default: a third of the width, up to 128.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Of 1,024 tokens. Default: 1.5 passes over the data.")
    ] = None,
    class_weight: Annotated[int, typer.Option(min=1, help="Train on the class token this many times as often.")] = 8,
    diagonal: Annotated[bool, typer.Option("--diagonal", help="No decoder crosses layers: a control.")] = False,
    from_neurons: Annotated[bool, typer.Option(help="Start up to half of the features from the MLP's neurons.")] = True,
    stream: o.Stream = False,
    keep_activations: o.KeepActivations = False,
    out: o.Out = Path("vitscope-out/transcoder"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    model: o.ModelName = o.DEFAULT_MODEL,
) -> None:
    """Train a cross-layer transcoder on all of the MLPs. A run that is stopped resumes."""
    from vitscope.data.dataset import read_data
    from vitscope.transcoders.evaluation_result import training_view

    examples = read_data(data, limit, seed, split="train", progress=True)
    trained = vitscope.train_transcoder(
        load_model(context, model),
        examples,
        out,
        activation=activation,
        features=features,
        k=k,
        steps=steps,
        class_weight=class_weight,
        diagonal=diagonal,
        from_neurons=from_neurons,
        stream=stream,
        keep_activations=keep_activations,
        batch_size=batch_size,
        seed=seed,
        shared=True,
    )
    if not trained.folder:  # under torchrun, only one process saves and speaks
        return
    if json:
        return print_json({"out": str(out), **trained.summary()})
    print_view([*training_view(trained), f"Transcoder: {out}"])


@app.command()
@loads()
@reads("data")
def evaluate(
    context: typer.Context,
    transcoder: Folder,
    data: o.Data,
    window: Annotated[
        list[str] | None,
        typer.Option(help="Blocks to replace, as in 7-11. Repeat it. Default: the last five, and all."),
    ] = None,
    tokens: Annotated[list[str] | None, typer.Option(help="class, patches or all. Repeat it. Default: each.")] = None,
    controls: Annotated[str, typer.Option(help="mean, diagonal, both with a comma, or none.")] = "mean,diagonal",
    diagonal: Annotated[
        Path | None, typer.Option(help="For that control, a transcoder trained with --diagonal.")
    ] = None,
    out: o.Out = Path("vitscope-out/transcoder-report"),
    json: o.Json = False,
    batch_size: o.BatchSize = 4,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    model: o.OwnModel = None,
) -> None:
    """Score the fit and the replacement models, and show which layers do the work. A run that is stopped resumes."""
    result = vitscope.evaluate_transcoder(
        transcoder,
        data,
        out,
        model=load_model(context, model),
        windows=window,
        tokens=o.names(tokens),
        controls=[] if controls == "none" else controls.split(","),
        diagonal=diagonal,
        batch_size=batch_size,
        limit=limit,
        seed=seed,
    )
    print_result(result, json, f"Report: {out / 'report.html'}")


@app.command()
@loads()
@reads("data")
def inspect(
    context: typer.Context,
    transcoder: Folder,
    image: Annotated[str, typer.Argument(help="A path or a URL.", show_default=False)],
    data: Annotated[str | None, typer.Option(help="Images among which to find the nearest.")] = None,
    tokens: Annotated[str, typer.Option(help="Whose codes are compared: class, patches or all.")] = "all",
    top: Annotated[int, typer.Option(min=1, help="Features to list.")] = 20,
    neighbours: Annotated[int, typer.Option(min=1, help="Nearest images for each layer.")] = 5,
    out: o.Out = Path("vitscope-out/transcoder-image"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: Annotated[int, typer.Option(min=1, help="Use a random sample of this many images.")] = 500,
    seed: o.Seed = 0,
    model: o.OwnModel = None,
) -> None:
    """Each layer's and feature's share of one image's final representation, and its nearest images."""
    result = vitscope.inspect_transcoder(
        transcoder,
        image,
        out,
        data=data,
        model=load_model(context, model),
        tokens=tokens,
        top=top,
        neighbours=neighbours,
        batch_size=batch_size,
        limit=limit,
        seed=seed,
    )
    print_result(result, json, f"Page: {out / 'image.html'}")


@app.command()
@loads()
def replace(
    context: typer.Context,
    transcoder: Folder,
    window: Annotated[str | None, typer.Option(help="Blocks to replace, as in 7-11. Default: all.")] = None,
    tokens: Tokens = "all",
    out: o.Out = Path("vitscope-out/replacement"),
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Keep a model that runs on the transcoder, to pass as --model."""
    vitscope.replace_mlps(transcoder, out, model=load_model(context, model), layers=window, tokens=tokens)
    print_json({"out": str(out)}) if json else print_line(f"Use the model with: --model {out}")
