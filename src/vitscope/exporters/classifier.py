"""Reducing a model to a library's network and one linear layer, which is all that a library's classifier supports."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from vitscope.errors import InputError
from vitscope.exporters.base import SourceModel, Unsupported, Weights
from vitscope.exporters.sparse_layers import has_sparse_layers
from vitscope.models.text import ZeroShotHead
from vitscope.tracing.calling import library
from vitscope.tracing.families import Family, find_backbone

# transformers' pipeline reads the problem type to choose how logits become probabilities.
PROBLEM_TYPES = {"sigmoid": "multi_label_classification", "none": "regression"}


def as_library_model(source: SourceModel) -> SourceModel:
    """Return an equivalent model whose network is of a library's own class, with at most a linear head."""
    if source.preprocess.channels != 3 or any(part is not None for part in source.call.key()):
        raise Unsupported("that library only supports models that take one colour image and return one row of logits")
    if source.preprocess.levels or source.preprocess.in_file_units:
        raise Unsupported("it takes values that are not 8-bit, such as 16-bit ones, which that library would clip")
    if has_sparse_layers(source.network):
        raise Unsupported("it has a feature edit or a transcoder in its blocks, and no class of that library does")
    if isinstance(source.head, ZeroShotHead):
        raise Unsupported("a zero-shot head normalises the features, and no classifier of that library does")
    if library(source.network) and not hasattr(source.network, "timm_model"):
        return source
    pixels = source.noise()
    expected = source.predict(pixels)
    for candidate in _unwrapped(source):
        with suppress(RuntimeError, InputError):  # the layer does not fit these features
            outputs = candidate.predict(pixels)
            if outputs.shape == expected.shape and torch.allclose(outputs, expected, rtol=1e-4, atol=1e-5):
                return candidate
    raise Unsupported(f"{type(source.network).__name__} does more than put one linear layer on its backbone's features")


def listed_backbone(source: SourceModel) -> tuple[Family, nn.Module]:
    try:
        return find_backbone(source.network)
    except InputError as error:
        raise Unsupported("it is not based on a single backbone of a known model family") from error


def _unwrapped(source: SourceModel) -> Iterator[SourceModel]:
    """Yield what a user's wrapper may be equivalent to: the library's network in it, alone or with a linear layer."""
    _, backbone = listed_backbone(source)
    owners = [part for part in source.network.modules() if library(part) and backbone in part.modules()]
    for network in [owner for owner in owners if not hasattr(owner, "timm_model")][:1]:
        inside = set(network.modules())
        others = [layer for layer in source.network.modules() if isinstance(layer, nn.Linear) and layer not in inside]
        for head in (source.head, *others):
            yield replace(source, network=network, head=head)


def head_of(source: SourceModel, path: str) -> nn.Linear:
    """Return the layer that computes the logits: the source's head, or else the network's own at `path`."""
    try:
        head = source.head or source.network.get_submodule(path)
    except AttributeError as error:
        raise Unsupported(f"its classifier is not at {path}") from error
    layers = [layer for layer in head.modules() if not isinstance(layer, nn.Sequential | nn.Dropout | nn.Identity)]
    if len(layers) != 1 or not isinstance(layers[0], nn.Linear):
        raise Unsupported("its head is not a single linear layer")
    return layers[0]


def linear_weights(layer: nn.Linear, path: str) -> Weights:
    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
    return {f"{path}.weight": layer.weight.clone(), f"{path}.bias": bias.clone()}


def with_classifier(weights: Weights, source: SourceModel, paths: Sequence[str]) -> Weights:
    """Return `weights` with the source's head at each of `paths`. A distilled DeiT averages two heads."""
    merged = {name: weight for name, weight in weights.items() if not name.startswith(tuple(f"{p}." for p in paths))}
    for path in paths if source.labels else ():
        merged |= linear_weights(head_of(source, path), path)
    return merged
