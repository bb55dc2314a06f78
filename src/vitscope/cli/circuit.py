from pathlib import Path
from typing import Annotated

import typer

import vitscope
from vitscope.circuits.config import METHODS, CircuitConfig, CircuitEvalConfig
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.data.comma_lists import parse_names, parse_numbers
from vitscope.runs.ownership import OUTPUTS, check_outputs

MAX_EXAMPLE_IMAGES = 2000  # of --data
DEFAULT_SIZES = ",".join(map(str, CircuitEvalConfig.sizes))
Target = Annotated[
    str | None,
    typer.Option(help="What to explain: a class, a prompt, or a feature such as L3#12. Default: the top class."),
]


@loads()
@reads("data", "images")
@o.takes(CircuitConfig)
def circuit(
    context: typer.Context,
    options: o.Values,
    images: Annotated[
        list[str], typer.Argument(help="An image, or up to 100 for the circuit that they share.", show_default=False)
    ],
    features: Annotated[
        Path, typer.Option(help="A folder from 'vitscope features train' or 'transcoder train'.", show_default=False)
    ],
    target: Target = None,
    data: Annotated[
        str | None, typer.Option(help="Images in which to find each node's examples. Default: the last ones found.")
    ] = None,
    method: Annotated[
        str | None, typer.Option(help="The attribution method for each node's heatmap. Default: show where it fires.")
    ] = None,
    name_with: Annotated[
        str | None, typer.Option(help="A CLIP or SigLIP model that names the concepts from their examples.")
    ] = None,
    out: o.Out = Path("vitscope-out/circuit"),
    json: o.Json = False,
    batch_size: Annotated[
        int, typer.Option(min=1, help="The number of images, or of nodes, in each pass through the model.")
    ] = 5,
    limit: Annotated[int | None, typer.Option(min=1, help="Use a random sample of this many images.")] = None,
    model: o.OwnModel = None,
) -> None:
    """Trace a prediction back to the features that led to it, block by block."""
    from vitscope.attribution.registry import method_named
    from vitscope.data.dataset import gather, read_data

    check_outputs(out.expanduser(), OUTPUTS["circuit"], images)  # before the search, which `save` follows
    heatmap_method = method_named(method) if method else None
    examples = None if data is None else read_data(data, MAX_EXAMPLE_IMAGES, options["seed"], progress=True)
    explained = gather(images, limit, options["seed"], progress=True)
    loaded = load_model(context, model)
    result = vitscope.circuit(features, explained, target, model=loaded, name_with=name_with, **options)
    page = result.save(out, data=examples, method=heatmap_method, batch_size=batch_size)
    if json:
        return print_json({"page": str(page), **result})
    print_view([*result.view(), f"The circuit for {result.target}: {page}"])


@loads()
@reads("data")
@o.takes(CircuitEvalConfig)
def circuit_eval(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    features: o.Features,
    target: Target = None,
    method: Annotated[
        list[str] | None,
        typer.Option(
            help=f"How to find the circuits: {', '.join(METHODS)}. Repeat it for several.",
            show_default=", ".join(CircuitEvalConfig.methods),
        ),
    ] = None,
    sizes: Annotated[str, typer.Option(help="The circuit sizes, in nodes per block.")] = DEFAULT_SIZES,
    out: o.Out = Path("vitscope-out/circuit-eval"),
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Score circuits by faithfulness, completeness and causality. A run that is stopped resumes."""
    options["methods"] = parse_names("--method", method or []) or CircuitEvalConfig.methods
    options["sizes"] = parse_numbers("--sizes", sizes)
    result = vitscope.evaluate_circuits(features, data, out, model=load_model(context, model), target=target, **options)
    print_result(result, json, f"The plot and the JSON are in {out}")
