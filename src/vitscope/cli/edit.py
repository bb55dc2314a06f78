from pathlib import Path
from typing import Annotated, Any

import typer

import vitscope
from vitscope.circuits.config import ShortcutsConfig
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.errors import InputError
from vitscope.runs.config import SampleConfig
from vitscope.runs.ownership import check_outputs
from vitscope.runs.progress import say
from vitscope.runs.results import Table
from vitscope.runs.shell import command_line


@loads()
@reads("data")
@o.takes(ShortcutsConfig)
def shortcuts(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    features: o.Features,
    target: Annotated[list[str] | None, typer.Option(help="List only this class. Repeat it for several.")] = None,
    out: o.Out = Path("vitscope-out/shortcuts"),
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """List the features that each class relies on and that may be spurious. To fix a shortcut, prefer 'audit'."""
    result = vitscope.find_shortcuts(features, data, out, model=load_model(context, model), classes=target, **options)
    print_result(result, json, f"Judge the suspects by their pictures in {out / 'shortcuts.html'}")


@loads()
@reads("data")
@o.takes(SampleConfig)
def edit(
    context: typer.Context,
    options: o.Values,
    features: o.Features,
    remove: Annotated[
        list[str] | None, typer.Option(help="The features to remove, as in L9#2371,L8#5, or a text file of their ids.")
    ] = None,
    scale: Annotated[
        list[str] | None,
        typer.Option(
            help="Steer a feature: L9#2371=2 doubles its distance from its baseline. A factor without an id applies "
            "to the features in --remove."
        ),
    ] = None,
    data: Annotated[
        str | None, typer.Option(help="Labelled images on which to compare the accuracy before and after.")
    ] = None,
    refit: Annotated[
        bool, typer.Option("--refit", help="Refit the head on half of --data, and compare on the other half.")
    ] = False,
    cue_only: Annotated[str | None, typer.Option(help="Images that show a class's cue without the class.")] = None,
    target: Annotated[
        str | None, typer.Option(help="The class of that cue. Default: the most common prediction on those images.")
    ] = None,
    out: o.ModelOut = Path("vitscope-out/edit"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Remove or steer features, and save the edited model."""
    from vitscope.api.circuits import feature_ids
    from vitscope.audits.comparison_result import REPORT, write_report
    from vitscope.data.dataset import halves, read_data

    config = SampleConfig(**options)
    removed = [feature for given in remove or () for feature in feature_ids(given)]
    scales = _scales(removed, scale or [])
    if cue_only and not data:
        raise InputError("--cue-only needs real images to compare the cue images with. Give --data too.")
    if refit and not data:
        raise InputError("--refit needs labelled images to fit on. Give --data too.")
    check_outputs(out.expanduser(), [REPORT] if data else [])
    examples = None if data is None else read_data(data, config.limit, config.seed, progress=True)
    cues = None if cue_only is None else read_data(cue_only, config.limit, config.seed, progress=True)
    original = load_model(context, model)
    refit_images, examples = halves(examples, config.seed) if refit and examples else (None, examples)
    edited = vitscope.edit(
        features,
        out=out,
        scale=scales,
        model=original,
        refit=refit_images,
        batch_size=config.batch_size,
        overwrite=overwrite,
    )
    report: dict[str, Any] = {"out": str(out), "scales": scales}
    tables: list[Table | str] = []
    model_flag = command_line("--model", out)
    advice = f"Nothing has checked that the edit helps: give --data for that. The model is {model_flag}"
    if examples:
        comparison = vitscope.compare_models(
            original, edited, examples, out, cue_only=cues, target=target, batch_size=config.batch_size
        )
        report, tables = report | comparison, comparison.view()
        advice = f"Use the model with: {model_flag}"
        if comparison.worsened:
            advice = f"Warning: the edit made a class or group worse. Try 'vitscope audit'. The model is {model_flag}"
            if json:
                say(advice)
        write_report(out.expanduser(), report)
    if json:
        return print_json(report)
    print_view([*tables, f"{len(scales)} features were edited. {advice}"])


def _scales(removed: list[str], given: list[str]) -> dict[str, float]:
    """Return each feature's factor, from the ids in --remove and the values of --scale."""
    scales = dict.fromkeys(removed, 0.0)
    for part in (part for text in given for part in text.split(",")):
        feature, _, factor = part.rpartition("=")
        try:
            scales |= dict.fromkeys([feature] if feature else removed, float(factor))
        except ValueError as error:
            raise InputError(f"--scale is {part!r}. Give a feature and a factor, as in L9#2371=2.") from error
    if not scales:
        raise InputError("No feature was given. Give --remove L9#2371, or --scale L9#2371=2.")
    return scales
