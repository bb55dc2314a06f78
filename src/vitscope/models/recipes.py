"""Keys for what a stored model is made from. They depend on neither the machine nor the files' places and dates."""

from collections.abc import Sequence
from dataclasses import fields

from vitscope.data.example import Example
from vitscope.data.image_keys import contents_key
from vitscope.data.preprocess import Preprocess
from vitscope.models.identity import weight_keys
from vitscope.models.model import Model
from vitscope.models.response import stated_config
from vitscope.runs.config import Config
from vitscope.runs.keys import digest

_NO_EFFECT = "batch_size", "keep_activations", "limit", "stream"  # the key of the images covers `limit`


def model_key(model: Model) -> str:
    """Unlike a fingerprint, it stays the same on another processor and with another release of the model's library."""
    weights = weight_keys(model.module, model.head)
    preprocess = model.preprocess
    view = preprocess.size, preprocess.resize, preprocess.fit, preprocess.resample, preprocess.mean, preprocess.std
    scale = preprocess.bgr, preprocess.levels
    call = model.call.inputs_as_json(), model.call.output
    config = stated_config(model.network), *sorted(model.provenance.model_args.items())
    return digest(weights, model.provenance.change, model.labels, view, scale, call, *config)


def images_key(examples: Sequence[Example], preprocess: Preprocess) -> str:
    """It covers every image's contents, label and group."""
    return digest([(str(example.label), example.group, contents_key(example, preprocess)) for example in examples])


def settings_of(config: Config) -> dict[str, object]:
    """Return the options that decide which model a command makes."""
    return {entry.name: getattr(config, entry.name) for entry in fields(config) if entry.name not in _NO_EFFECT}
