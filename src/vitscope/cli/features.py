from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_line, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.errors import InputError

if TYPE_CHECKING:
    from vitscope.features.collection import Features

app = typer.Typer(no_args_is_help=True, help="Learn and browse a model's concepts, with sparse autoencoders.")

TrainingSteps = Annotated[int | None, typer.Option(min=1, help="Of 2,048 tokens. Default: five passes over the data.")]


@app.command()
@loads()
@reads("data")
def train(
    context: typer.Context,
    data: o.Data,
    layers: o.Layers = None,
    features: Annotated[int | None, typer.Option(min=1, help="For each layer. Default: four times its width.")] = None,
    k: Annotated[int | None, typer.Option(min=1, help="Active on each token. Default: 32, or by --max-fvu.")] = None,
    steps: TrainingSteps = None,
    max_fvu: Annotated[
        float, typer.Option(help="Without nesting: the unexplained variance that k is chosen for.")
    ] = 0.15,
    nested: Annotated[
        bool | None, typer.Option(help="Train a few features to hold each image. Default: without --k and --max-fvu.")
    ] = None,
    stream: o.Stream = False,
    keep_activations: o.KeepActivations = False,
    out: o.Out = Path("vitscope-out/features"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    model: o.ModelName = o.DEFAULT_MODEL,
) -> None:
    """Train a sparse autoencoder on each block's output. A run that is stopped resumes."""
    from vitscope.data.dataset import read_data

    examples = read_data(data, limit, seed, split="train", progress=True)
    source = context.get_parameter_source("max_fvu")
    limits: dict[str, Any] = {} if source and source.name == "DEFAULT" else {"max_fvu": max_fvu}
    trained = vitscope.train_features(
        load_model(context, model),
        examples,
        out,
        layers=layers,
        features=features,
        k=k,
        steps=steps,
        nested=nested,
        stream=stream,
        keep_activations=keep_activations,
        batch_size=batch_size,
        seed=seed,
        shared=True,
        **limits,
    )
    if trained.folder:  # under torchrun, only the process that saved them
        _print_features(trained, json)


@app.command()
@loads(without="labels")
@reads("data")
def sweep(
    context: typer.Context,
    data: o.Data,
    layers: o.Layers = None,
    features: Annotated[str | None, typer.Option(help="The sizes, as in 384,768,1536.")] = None,
    k: Annotated[str | None, typer.Option(help="The values of k, as in 16,48,144.")] = None,
    steps: TrainingSteps = None,
    stream: o.Stream = False,
    out: o.Out = Path("vitscope-out/sweep"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: o.Limit = None,
    seed: o.Seed = 0,
    model: o.ModelName = o.DEFAULT_MODEL,
) -> None:
    """Plot the FVU against the number of features and k, and fit the scaling law. By default, on the middle block."""
    from vitscope.data.dataset import read_data

    sizes, actives = o.numbers("--features", features), o.numbers("--k", k)
    examples = read_data(data, limit, seed, split="train", progress=True)
    result = vitscope.sweep_features(
        load_model(context, model),
        examples,
        out,
        layers=layers,
        features=sizes,
        k=actives,
        steps=steps,
        stream=stream,
        batch_size=batch_size,
        seed=seed,
        shared=True,
    )
    print_result(result, json, f"Plot: {out / 'sweep.png'}")


@app.command()
@loads()
@reads("data")
def atlas(
    context: typer.Context,
    features: o.FeaturesFolder,
    data: o.Data,
    layers: o.Layers = None,
    name_with: Annotated[str | None, typer.Option(help="A CLIP or SigLIP model that names the features.")] = None,
    name_limit: Annotated[
        int | None, typer.Option(min=1, help="Name a random sample of this many in each layer. Default on a CPU: 16.")
    ] = None,
    out: o.Out = Path("vitscope-out/atlas"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: Annotated[int, typer.Option(min=1, help="Use a random sample of this many images.")] = 2000,
    seed: o.Seed = 0,
    model: o.OwnModel = None,
) -> None:
    """Write pages for browsing the features and the raw neurons. They open offline, with no server."""

    result = vitscope.build_atlas(
        features,
        data,
        out,
        model=load_model(context, model),
        layers=layers,
        name_with=name_with,
        name_limit=name_limit,
        batch_size=batch_size,
        limit=limit,
        seed=seed,
    )
    print_result(result, json)


@app.command()
@loads(without="labels")
@reads("data")
def detectors(
    context: typer.Context,
    features: o.FeaturesFolder,
    data: o.Data,
    layers: o.Layers = None,
    out: o.Out = Path("vitscope-out/detectors"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: Annotated[int, typer.Option(min=1, help="Use a random sample of this many images.")] = 200,
    seed: o.Seed = 0,
    model: o.OwnModel = None,
) -> None:
    """Find the features that detect a position in the image, and those that detect curves."""

    loaded = load_model(context, model)
    result = vitscope.find_detectors(
        features, data, out, model=loaded, layers=layers, batch_size=batch_size, limit=limit, seed=seed
    )
    print_result(result, json, f"Plots and JSON: {out}")


@app.command()
def rename(
    features: o.FeaturesFolder,
    feature: Annotated[str, typer.Argument(help="An id such as L6#12, or a file of names that a page saved.")],
    name: Annotated[str | None, typer.Argument(help="Its new name; '' removes it.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new .json file for a copy of all your names.")] = None,
    json: o.Json = False,
) -> None:
    """Keep your own names with the features."""

    if name is None and not Path(feature).is_file():
        raise InputError(f"{feature} is not a file. Give a file of names, or an id and then its name.")
    names = vitscope.rename_features(features, feature if name is None else {feature: name}, out)
    print_json(names) if json else print_line(f"{len(names)} features have a name of yours.")


@app.command("import")
@loads()
@reads("data")
def import_(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(help="Files, or folders to search for them.", show_default=False)],
    model: o.ModelName,
    data: Annotated[str | None, typer.Option(help="Images for the baselines, which circuits and edits need.")] = None,
    layer: Annotated[int | None, typer.Option(min=0, help="The block, for one file that does not say.")] = None,
    out: o.Out = Path("vitscope-out/imported"),
    json: o.Json = False,
    batch_size: o.BatchSize = 8,
    limit: Annotated[int, typer.Option(min=2, help="Use a random sample of this many images.")] = 200,
    seed: o.Seed = 0,
) -> None:
    """Read autoencoders from SAELens, sparsify, ViT-Prisma or the files of Kim et al."""

    loaded = load_model(context, model)
    imported = vitscope.import_features(
        paths, loaded, out, data=data, layer=layer, batch_size=batch_size, limit=limit, seed=seed
    )
    _print_features(imported, json)


@app.command()
def export(features: o.FeaturesFolder, out: o.Out = Path("vitscope-out/saelens"), json: o.Json = False) -> None:
    """Write each layer as a folder that SAELens opens with SAE.load_from_disk."""

    folders = [str(folder) for folder in vitscope.export_features(features, out)]
    print_json(folders) if json else print_line(f"{len(folders)} autoencoders are in {out}")


def _print_features(features: "Features", json: bool) -> None:
    from vitscope.features.results import features_view

    if json:
        return print_json({"out": str(features.folder), **features.summary()})
    print_view([*features_view(features), f"Features: {features.folder}"])
