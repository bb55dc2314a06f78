"""Turning other libraries' autoencoder files into the `Features` of a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.features.autoencoder_scores import measure_features
from vitscope.features.collection import Features
from vitscope.features.file_formats import KIM, read_foreign
from vitscope.models.layers import choose_layers
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations

SCORED_IMAGES = 64


def read_features(files: Sequence[Path], model: Model, layer: int | None) -> Features:
    """Each file holds one block's autoencoder. `layer` overrides the block that a file names."""
    coders = {}
    for file in files:
        foreign = read_foreign(file)
        if (block := foreign.layer if layer is None else layer) is None:
            raise InputError(f"{file} does not say which block it reads. Give --layer.")
        if block in coders:
            raise InputError(f"{file} is a second autoencoder for block {block}. Give only one for each block.")
        (block,) = choose_layers(model, block)
        width = model.hidden_states(model.network.noise(), [block])[block].shape[-1]
        if foreign.coder.width != width:
            raise InputError(
                f"{file} reads tokens of width {foreign.coder.width}, but those of {model.name} have width {width}. "
                "Give the model that it was trained on."
            )
        coders[block] = foreign.coder
        if foreign.library == KIM and "with your" not in model.preprocess.origin:  # the user has not overridden it
            theirs = model.preprocess.overridden((224, 224), 0.5, 0.5, "squash")
            model = model.derive(preprocess=replace(theirs, origin=f"that of {KIM}"))
    return Features(coders, model.snapshot(), details={"imported_from": foreign.library}, model=model).on(model)


def measure_imported(run: Run, features: Features, examples: Sequence[Example], batch_size: int, seed: int) -> None:
    """Set the baselines and scores. The features were trained elsewhere, so no image needs to be held out."""
    assert features.model is not None
    if run.progress:
        features.model.announce()
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).tolist()
    activations = Activations(features.model, examples, list(features), batch_size)
    measure_features(run, features, activations, order, order[::-1][:SCORED_IMAGES])
