from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_line, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.compact.recipe import CONDITIONS, DEFAULT, PAPER, SEEDS
from vitscope.errors import InputError
from vitscope.runs.progress import say

app = typer.Typer(no_args_is_help=True, help="Train a tiny classifier that shows its evidence, and ship it as INT8.")

Folder = Annotated[
    Path, typer.Argument(help="A folder from 'vitscope compact train'.", show_default=False, metavar="DIR")
]
Graph = Annotated[
    Path, typer.Argument(help="A file from 'vitscope compact export'.", show_default=False, metavar="ONNX")
]
Shots = Annotated[int, typer.Option(min=1, help="Training images for each class.")]
Epochs = Annotated[int | None, typer.Option(min=1, help=f"Default: {DEFAULT.epochs}, or {PAPER.epochs} with --paper.")]
Paper = Annotated[bool, typer.Option("--paper", help="Use the published protocol, and not our defaults.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help=f"Images for each step. Default: {DEFAULT.batch_size}.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Score on a random sample of this many test images.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 or mps. By default the fastest present.")]


@app.command()
@loads(without="device")
@reads("data")
def train(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help="A MedMNIST .npz, class folders or a table.", show_default=False)],
    shots: Shots = 50,
    condition: Annotated[str, typer.Option(help="baseline, adam, sum or raso.")] = "raso",
    epochs: Epochs = None,
    paper: Paper = False,
    out: o.Out = Path("vitscope-out/compact"),
    json: o.Json = False,
    batch_size: BatchSize = None,
    limit: Limit = None,
    seed: Annotated[int, typer.Option(min=0, help="For the choice of images and the weights.")] = SEEDS[0],
    device: Device = None,
    teacher: Annotated[str | None, o.of_model("A classifier to distil. The other Model options are for it.")] = None,
    unlabelled: Annotated[str | None, typer.Option(help="Further images for the teacher to label.")] = None,
) -> None:
    """Train qZACH-ViT on a few images of each class. A run that is stopped resumes."""
    from vitscope.compact.training_result import training_view

    compact = vitscope.train_compact(
        data,
        out,
        shots=shots,
        condition=condition,
        epochs=epochs,
        paper=paper,
        batch_size=batch_size,
        limit=limit,
        seed=seed,
        device=device,
        teacher=load_model(context, teacher) if teacher else None,
        unlabelled=unlabelled,
    )
    if json:
        return print_json({"out": str(out), "labels": compact.classes.labels, **compact.details})
    print_view(training_view(compact, out))


@app.command()
def export(
    folder: Folder,
    signed: Annotated[bool, typer.Option("--signed", help="The paper's s8×s8: the same integers, and slower.")] = False,
    adaptive: Annotated[
        bool,
        typer.Option("--adaptive", help="For a --paper model: the faster u8×s8, on processors where that is exact."),
    ] = False,
    out: Annotated[Path | None, typer.Option(help="A .onnx file or a folder. Default: model.onnx in DIR.")] = None,
    json: o.Json = False,
) -> None:
    """Write the model as an ONNX graph with 16 integer products."""
    path = vitscope.export_compact(folder, out or folder, signed=signed, adaptive=adaptive)
    size = path.stat().st_size
    print_json({"out": str(path), "bytes": size}) if json else print_line(f"{path}: {size / 1000:.0f} kB")


@app.command()
@reads("data")
def verify(
    folder: Folder,
    graph: Graph,
    data: o.Data,
    at_least: Annotated[list[str] | None, typer.Option(help="Change a limit, as in agreement=0.99. Repeat it.")] = None,
    out: Annotated[Path | None, typer.Option(help="A folder to write verify.json to.")] = None,
    json: o.Json = False,
    batch_size: o.BatchSize = 4,
    limit: o.Limit = None,
    seed: o.Seed = 0,
) -> None:
    """Check that the exported file decides and explains as the trained model does. Exits with 1 if it falls short."""
    try:
        limits = {name: float(value) for name, value in (text.split("=") for text in o.names(at_least) or ())}
    except ValueError as error:
        raise InputError("--at-least needs a name and a number, as in agreement=0.99. Correct it.") from error
    result = vitscope.verify_compact(
        folder, graph, data, out, limits=limits, batch_size=batch_size, limit=limit, seed=seed
    )
    print_result(result, json)
    if result.failed:
        say(f"The exported model falls short on: {', '.join(result.failed)}.")
        raise typer.Exit(1)


@app.command()
@reads("images")
def predict(
    graph: Graph,
    images: Annotated[list[str], typer.Argument(help="Images, URLs, folders or tables.", show_default=False)],
    out: Annotated[Path, typer.Option(help="A folder, or for one image a .png file.")] = Path("vitscope-out/predict"),
    json: o.Json = False,
) -> None:
    """Give each image's label and draw its evidence, from the exported file alone."""
    from vitscope.compact.prediction import Prediction

    results = vitscope.predict_compact(graph, images, out)
    predictions = [row for row in results if isinstance(row, Prediction)]
    if json:
        print_json(results)
    else:
        print_view(f"{row.image}: {row.label} ({row.probability:.1%}) -> {row.picture}" for row in predictions)
    if len(predictions) < len(results):
        raise typer.Exit(2)


@app.command()
@reads("data")
def study(
    data: Annotated[
        list[str], typer.Argument(help="MedMNIST .npz files, class folders or tables.", show_default=False)
    ],
    seeds: Annotated[str, typer.Option(help="With commas between them.")] = ",".join(map(str, SEEDS)),
    condition: Annotated[list[str] | None, typer.Option(help="Only these. Default: all four.")] = None,
    shots: Shots = 50,
    epochs: Epochs = None,
    paper: Paper = False,
    maps: Annotated[int, typer.Option(min=0, help="Test images a run on which heatmaps are scored.")] = 16,
    method: Annotated[list[str] | None, typer.Option(help="Post-hoc methods to set beside the evidence.")] = None,
    out: o.Out = Path("vitscope-out/study"),
    json: o.Json = False,
    batch_size: BatchSize = None,
    limit: Limit = None,
    device: Device = None,
) -> None:
    """Compare the four conditions over seeds, with paired tests. A study that is stopped resumes."""
    from vitscope.compact.study import POST_HOC

    result = vitscope.study_compact(
        data,
        out,
        seeds=o.numbers("--seeds", seeds) or (),
        conditions=o.names(condition) or list(CONDITIONS),
        shots=shots,
        epochs=epochs,
        paper=paper,
        maps=maps,
        methods=o.names(method) or POST_HOC,
        batch_size=batch_size,
        limit=limit,
        device=device,
        shared=True,
    )
    print_result(result, json, f"Report: {out / 'report.html'}")
