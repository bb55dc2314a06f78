"""From other libraries' files to the `Features` of a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.features.collection import Features
from vitscope.features.exchange import KIM, read_foreign
from vitscope.features.measures import measure
from vitscope.models.layers import choose_layers
from vitscope.models.model import Model
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations

SCORED_IMAGES = 64


def read_features(files: Sequence[Path], model: Model, layer: int | None) -> Features:
    """Each file is one block's autoencoder. `layer` names that block, in place of what a file says."""
    coders = {}
    for file in files:
        foreign = read_foreign(file)
        if (block := foreign.layer if layer is None else layer) is None:
            raise InputError(f"{file} does not say which block it reads. Give --layer.")
        if block in coders:
            raise InputError(f"{file} is a second autoencoder for block {block}. Name one folder for each block.")
        (block,) = choose_layers(model, block)
        width = model.hidden_states(model.network.noise(), [block])[block].shape[-1]
        if foreign.coder.width != width:
            raise InputError(
                f"{file} reads width {foreign.coder.width}, and {model.name} has {width}. Give its own model."
            )
        coders[block] = foreign.coder
        if foreign.library == KIM and "with your" not in model.preprocess.origin:
            theirs = model.preprocess.overridden((224, 224), 0.5, 0.5, "squash")
            model = model.derive(preprocess=replace(theirs, origin=f"that of {KIM}"))
    return Features(coders, model.snapshot(), details={"imported_from": foreign.library}, model=model).on(model)


def measure_imported(run: Run, features: Features, examples: Sequence[Example], batch_size: int, seed: int) -> None:
    """Set their baselines and scores. They were trained elsewhere, so any of these images can give the scores."""
    assert features.model is not None
    if run.progress:
        features.model.announce()
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed)).tolist()
    source = Activations(features.model, examples, list(features), batch_size)
    measure(run, features, source, order, order[::-1][:SCORED_IMAGES])
