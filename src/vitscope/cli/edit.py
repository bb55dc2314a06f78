from pathlib import Path
from typing import Annotated, Any

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.errors import InputError
from vitscope.runs.progress import say
from vitscope.runs.results import Table


@loads()
@reads("data")
def shortcuts(
    context: typer.Context,
    data: o.Data,
    features: o.Features,
    target: Annotated[list[str] | None, typer.Option(help="Only this class. Repeat for several.")] = None,
    top: Annotated[int, typer.Option(min=1, help="Features to list for each class.")] = 10,
    suggest: Annotated[int, typer.Option(min=1, help="With groups: features to list in remove.txt.")] = 200,
    layers: o.Layers = None,
    out: o.Out = Path("vitscope-out/shortcuts"),
    json: o.Json = False,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    model: o.OwnModel = None,
) -> None:
    """List the features that each class relies on and that look spurious, with pictures for you to judge."""
    result = vitscope.find_shortcuts(
        features,
        data,
        out,
        model=load_model(context, model),
        classes=target,
        top=top,
        suggest=suggest,
        layers=layers,
        limit=limit,
        seed=seed,
    )
    print_result(result, json, f"Judge them by their pictures: {out / 'shortcuts.html'}")


@loads()
@reads("data")
def edit(
    context: typer.Context,
    features: o.Features,
    remove: Annotated[list[str] | None, typer.Option(help="Ids, as in L9#2371,L8#5, or a text file of them.")] = None,
    scale: Annotated[
        list[str] | None,
        typer.Option(help="Steer: L9#2371=2 doubles its distance from baseline. A bare factor applies to --remove's."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="Labelled images, to compare accuracy before and after.")] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="Refit the head on half of --data, and compare on the other half.")
    ] = False,
    cue_only: Annotated[str | None, typer.Option(help="Images that show the cue without the class.")] = None,
    target: Annotated[str | None, typer.Option(help="The cue's class. Default: the one predicted for most.")] = None,
    out: Annotated[Path, typer.Option(help="The folder to write; pass it as --model afterwards.")] = Path(
        "vitscope-out/edit"
    ),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    model: o.OwnModel = None,
) -> None:
    """Switch features off, or steer them, and keep the edited model."""
    from vitscope.api.circuits import feature_ids
    from vitscope.audits.comparison_result import write_report
    from vitscope.data.dataset import halves, read_data

    scales = _scales([feature for given in remove or () for feature in feature_ids(given)], scale or [])
    if cue_only and not data:
        raise InputError("--cue-only needs real images to set them against. Give --data too.")
    if refit and not data:
        raise InputError("--refit needs labelled images to fit on. Give --data too.")
    examples, cues = (
        None if given is None else read_data(given, limit, seed, progress=True) for given in (data, cue_only)
    )
    original = load_model(context, model)
    fitted_on, examples = halves(examples, seed) if refit and examples else (None, examples)
    edited = vitscope.edit(features, (), out, scale=scales, model=original, refit=fitted_on, batch_size=batch_size)
    report: dict[str, Any] = {"out": str(out), "scales": scales}
    tables: list[Table | str] = []
    advice = f"Nothing has checked that this helps: give --data. The model is --model {out}"
    if examples:
        comparison = vitscope.compare_models(
            original, edited, examples, out, cue_only=cues, target=target, batch_size=batch_size
        )
        report, tables = report | comparison, comparison.view()
        advice = f"Use the model with: --model {out}"
        if comparison.worsened:
            advice = f"Warning: it made a class or group worse. Try 'vitscope audit'. The model is --model {out}"
            if json:
                say(advice)
        write_report(out.expanduser(), report)
    if json:
        return print_json(report)
    print_view([*tables, f"{len(scales)} features are changed. {advice}"])


def _scales(removed: list[str], given: list[str]) -> dict[str, float]:
    scales = dict.fromkeys(removed, 0.0)
    for part in (part for text in given for part in text.split(",")):
        feature, _, factor = part.rpartition("=")
        try:
            scales |= dict.fromkeys([feature] if feature else removed, float(factor))
        except ValueError as error:
            raise InputError(f"--scale is {part!r}. Give a feature and a factor, as in L9#2371=2.") from error
    if not scales:
        raise InputError("No feature is named. Give --remove L9#2371, or --scale L9#2371=2.")
    return scales
