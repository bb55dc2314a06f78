"""Opening stored features and transcoders, and loading the model that they were trained on."""

import os
from pathlib import Path
from typing import Any, TypeVar, cast

from vitscope.api.models import ModelLike, load, load_as_stored
from vitscope.errors import InputError
from vitscope.features.clip_naming import Namer
from vitscope.features.collection import Features
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.model import Model
from vitscope.models.requirements import require_token_access
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.input_checks import check_input_size
from vitscope.transcoders.transcoder import Transcoder

FeaturesLike = str | os.PathLike[str] | Dictionary
TranscoderLike = str | os.PathLike[str] | Transcoder
D = TypeVar("D", bound=Dictionary)


def load_features(folder: FeaturesLike) -> Features:
    """Open the sparse autoencoders that `train_features` or `import_features` saved.

    Args:
        folder: Their folder, or features that are already open.

    Returns:
        The features. `features[6]` is the autoencoder for the output of block 6.

    Example:
        ```python
        features = vitscope.load_features("features/")
        for block, autoencoder in features.items():
            print(block, autoencoder.features, features.scores[block]["fvu"])
        ```
    """
    return _opened(folder, Features)


def load_transcoder(folder: TranscoderLike) -> Transcoder:
    """Open a transcoder that `train_transcoder` saved.

    Args:
        folder: Its folder, or a transcoder that is already open.

    Returns:
        The transcoder. `transcoder[6].encode(x)` encodes the input of block 6's MLP.
    """
    return _opened(folder, Transcoder)


def load_dictionary(folder: FeaturesLike) -> Dictionary:
    """Open features or a transcoder, whichever the folder holds."""
    return _opened(folder, _kind(folder) or Features)


def _kind(given: FeaturesLike) -> type[Dictionary] | None:
    if isinstance(given, Dictionary):
        return type(given)
    return next((kind for kind in (Features, Transcoder) if kind.index_path(Path(given).expanduser()).is_file()), None)


def _opened(given: FeaturesLike, kind: type[D]) -> D:
    if (actual := _kind(given)) and not issubclass(actual, kind):
        raise InputError(
            f"{given} was made by 'vitscope {actual.ARTEFACT.command}'. "
            f"Give a folder from 'vitscope {kind.ARTEFACT.command}'."
        )
    return cast(D, given) if isinstance(given, Dictionary) else kind.read(Path(given).expanduser())


def own_model(features: FeaturesLike, **options: Any) -> Model:
    """Load the model that the features were trained on, with the same preprocessing. `options` are those of `load`."""
    if not isinstance(features, Dictionary):
        folder = Path(features).expanduser()
        owner = (_kind(features) or Features).ARTEFACT.read(folder).index.model.provenance(folder)
    elif features.model is not None and all(value is None for value in options.values()):
        return features.model
    else:
        owner, folder = features.owner, features.folder or Path(features.WHAT)
    if not owner.arguments:
        raise InputError(
            "These features were trained on a live module, which cannot be loaded by name. Pass that model as model=."
        )
    return load_as_stored(owner, folder, **options)


def with_model(features: FeaturesLike, model: ModelLike | None) -> tuple[Features, Model]:
    """Return the autoencoders, and `model` or else the model that they were trained on."""
    opened = load_features(features)
    return opened, model_for(opened, model)


def model_for(features: Dictionary, model: ModelLike | None) -> Model:
    """Return `model`, or else the features' own, and move the features to its device. Raise unless they fit it."""
    loaded = own_model(features) if model is None else require_token_access(load(model))
    if model is None:
        features.model = loaded
    features.on(loaded)
    fixed = with_fixed_size(loaded)
    check_input_size(features.owner.preprocess, fixed)
    return fixed


def load_namer(name_with: ModelLike | None, model: Model) -> Namer | None:
    """Return the naming model, if one is given. One that is given by name is loaded on the device of `model`."""
    if name_with is None:
        return None
    return Namer(load(name_with, device=model.device if isinstance(name_with, str) else None))
