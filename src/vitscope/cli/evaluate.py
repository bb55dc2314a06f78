from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.cli import options as o, targets
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_result
from vitscope.cli.reading import reads
from vitscope.evaluation.config import EvaluateConfig
from vitscope.runs.ownership import OUTPUTS, check_outputs

METRIC_HELP = (
    "ground-truth, srg, localisation, class-switch, saco, deletion, insertion, sufficiency, stability, randomisation, "
    "funnybirds or all. Repeat it for several. Default: srg, and the metrics that the mask and clean columns allow."
)


@loads()
@reads("data")
@o.takes(EvaluateConfig)
def evaluate(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    method: Annotated[
        list[str] | None, typer.Option(help="A name from 'vitscope methods', or 'all'. Repeat it for several.")
    ] = None,
    metric: Annotated[list[str] | None, typer.Option(help=METRIC_HELP)] = None,
    target: Annotated[
        str | None,
        typer.Option(help="One target for all images, or 'top'. Default: each image's label, or else its top class."),
    ] = None,
    out: o.Out = Path("vitscope-out/evaluate"),
    json: o.Json = False,
    features: o.TargetFeatures = None,
    model: o.AnyModel = None,
    similar_to: targets.SimilarTo = None,
    region: targets.Region = None,
    detection: targets.Detection = None,
) -> None:
    """Rank heatmap methods on your model and images. A run that is stopped resumes."""
    from vitscope.data.dataset import read_data

    methods, metrics = o.names(method), o.names(metric)
    # Read before the model loads, so that bad data is reported at once.
    check_outputs(out.expanduser(), OUTPUTS["evaluate"], data)
    examples = read_data(data, options.pop("limit"), options["seed"], progress=True)
    result = vitscope.evaluate(
        load_model(context, model),
        examples,
        methods,
        metrics,
        target=targets.target_of(target, similar_to, region, detection),
        out=out,
        features=features,
        shared=True,
        **options,
    )
    print_result(result, json, f"Report: {out / 'report.html'}  Scores: {out / 'scores.csv'}")
