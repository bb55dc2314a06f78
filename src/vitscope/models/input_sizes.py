"""A model at one fixed input size, or at another size than the one at which it was inspected."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from vitscope.data.example import Input
from vitscope.data.preprocess import Size
from vitscope.models.model import Model
from vitscope.tracing.calling import library
from vitscope.tracing.inspection import find_structure

_inspected: WeakKeyDictionary[Model, dict[tuple[int, Size], Model]] = WeakKeyDictionary()


def with_fixed_size(model: Model) -> Model:
    """Return the model with a fixed input size, even if its size normally follows each photo.

    Baselines and position maps need the same token grid for every image.
    """
    if not model.preprocess.follows_photo:
        return model
    return model.derive(preprocess=model.preprocess.overridden(resize="squash"))


def for_input(model: Model, image: Input) -> Model:
    """Return the model with a token layout that is valid for this input.

    A layout measured at one size need not hold at another, so the network is inspected again for each new size. A
    library's own ViT is known to keep its layout, and is not.
    """
    height, width = image.pixels.shape[-2:]
    size = height // max(image.frames, 1), width
    keeps_layout = library(model.module) and model.structure.token_order is None and not image.frames
    if keeps_layout or model.kind != "plain" or (image.frames, size) == (model.call.frames, model.preprocess.size):
        return model
    by_size = _inspected.setdefault(model, {})
    if (image.frames, size) not in by_size:
        by_size[image.frames, size] = _inspected_at(model, image.frames, size)
    return by_size[image.frames, size]


def _inspected_at(model: Model, frames: int, size: Size) -> Model:
    preprocess, call = replace(model.preprocess.overridden(size), frames=frames), replace(model.call, frames=frames)
    measured = find_structure(model.module, call, preprocess, model.name)
    structure = replace(
        model.structure,
        limits=measured.limits,
        patch=measured.patch,
        token_order=measured.token_order,
        num_prefix_tokens=measured.num_prefix_tokens,
        read_tokens=measured.read_tokens,
        unread_prefix=measured.unread_prefix,
    )
    return model.derive(call=call, preprocess=preprocess, structure=structure)
