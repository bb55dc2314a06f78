"""Opening stored features, finding their model, and naming them."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from vitscope.api.load import ModelLike, load, vision_only
from vitscope.data.files import read_json, write_json
from vitscope.data.preprocess import as_size
from vitscope.errors import InputError
from vitscope.features.collection import Features
from vitscope.features.dictionary import Dictionary
from vitscope.features.owner import Owner
from vitscope.features.transcoders.transcoder import Transcoder
from vitscope.models.model import Model

FeaturesLike = str | os.PathLike[str] | Dictionary
TranscoderLike = str | os.PathLike[str] | Transcoder
D = TypeVar("D", bound=Dictionary)


def load_features(folder: FeaturesLike) -> Features:
    """Open a folder from `train_features`. `features[6]` is the autoencoder for the output of block 6."""
    return _opened(folder, Features)


def load_transcoder(folder: TranscoderLike) -> Transcoder:
    """Open a folder from `train_transcoder`. `transcoder[6].encode(x)` reads the input of block 6's MLP."""
    return _opened(folder, Transcoder)


def load_dictionary(folder: FeaturesLike) -> Dictionary:
    """Either of them."""
    return _opened(folder, _kind(folder) or Features)


def _kind(given: FeaturesLike) -> type[Dictionary] | None:
    if isinstance(given, Dictionary):
        return type(given)
    return next((kind for kind in (Features, Transcoder) if kind.index_path(Path(given).expanduser()).is_file()), None)


def _opened(given: FeaturesLike, kind: type[D]) -> D:
    if (found := _kind(given)) and not issubclass(found, kind):
        raise InputError(f"{given} is from 'vitscope {found.COMMAND} train'. Give one from '{kind.COMMAND} train'.")
    return cast(D, given) if isinstance(given, Dictionary) else kind.read(Path(given).expanduser())


def own_model(features: FeaturesLike, **options: Any) -> Model:
    """The model that the features were made for, with its preprocessing then. `options` are those of `load`."""
    options = {name: value for name, value in options.items() if value is not None}
    if not isinstance(features, Dictionary):
        owner = Owner.from_json((_kind(features) or Features).read_index(Path(features).expanduser())["model"])
    elif features.model is not None and not options:
        return features.model
    else:
        owner = features.owner
    if not owner.arguments:
        raise InputError("These features were made for a live module, which has no name to load. Pass the model.")
    model = load(**owner.arguments | options)
    size, *rest = (options.get(name) for name in ("image_size", "mean", "std", "resize", "resample"))
    model.preprocess = owner.preprocess.overridden(size and as_size(size), *rest)
    return model


def with_model(features: FeaturesLike, model: ModelLike | None) -> tuple[Features, Model]:
    """The autoencoders, and `model` or else their own."""
    opened = load_features(features)
    return opened, model_for(opened, model)


def model_for(features: Dictionary, model: ModelLike | None) -> Model:
    """`model` or else the features' own, with the features moved to its device. One of other weights is refused."""
    loaded = own_model(features) if model is None else vision_only(load(model))
    if model is None:
        features.model = loaded
    features.on(loaded)
    return one_size(loaded)


def one_size(model: Model) -> Model:
    """Baselines and position maps need one token grid, so a model that follows each photo's shape gets a square."""
    if model.preprocess.fit == "patches":
        model = copy.copy(model)
        model.preprocess = model.preprocess.overridden(resize="squash")
    return model


def rename_features(
    features: FeaturesLike, names: Mapping[str, str] | str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> dict[str, str]:
    """Keep names with the features: a mapping from ids, or a file that a page saved. An empty name removes one.

    out:  a new .json file for a copy of all your names, which `names` takes again.
    """
    features = load_dictionary(features)
    if out is not None and Path(out).exists():
        raise InputError(f"{out} exists, and may hold other names. Choose another --out.")
    if not isinstance(names, Mapping):
        stored = read_json(Path(names))
        if isinstance(stored, dict) and stored.get("features", features.key) != features.key:
            raise InputError(f"{names} names other features. Give the folder that its page was made from.")
        names = stored.get("names", stored) if isinstance(stored, dict) else stored
    if not isinstance(names, Mapping) or not all(isinstance(name, str) for name in names.values()):
        raise InputError('These are not names of features. Give a mapping such as {"L6#12": "fur"}.')
    features.names.update({str(features.find(feature)): name for feature, name in names.items()})
    if out is not None:
        write_json(Path(out), {"format_version": 1, "features": features.key, "names": features.names.own})
    return features.names.own
