"""Training, browsing, naming and exchanging a model's features."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vitscope.api.dictionaries import FeaturesLike, load_dictionary, load_features, model_for
from vitscope.api.models import ModelLike, load
from vitscope.data.dataset import check_files, read_data
from vitscope.errors import InputError, check_counts
from vitscope.features.atlas import AtlasContents
from vitscope.features.atlas_result import Atlas, atlas_files, write_atlas
from vitscope.features.collection import Features
from vitscope.features.detector_search import detect
from vitscope.features.exchange import find_files, write_saelens
from vitscope.features.importing import measure_imported, read_features
from vitscope.features.naming import Namer
from vitscope.features.results import FORMAT_VERSION, Detectors, Sweep
from vitscope.features.sweep import sweep
from vitscope.features.training import AutoencoderConfig, check_size, learn_features, warn_of_misses
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.layers import Layers
from vitscope.models.requirements import require_token_access
from vitscope.runs.files import read_json, write_json
from vitscope.runs.run import Out, Run
from vitscope.sparse.activations import Activations
from vitscope.sparse.passes import feature_layers
from vitscope.sparse.training_loop import training
from vitscope.tracing.hooks import differentiable

PathLike = str | os.PathLike[str]


class _Default(float):
    """A number that the caller did not give."""


_USUAL_FVU = _Default(0.15)


def train_features(
    model: ModelLike,
    data: Any,
    out: Out = None,
    *,
    layers: Layers = None,
    features: int | None = None,
    k: int | None = None,
    steps: int | None = None,
    max_fvu: float = _USUAL_FVU,
    stream: bool = False,
    keep_activations: bool = False,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
    shared: bool | None = None,
    nested: bool | None = None,
) -> Features:
    """Train a TopK sparse autoencoder on the output of each block.

    model:             anything that `load` takes.
    data:              images; they need no labels.
    out:               a folder, which `load_features` opens. A run that is stopped resumes from it.
    layers:            the blocks, as in 6, [3, 6] or "3-6"; by default all.
    features:          how many each layer has; by default four times its width, or fewer for few images.
    k:                 how many are active on a token. By default 32 if nested, and else it is searched for.
    steps:             of 2,048 tokens each; by default five passes over the data.
    max_fvu:           that search finds the k that just brings a layer's FVU under this. A tenth of the images steer
                       it, and the scores are from another tenth.
    stream:            store no activations, and run the model again on each pass. The result is the same.
    keep_activations:  leave the stored activations in `out`, for another run there.
    batch_size:        images for each pass through the model.
    limit:             use a random sample of this many images.
    seed:              for that sample, the split, the first weights and the order of the tokens.
    progress:          whether to show progress.
    shared:            whether the processes of torchrun share the work; all must then make this call. By default
                       they do, unless your script has set up a process group itself.
    nested:            train a few features to hold most of each image, which makes small circuits faithful and the
                       reconstruction coarser. It is the default unless `k` or `max_fvu` is given.
    """
    check_counts(features=features, k=k, steps=steps)
    has_limit = max_fvu is not _USUAL_FVU
    if nested and has_limit:
        raise InputError("Nested features have a fixed k, so no FVU can be asked for. Give --nested or --max-fvu.")
    if nested is None and (k or has_limit):
        nested = False
    if not 0 < max_fvu < 1:
        raise InputError(f"max_fvu is {max_fvu}. Give a share between 0 and 1, such as 0.15.")
    if k and features and k > features:
        raise InputError(f"k is {k}, and there are only {features} features. Give a smaller --k.")
    examples = read_data(data, limit, seed, split="train", progress=progress)
    loaded = load(model)

    def plan(source: Activations) -> None:
        source.model.network.check_resumable(source.layers[0])
        check_size(source, features or 0)

    with Run(out, "features-train", progress, loaded.device, shared) as run, differentiable():
        if run.folder:
            Features.check_replaceable(run.folder)
        prepared = training(
            run,
            loaded,
            examples,
            layers,
            stream=stream,
            keep=keep_activations,
            batch_size=batch_size,
            seed=seed,
            plan=plan,
        )
        result = learn_features(prepared, AutoencoderConfig(features, k, steps, max_fvu, nested))
        run.save(result)
        if k is None and not result.details["nested"] and run.group.is_main:
            warn_of_misses(result, max_fvu)
    return result


def sweep_features(
    model: ModelLike,
    data: Any,
    out: Out = None,
    *,
    layers: Layers = None,
    features: Sequence[int] | None = None,
    k: Sequence[int] | None = None,
    steps: int | None = None,
    stream: bool = False,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
    shared: bool | None = None,
) -> Sweep:
    """Train an autoencoder for each size and k, and fit the scaling law to their held-out FVU.

    model:       anything that `load` takes.
    data:        images; they need no labels.
    out:         a folder for sweep.json and sweep.png. A run that is stopped resumes from it.
    layers:      the blocks, as in 6, [3, 6] or "3-6"; by default the middle one.
    features:    the sizes; by default one, two and four times the block's width.
    k:           the numbers of features that are active on a token; by default three of them.
    steps:       of 2,048 tokens each; by default five passes over the data.
    stream:      store no activations, and run the model again on each pass. The result is the same.
    batch_size:  images for each pass through the model.
    limit:       use a random sample of this many images.
    seed:        for that sample, the split, the first weights and the order of the tokens.
    progress:    whether to show progress.
    shared:      whether the processes of torchrun share the work, as in `train_features`.
    """
    if min([*(features or ()), *(k or ()), 1 if steps is None else steps]) < 1:
        raise InputError("Sizes, k and steps must all be 1 or more. Correct them.")
    examples = read_data(data, limit, seed, split="train", progress=progress)
    loaded = load(model)
    layers = len(loaded.blocks) // 2 if layers is None else layers
    with Run(out, "features-sweep", progress, loaded.device, shared) as run, differentiable():
        plan = partial(check_size, features=sum(set(features or ())) * len(set(k or range(3))))
        prepared = training(
            run, loaded, examples, layers, stream=stream, keep=False, batch_size=batch_size, seed=seed, plan=plan
        )
        steps = steps or prepared.usual_steps()
        result = Sweep(FORMAT_VERSION, loaded.name, steps, sweep(prepared, features, k, steps))
        run.save(result)
    return result


def build_atlas(
    features: FeaturesLike,
    data: Any,
    out: PathLike,
    *,
    model: ModelLike | None = None,
    layers: Layers = None,
    name_with: ModelLike | None = None,
    name_limit: int | None = None,
    batch_size: int = 8,
    limit: int | None = 2000,
    seed: int = 0,
    progress: bool = True,
) -> Atlas:
    """Write pages for browsing the features and the raw neurons, and for rating them blind.

    features:    features or a transcoder, or the folder of either.
    data:        the images to show them on.
    out:         the folder for index.html and rate.html. A run that is stopped resumes from it.
    model:       another head on the same backbone; by default the features' own model.
    layers:      the blocks, as in 6, [3, 6] or "3-6"; by default all that have features.
    name_with:   a CLIP or SigLIP model that names units from their top crops. The names are kept with the features.
    name_limit:  name a random sample of this many features and neurons in each layer. By default it is all of them,
                 or 16 on a CPU, since each takes four passes through that model.
    batch_size:  images for each pass through the model.
    limit:       use a random sample of this many images.
    seed:        for both samples.
    progress:    whether to show progress.
    """
    with Run(out, "features-atlas", progress) as run:
        if run.folder is None:
            raise InputError("An atlas is a folder of pages. Give out=.")
        examples = list(read_data(data, limit, seed, progress=progress))
        features = load_dictionary(features)
        loaded = model_for(features, model)
        contents = AtlasContents(features, loaded, examples, feature_layers(features, loaded, layers))
        namer = None
        if name_with is not None:
            namer = Namer(load(name_with, device=loaded.device if isinstance(name_with, str) else None))
        check_files(examples, loaded.preprocess, masks=False, progress=progress)
        if progress:
            loaded.announce()

        checkpoint, unfinished = contents.resume(run)
        with atlas_files(run.folder, unfinished) as files:
            if files.name != unfinished:  # the stopped run's thumbnails are gone
                contents.stats.clear()
            contents.read_images(run, files, checkpoint, batch_size)
            if namer:
                contents.keep(checkpoint, files, now=True)
                contents.name_units(run, namer, files, name_limit, seed)
            result = write_atlas(run, contents, files)
        contents.remember_examples()
    return result


def rename_features(features: FeaturesLike, names: Mapping[str, str] | PathLike, out: Out = None) -> dict[str, str]:
    """Keep your own names with the features, and return all of them by id.

    features:  features or a transcoder, or the folder of either.
    names:     a mapping from ids, or a file that a page saved. An empty name removes one.
    out:       a new .json file for a copy of all your names, which `names` takes again.
    """
    features = load_dictionary(features)
    copy = None if out is None else Path(out).expanduser()
    if copy and copy.exists():
        raise InputError(f"{out} exists, and may hold other names. Choose another --out.")
    if not isinstance(names, Mapping):
        stored = read_json(Path(names).expanduser())
        if isinstance(stored, dict) and stored.get("features", features.key) != features.key:
            raise InputError(f"{names} names other features. Give the folder that its page was made from.")
        names = stored.get("names", stored) if isinstance(stored, dict) else stored
    if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in names.values()):
        raise InputError('These are not names of features. Give a mapping such as {"L6#12": "fur"}.')
    features.names.update({str(features.find(feature)): name for feature, name in names.items()})
    if copy:
        write_json(copy, {"format_version": 1, "features": features.key, "names": features.names.user_given})
    return features.names.user_given


def find_detectors(
    features: FeaturesLike,
    data: Any,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    layers: Layers = None,
    batch_size: int = 8,
    limit: int | None = 200,
    seed: int = 0,
    progress: bool = True,
) -> Detectors:
    """Find position detectors from the images, and curve detectors from drawn arcs with lines as the control.

    features:    features or a transcoder, or the folder of either.
    data:        images of one size; they need no labels.
    out:         a folder for detectors.json, positions.png and curves.png. A run that is stopped resumes from it.
    model:       another head on the same backbone; by default the features' own model.
    layers:      the blocks, as in 6, [3, 6] or "3-6"; by default all that have features.
    batch_size:  images for each pass through the model.
    limit:       use a random sample of this many images.
    seed:        for that sample.
    progress:    whether to show progress.
    """
    with Run(out, "features-detectors", progress) as run:
        examples = list(read_data(data, limit, seed, progress=progress))
        features = load_dictionary(features)
        loaded = model_for(features, model)
        by_layer = detect(run, features, loaded, examples, feature_layers(features, loaded, layers), batch_size)
        result = Detectors(FORMAT_VERSION, loaded.name, len(examples), by_layer)
        run.save(result)
    return result


def import_features(
    paths: PathLike | Sequence[PathLike],
    model: ModelLike,
    out: Out = None,
    *,
    data: Any = None,
    layer: int | None = None,
    batch_size: int = 8,
    limit: int | None = 200,
    seed: int = 0,
    progress: bool = True,
) -> Features:
    """Read autoencoders of SAELens, sparsify, ViT-Prisma or Kim et al.

    paths:       their files, or folders that hold them.
    model:       the one that they were trained on, as anything that `load` takes.
    out:         a folder, which `load_features` opens.
    data:        images on which to measure them and to take their baselines, which circuits and edits need.
    layer:       the block whose output a single autoencoder reads, in place of what its files say.
    batch_size:  images for each pass through the model.
    limit:       use a random sample of this many images.
    seed:        for that sample.
    progress:    whether to show progress.
    """
    with Run(out, "features-import", progress) as run:
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        files = [file for path in given for file in find_files(Path(path).expanduser())]
        if not files or (layer is not None and len(files) > 1):
            raise InputError(f"Found {len(files)} autoencoders. Give at least one, and with --layer exactly one.")
        features = read_features(files, with_fixed_size(require_token_access(load(model))), layer)
        if data is not None:
            measure_imported(
                run, features, read_data(data, limit, seed, split="train", progress=progress), batch_size, seed
            )
        run.save(features)
    return features


def export_features(features: FeaturesLike, out: PathLike) -> list[Path]:
    """Write a SAELens folder for each layer, and return their paths.

    features:  the features, or their folder.
    out:       the folder to hold them.
    """
    with Run(out, "features-export", progress=False) as run:
        if run.folder is None:
            raise InputError("The autoencoders are written as folders. Give out=.")
        features = load_features(features)
        folders = [run.folder / f"blocks.{layer}.hook_resid_post" for layer in features]
        for folder, (layer, coder) in zip(folders, features.items(), strict=True):
            write_saelens(coder, folder, layer, features.owner.name)
    return folders
