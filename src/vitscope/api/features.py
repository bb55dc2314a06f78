"""Training, browsing, naming and exchanging a model's features."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from vitscope.api.dictionaries import FeaturesLike, load_dictionary, load_features, load_namer, model_for
from vitscope.api.models import ModelLike, load
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.errors import InputError
from vitscope.features.atlas_pipeline import make_atlas
from vitscope.features.atlas_result import Atlas
from vitscope.features.collection import Features
from vitscope.features.config import (
    NESTED_METHOD,
    AtlasConfig,
    DetectorsConfig,
    FeatureTrainingConfig,
    ImportConfig,
    SweepConfig,
)
from vitscope.features.detector_search import search_detectors
from vitscope.features.detectors_result import Detectors
from vitscope.features.file_formats import find_files, write_saelens
from vitscope.features.importing import measure_imported, read_features
from vitscope.features.sweep import run_sweep
from vitscope.features.sweep_result import Sweep
from vitscope.features.training_pipeline import train_autoencoders, warn_if_fvu_is_missed
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.layers import Layers
from vitscope.models.recipes import images_key, model_key, settings_of
from vitscope.models.requirements import require_token_access
from vitscope.runs.files import read_json, write_json
from vitscope.runs.ownership import check_outputs
from vitscope.runs.results import REPORT_VERSION
from vitscope.runs.run import Out, Run
from vitscope.runs.saving import another_model, saving

PathLike = str | os.PathLike[str]


def train_features(
    model: ModelLike,
    data: DataLike,
    out: Out = None,
    *,
    layers: Layers = FeatureTrainingConfig.layers,
    features: int | None = FeatureTrainingConfig.features,
    k: int | None = FeatureTrainingConfig.k,
    steps: int | None = FeatureTrainingConfig.steps,
    max_fvu: float | None = FeatureTrainingConfig.max_fvu,
    stream: bool = FeatureTrainingConfig.stream,
    keep_activations: bool = FeatureTrainingConfig.keep_activations,
    batch_size: int = FeatureTrainingConfig.batch_size,
    limit: int | None = FeatureTrainingConfig.limit,
    seed: int = FeatureTrainingConfig.seed,
    progress: bool = True,
    shared: bool | None = None,
    nested: bool | None = FeatureTrainingConfig.nested,
    overwrite: bool = False,
) -> Features:
    """Train a TopK sparse autoencoder on the output of each block.

    Args:
        model: Anything that `load` takes.
        data: Images. They need no labels.
        out: A folder that `load_features` then opens. A run that is stopped resumes from it.
        layers: The blocks, such as 6, [3, 6] or "3-6". By default, all.
        features: The number of features in each block. By default, four times its width, or fewer for few images.
        k: The number of active features on each token. By default `max_fvu` sets it.
        steps: The number of training steps, of 2,048 tokens each. By default, three passes over the data, or five if
            not nested.
        max_fvu: Choose each block's k so that the fraction of variance unexplained (FVU) ends under this, which
            is 0.15 by default. A tenth of the images are used for that choice, and another tenth give the scores.
        stream: Store no activations, and run the model again on each pass over the images. The result is the same.
        keep_activations: Leave the stored activations in `out`, so that another run there can reuse them.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample, the split of the images, the first weights and the order of the tokens.
        progress: Whether to show progress.
        shared: Whether the processes of torchrun share the work, in which case all of them must make this call. By
            default they do, unless your script has set up a process group of its own.
        nested: Train for circuits: a few features must reconstruct most of each image, and all blocks must work in a
            row. It takes longer, and is the default unless `k` or `max_fvu` is given.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The autoencoders, by block, with their held-out scores in `.scores`.

    Example:
        ```python
        features = vitscope.train_features("facebook/dinov2-small", "photos/", "my-features/", layers=1, steps=300)
        print(features.scores[1]["fvu"])
        ```
    """
    config = FeatureTrainingConfig(
        layers=layers,
        features=features,
        k=k,
        steps=steps,
        max_fvu=max_fvu,
        nested=nested,
        stream=stream,
        keep_activations=keep_activations,
        batch_size=batch_size,
        limit=limit,
        seed=seed,
    )
    examples = read_data(data, config.limit, config.seed, split="train", progress=progress)
    loaded = load(model)
    with Run(out, "features-train", progress, loaded.device, shared, overwrite=overwrite) as run:
        if run.folder:
            Features.check_replaceable(run.folder)
            data_key = images_key(examples, loaded.preprocess)
            settings = settings_of(config) | ({"nested": NESTED_METHOD} if config.is_nested else {})
            run.will_store(Features.ARTEFACT, base_model=model_key(loaded), data=data_key, **settings)
        trained = train_autoencoders(run, loaded, examples, config)
        run.save(trained)
        if run.group.is_main:
            warn_if_fvu_is_missed(trained, config)
    return trained


def sweep_features(
    model: ModelLike,
    data: DataLike,
    out: Out = None,
    *,
    layers: Layers = SweepConfig.layers,
    features: Sequence[int] | None = SweepConfig.features,
    k: Sequence[int] | None = SweepConfig.k,
    steps: int | None = SweepConfig.steps,
    stream: bool = SweepConfig.stream,
    batch_size: int = SweepConfig.batch_size,
    limit: int | None = SweepConfig.limit,
    seed: int = SweepConfig.seed,
    progress: bool = True,
    shared: bool | None = None,
) -> Sweep:
    """Train an autoencoder for each number of features and each k, and fit a scaling law to their held-out errors.

    Args:
        model: Anything that `load` takes.
        data: Images. They need no labels.
        out: A folder for sweep.json and sweep.png. A run that is stopped resumes from it.
        layers: The blocks, such as 6, [3, 6] or "3-6". By default, the middle one.
        features: The numbers of features to try. By default, one, two and four times the block's width.
        k: The numbers of active features to try. By default, three values that suit the width.
        steps: The number of training steps, of 2,048 tokens each. By default, five passes over the data.
        stream: Store no activations, and run the model again on each pass over the images. The result is the same.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample, the split of the images, the first weights and the order of the tokens.
        progress: Whether to show progress.
        shared: Whether the processes of torchrun share the work, in which case all of them must make this call. By
            default they do, unless your script has set up a process group of its own.

    Returns:
        The fraction of variance that each autoencoder leaves unexplained, and the law. The weights are not kept.
    """
    config = SweepConfig(
        layers=layers, features=features, k=k, steps=steps, stream=stream, batch_size=batch_size, limit=limit, seed=seed
    )
    examples = read_data(data, config.limit, config.seed, split="train", progress=progress)
    loaded = load(model)
    with Run(out, "features-sweep", progress, loaded.device, shared) as run:
        result = run_sweep(run, loaded, examples, config)
        run.save(result)
    return result


def build_atlas(
    features: FeaturesLike,
    data: DataLike,
    out: PathLike,
    *,
    model: ModelLike | None = None,
    layers: Layers = AtlasConfig.layers,
    name_with: ModelLike | None = None,
    name_limit: int | None = AtlasConfig.name_limit,
    batch_size: int = AtlasConfig.batch_size,
    limit: int | None = AtlasConfig.limit,
    seed: int = AtlasConfig.seed,
    progress: bool = True,
) -> Atlas:
    """Write pages for browsing the features and the raw neurons, and for rating them in a blind test.

    Args:
        features: Features or a transcoder, or the folder of either.
        data: The images to take the examples from.
        out: The folder for index.html and rate.html. A run that is stopped resumes from it.
        model: Another head on the same backbone. By default, the model that the features were trained on.
        layers: The blocks, such as 6, [3, 6] or "3-6". By default, all that have features.
        name_with: A CLIP or SigLIP model that names features and neurons from their top crops. The features' names
            are saved with the features.
        name_limit: Name only this many random features and neurons in each block. By default all are named, or 16 on
            a CPU, since each takes four passes through the naming model.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for both random samples.
        progress: Whether to show progress.

    Returns:
        The path of the page to open, in `.page`, and a summary of what it shows.

    Example:
        ```python
        atlas = vitscope.build_atlas("features/", "photos/", "atlas/")
        print(atlas.page)
        ```
    """
    config = AtlasConfig(layers=layers, name_limit=name_limit, batch_size=batch_size, limit=limit, seed=seed)
    if out is None:
        raise InputError("An atlas is a folder of pages. Give that folder as out=.")
    with Run(out, "features-atlas", progress) as run:
        examples = read_data(data, config.limit, config.seed, progress=progress)
        features = load_dictionary(features)
        loaded = model_for(features, model)
        return make_atlas(run, features, loaded, examples, load_namer(name_with, loaded), config)


def rename_features(features: FeaturesLike, names: Mapping[str, str] | PathLike, out: Out = None) -> dict[str, str]:
    """Save your own names for features in the features' folder.

    Args:
        features: Features or a transcoder, or the folder of either.
        names: A mapping from feature ids to names, or a file that a page saved. An empty name removes a name.
        out: A new .json file for a copy of all your names. You can pass that file as `names` later.

    Returns:
        All the names that you have given, by feature id.

    Example:
        ```python
        vitscope.rename_features("features/", {"L1#7": "fur"})
        ```
    """
    features = load_dictionary(features)
    copy = None if out is None else Path(out).expanduser()
    if copy and copy.exists():
        raise InputError(f"{out} exists, and may hold other names. Choose another --out.")
    replaces: Mapping[str, Sequence[str]] = {}
    if not isinstance(names, Mapping):
        stored = read_json(Path(names).expanduser())
        if isinstance(stored, dict) and stored.get("features", features.key) != features.key:
            raise InputError(f"{names} holds the names of other features. Give the folder that it was made for.")
        if isinstance(stored, dict) and isinstance(stored.get("replaces"), dict):
            replaces = {feature: shown for feature, shown in stored["replaces"].items() if isinstance(shown, list)}
        names = stored.get("names", stored) if isinstance(stored, dict) else stored
    if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in names.values()):
        raise InputError('The names must map feature ids to text. Give a mapping such as {"L6#12": "fur"}.')
    features.names.update({str(features.find(feature)): name for feature, name in names.items()}, replaces=replaces)
    own_names = dict(features.names.user_given)
    if copy:
        write_json(copy, {"format_version": REPORT_VERSION, "features": features.key, "names": own_names})
    return own_names


def find_detectors(
    features: FeaturesLike,
    data: DataLike,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    layers: Layers = DetectorsConfig.layers,
    batch_size: int = DetectorsConfig.batch_size,
    limit: int | None = DetectorsConfig.limit,
    seed: int = DetectorsConfig.seed,
    progress: bool = True,
) -> Detectors:
    """Find the features that detect a position in the image, and those that detect curves.

    Positions are measured on your images. Curves are measured on drawn arcs, with straight lines as the control.

    Args:
        features: Features or a transcoder, or the folder of either.
        data: Images of one size. They need no labels.
        out: A folder for detectors.json, positions.png and curves.png. A run that is stopped resumes from it.
        model: Another head on the same backbone. By default, the model that the features were trained on.
        layers: The blocks, such as 6, [3, 6] or "3-6". By default, all that have features.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample.
        progress: Whether to show progress.

    Returns:
        The position detectors and the curve detectors of each block.
    """
    config = DetectorsConfig(layers=layers, batch_size=batch_size, limit=limit, seed=seed)
    with Run(out, "features-detectors", progress) as run:
        examples = list(read_data(data, config.limit, config.seed, progress=progress))
        features = load_dictionary(features)
        result = search_detectors(run, features, model_for(features, model), examples, config)
        run.save(result)
    return result


def import_features(
    paths: PathLike | Sequence[PathLike],
    model: ModelLike,
    out: Out = None,
    *,
    data: DataLike | None = None,
    layer: int | None = ImportConfig.layer,
    batch_size: int = ImportConfig.batch_size,
    limit: int | None = ImportConfig.limit,
    seed: int = ImportConfig.seed,
    progress: bool = True,
    overwrite: bool = False,
) -> Features:
    """Read autoencoders that were saved by SAELens, sparsify, ViT-Prisma, dictionary_learning or Kim et al.

    Args:
        paths: Their files, or folders that hold them.
        model: The model that they were trained on, as anything that `load` takes.
        out: A folder that `load_features` then opens.
        data: Images on which to score them and to measure their baselines. Circuits and edits need the baselines.
        layer: The block whose output a single autoencoder reads. It overrides what the files say.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample.
        progress: Whether to show progress.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The autoencoders, by block. They have scores only if `data` is given.
    """
    config = ImportConfig(layer=layer, batch_size=batch_size, limit=limit, seed=seed)
    with Run(out, "features-import", progress, overwrite=overwrite) as run:
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        files = [file for path in given for file in find_files(Path(path).expanduser())]
        if not files or (config.layer is not None and len(files) > 1):
            raise InputError(f"Found {len(files)} autoencoders. Give at least one, and with --layer exactly one.")
        loaded = with_fixed_size(require_token_access(load(model)))
        features = read_features(files, loaded, config.layer)
        if run.folder:
            Features.check_replaceable(run.folder)
            run.will_store(Features.ARTEFACT, base_model=model_key(loaded), autoencoders=features.key)
        if data is not None:
            examples = read_data(data, config.limit, config.seed, split="train", progress=progress)
            run.will_store(Features.ARTEFACT, data=images_key(examples, loaded.preprocess))
            measure_imported(run, features, examples, config.batch_size, config.seed)
        run.save(features)
    return features


def export_features(features: FeaturesLike, out: PathLike, *, overwrite: bool = False) -> list[Path]:
    """Write each block's autoencoder as a folder that SAELens opens with `SAE.load_from_disk`.

    Args:
        features: The features, or their folder.
        out: The folder in which to write those folders.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The path of each block's folder.
    """
    with Run(out, "features-export", progress=False) as run:
        if run.folder is None:
            raise InputError("The autoencoders are written as folders. Give a folder for them as out=.")
        features = load_features(features)
        folders = [run.folder / f"blocks.{layer}.hook_resid_post" for layer in features]
        with saving() as save:
            for folder, (layer, coder) in zip(folders, features.items(), strict=True):
                write_saelens(coder, folder, layer, features.owner.name)
            for path in save.changed():
                check_outputs(path.parent, [path.name])
                if path.suffix == ".safetensors" and not overwrite:
                    raise another_model(path.parent)
    return folders
