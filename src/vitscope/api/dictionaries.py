"""Opening stored features and transcoders, and finding their model."""

import os
from pathlib import Path
from typing import Any, TypeVar, cast

from vitscope.api.models import ModelLike, load, load_as_stored
from vitscope.errors import InputError
from vitscope.features.collection import Features
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.model import Model
from vitscope.models.requirements import require_token_access
from vitscope.sparse.dictionary import Dictionary
from vitscope.transcoders.transcoder import Transcoder

FeaturesLike = str | os.PathLike[str] | Dictionary
TranscoderLike = str | os.PathLike[str] | Transcoder
D = TypeVar("D", bound=Dictionary)


def load_features(folder: FeaturesLike) -> Features:
    """Open a folder from `train_features`. `features[6]` is the autoencoder for the output of block 6.

    folder: that folder, or features that are open already.
    """
    return _opened(folder, Features)


def load_transcoder(folder: TranscoderLike) -> Transcoder:
    """Open a folder from `train_transcoder`. `transcoder[6].encode(x)` reads the input of block 6's MLP.

    folder: that folder, or a transcoder that is open already.
    """
    return _opened(folder, Transcoder)


def load_dictionary(folder: FeaturesLike) -> Dictionary:
    """Either of them."""
    return _opened(folder, _kind(folder) or Features)


def _kind(given: FeaturesLike) -> type[Dictionary] | None:
    if isinstance(given, Dictionary):
        return type(given)
    return next((kind for kind in (Features, Transcoder) if kind.index_path(Path(given).expanduser()).is_file()), None)


def _opened(given: FeaturesLike, kind: type[D]) -> D:
    if (actual := _kind(given)) and not issubclass(actual, kind):
        raise InputError(
            f"{given} is from 'vitscope {actual.ARTEFACT.command}'. Give one from '{kind.ARTEFACT.command}'."
        )
    return cast(D, given) if isinstance(given, Dictionary) else kind.read(Path(given).expanduser())


def own_model(features: FeaturesLike, **options: Any) -> Model:
    """The model that the features were made for, with its preprocessing then. `options` are those of `load`."""
    if not isinstance(features, Dictionary):
        folder = Path(features).expanduser()
        owner = (_kind(features) or Features).ARTEFACT.read(folder).index.model.provenance(folder)
    elif features.model is not None and all(value is None for value in options.values()):
        return features.model
    else:
        owner, folder = features.owner, features.folder or Path(features.WHAT)
    if not owner.arguments:
        raise InputError("These features were made for a live module, which has no name to load. Pass the model.")
    return load_as_stored(owner, folder, **options)


def with_model(features: FeaturesLike, model: ModelLike | None) -> tuple[Features, Model]:
    """The autoencoders, and `model` or else their own."""
    opened = load_features(features)
    return opened, model_for(opened, model)


def model_for(features: Dictionary, model: ModelLike | None) -> Model:
    """`model` or else the features' own, with the features moved to its device. One of other weights is refused."""
    loaded = own_model(features) if model is None else require_token_access(load(model))
    if model is None:
        features.model = loaded
    features.on(loaded)
    return with_fixed_size(loaded)
