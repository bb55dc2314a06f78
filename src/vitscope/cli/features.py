from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import vitscope
from vitscope.cli import options as o
from vitscope.cli.loading import load_model, loads
from vitscope.cli.output import print_json, print_line, print_result, print_view
from vitscope.cli.reading import reads
from vitscope.errors import InputError
from vitscope.features.config import AtlasConfig, DetectorsConfig, FeatureTrainingConfig, ImportConfig, SweepConfig

if TYPE_CHECKING:
    from vitscope.features.collection import Features

app = typer.Typer(
    no_args_is_help=True, help="Find and browse the features that a model uses, with sparse autoencoders."
)


@app.command()
@loads()
@reads("data")
@o.takes(FeatureTrainingConfig)
def train(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    out: o.Out = Path("vitscope-out/features"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    model: o.ModelName = o.DEFAULT_MODEL,
) -> None:
    """Train a sparse autoencoder on the output of each block. Run the same command again to resume."""
    from vitscope.data.dataset import read_data

    # Read the data first, so that a mistake in it is reported before the model is loaded.
    examples = read_data(data, options.pop("limit"), options["seed"], split="train", progress=True)
    trained = vitscope.train_features(
        load_model(context, model), examples, out, shared=True, overwrite=overwrite, **options
    )
    if trained.folder:  # under torchrun, only the process that saved them prints
        _print_features(trained, json)


@app.command()
@loads(without="labels")
@reads("data")
@o.takes(SweepConfig, without=["keep_activations"])
def sweep(
    context: typer.Context,
    options: o.Values,
    data: o.Data,
    out: o.Out = Path("vitscope-out/sweep"),
    json: o.Json = False,
    model: o.ModelName = o.DEFAULT_MODEL,
) -> None:
    """Plot the reconstruction error against the number of features and k, and fit a scaling law to it."""
    from vitscope.data.dataset import read_data

    examples = read_data(data, options.pop("limit"), options["seed"], split="train", progress=True)
    result = vitscope.sweep_features(load_model(context, model), examples, out, shared=True, **options)
    print_result(result, json, f"Plot: {out / 'sweep.png'}")


@app.command()
@loads()
@reads("data")
@o.takes(AtlasConfig)
def atlas(
    context: typer.Context,
    options: o.Values,
    features: o.FeaturesFolder,
    data: o.Data,
    name_with: Annotated[str | None, typer.Option(help="A CLIP or SigLIP model that names the features.")] = None,
    out: o.Out = Path("vitscope-out/atlas"),
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Write pages for browsing the features and the raw neurons. They open offline, with no server."""
    loaded = load_model(context, model)
    print_result(vitscope.build_atlas(features, data, out, model=loaded, name_with=name_with, **options), json)


@app.command()
@loads(without="labels")
@reads("data")
@o.takes(DetectorsConfig)
def detectors(
    context: typer.Context,
    options: o.Values,
    features: o.FeaturesFolder,
    data: o.Data,
    out: o.Out = Path("vitscope-out/detectors"),
    json: o.Json = False,
    model: o.OwnModel = None,
) -> None:
    """Find the features that detect a position in the image, and those that detect curves."""
    result = vitscope.find_detectors(features, data, out, model=load_model(context, model), **options)
    print_result(result, json, f"Saved the plots and the JSON in {out}")


@app.command()
def rename(
    features: o.FeaturesFolder,
    feature: Annotated[str, typer.Argument(help="A feature id such as L6#12, or a file of names that a page saved.")],
    name: Annotated[str | None, typer.Argument(help="The feature's new name. '' removes its name.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new .json file for a copy of all your names.")] = None,
    json: o.Json = False,
) -> None:
    """Save your own names for features in the features' folder."""
    if name is None and not Path(feature).is_file():
        raise InputError(f"{feature} is not a file. Give a file of names, or a feature id followed by its name.")
    names = vitscope.rename_features(features, feature if name is None else {feature: name}, out)
    if json:
        return print_json(names)
    print_line(f"Features that you have named: {len(names)}")


@app.command("import")
@loads()
@reads("data")
@o.takes(ImportConfig)
def import_(
    context: typer.Context,
    options: o.Values,
    paths: Annotated[
        list[Path], typer.Argument(help="The autoencoders' files, or folders that hold them.", show_default=False)
    ],
    model: o.ModelName,
    data: Annotated[
        str | None, typer.Option(help="Images on which to measure the baselines that circuits and edits need.")
    ] = None,
    out: o.Out = Path("vitscope-out/imported"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Read autoencoders that were saved by SAELens, sparsify, ViT-Prisma, dictionary_learning or Kim et al."""
    loaded = load_model(context, model)
    _print_features(vitscope.import_features(paths, loaded, out, data=data, overwrite=overwrite, **options), json)


@app.command()
def export(
    features: o.FeaturesFolder,
    out: o.Out = Path("vitscope-out/saelens"),
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write each block's autoencoder as a folder that SAELens opens with SAE.load_from_disk."""
    folders = [str(folder) for folder in vitscope.export_features(features, out, overwrite=overwrite)]
    if json:
        return print_json(folders)
    print_line(f"Wrote {len(folders)} autoencoder{'s' * (len(folders) != 1)} to {out}")


def _print_features(features: "Features", json: bool) -> None:
    from vitscope.features.training_view import training_view

    if json:
        return print_json({"out": str(features.folder), **features.summary()})
    print_view([*training_view(features), f"Saved the features in {features.folder}"])
