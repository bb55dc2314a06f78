from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_line, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.compact.config import CompactExportConfig, CompactTrainingConfig, StudyConfig, VerificationConfig
from vitscope.data.comma_lists import parse_numbers
from vitscope.errors import InputError
from vitscope.runs.progress import say

app = typer.Typer(no_args_is_help=True, help="Train a tiny classifier that shows its evidence, and export it as INT8.")

Folder = Annotated[
    Path, typer.Argument(help="A folder from 'vitscope compact train'.", show_default=False, metavar="DIR")
]
Graph = Annotated[
    Path, typer.Argument(help="A file from 'vitscope compact export'.", show_default=False, metavar="ONNX")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 or mps. By default the fastest available.")]
DEFAULT_SEEDS = ",".join(map(str, StudyConfig.seeds))


@app.command()
@loads(without="device")
@reads("data")
@o.takes(CompactTrainingConfig)
def train(
    context: typer.Context,
    options: o.Values,
    data: Annotated[str, typer.Argument(help="A MedMNIST .npz, class folders or a table.", show_default=False)],
    out: o.Out = Path("vitscope-out/compact"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    device: Device = None,
    teacher: Annotated[str | None, o.of_model("A classifier to distil. The other Model options apply to it.")] = None,
    unlabelled: Annotated[str | None, typer.Option(help="More images for the teacher to label.")] = None,
) -> None:
    """Train qZACH-ViT on a few images per class. A run that is stopped resumes."""
    from vitscope.compact.training_report import training_view

    model = load_model(context, teacher) if teacher else None
    compact = vitscope.train_compact(
        data, out, device=device, teacher=model, unlabelled=unlabelled, overwrite=overwrite, **options
    )
    if json:
        return print_json({"out": str(out), "labels": compact.classes.labels, **compact.details})
    print_view(training_view(compact, out))


@app.command()
@o.takes(CompactExportConfig)
def export(
    options: o.Values,
    folder: Folder,
    out: Annotated[Path | None, typer.Option(help="A .onnx file or a folder. Default: model.onnx in DIR.")] = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write the model as an INT8 ONNX file."""
    from vitscope.data.images import UPRIGHT_ON_WHITE
    from vitscope.data.levels import NOT_IN_EXPORTS

    path = vitscope.export_compact(folder, out or folder, overwrite=overwrite, **options)
    size = path.stat().st_size
    if json:
        return print_json({"out": str(path), "bytes": size})
    print_line(f"{path}: {size / 1000:.0f} kB")
    print_line(UPRIGHT_ON_WHITE)
    print_line(NOT_IN_EXPORTS)


@app.command()
@reads("data")
@o.takes(VerificationConfig)
def verify(
    options: o.Values,
    folder: Folder,
    graph: Graph,
    data: o.Data,
    at_least: Annotated[
        list[str] | None, typer.Option(help="Change the limit of a check, as in agreement=0.99. May be repeated.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A folder to write verify.json to.")] = None,
    json: o.Json = False,
) -> None:
    """Check that the exported file gives the trained model's predictions and evidence. Exits with 1 if not."""
    result = vitscope.verify_compact(folder, graph, data, out, limits=_parse_limits(at_least), **options)
    print_result(result, json)
    if result.failed:
        say(f"The exported file failed these checks: {', '.join(result.failed)}.")
        raise typer.Exit(1)


def _parse_limits(at_least: list[str] | None) -> dict[str, float]:
    pairs = [text.split("=") for text in o.names(at_least) or ()]
    try:
        return {name: float(value) for name, value in pairs}
    except ValueError as error:
        raise InputError("--at-least needs a name and a number. Write it as in agreement=0.99.") from error


@app.command()
@reads("images")
def predict(
    graph: Graph,
    images: Annotated[list[str], typer.Argument(help="Images, URLs, folders or tables.", show_default=False)],
    out: Annotated[Path, typer.Option(help="A folder, or a .png file for one image.")] = Path("vitscope-out/predict"),
    json: o.Json = False,
) -> None:
    """Predict each image's class and draw its evidence, using only the exported file."""
    from vitscope.compact.prediction_result import Prediction

    results = vitscope.predict_compact(graph, images, out)
    predictions = [row for row in results if isinstance(row, Prediction)]
    if json:
        print_json(results)
    else:
        print_view(line for prediction in predictions for line in prediction.view())
    if len(predictions) < len(results):
        raise typer.Exit(2)


@app.command()
@reads("data")
@o.takes(StudyConfig)
def study(
    options: o.Values,
    data: Annotated[
        list[str], typer.Argument(help="MedMNIST .npz files, class folders or tables.", show_default=False)
    ],
    seeds: Annotated[str, typer.Option(help="The seeds, with commas between them.")] = DEFAULT_SEEDS,
    condition: Annotated[
        list[str] | None, typer.Option(help="Train only this condition. May be repeated. Default: all four.")
    ] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="A post-hoc heatmap method to compare with the evidence. May be repeated.")
    ] = None,
    out: o.Out = Path("vitscope-out/study"),
    json: o.Json = False,
    device: Device = None,
) -> None:
    """Compare the four training conditions over several seeds, with paired tests. A study that is stopped resumes."""
    result = vitscope.study_compact(
        data,
        out,
        seeds=parse_numbers("--seeds", seeds),
        conditions=o.names(condition) or StudyConfig.conditions,
        methods=o.names(method) or StudyConfig.methods,
        device=device,
        shared=True,
        **options,
    )
    print_result(result, json, f"Report: {out / 'report.html'}")
