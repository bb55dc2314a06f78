"""`fit_probe`: give a backbone a linear head."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vitscope.api.load import ModelLike, announce, load, vision_only
from vitscope.api.model_folders import check_model_folder, source_folders
from vitscope.api.passes import predict
from vitscope.data.dataset import check_files, check_labels, read_data
from vitscope.data.files import make_folder
from vitscope.data.locks import writes
from vitscope.data.synsets import readable
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.probe import CONFIG, choose_penalty, fit_head, save_probe, without_head


@dataclass(frozen=True)
class Probe:
    model: Model
    images: int
    train_accuracy: float
    held_out_accuracy: float | None  # None when no class has five images
    penalty: float

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}


@writes
def fit_probe(
    model: ModelLike,
    data: Any,
    out: str | os.PathLike[str] | None = None,
    *,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Probe:
    """Fit logistic regression on a model's pooled features. `load(out)` then gives the backbone with this head.

    The L2 penalty is chosen on a held-out fifth of the images, and the head is then fitted on all of them.
    """
    examples = read_data(data, limit, seed, split="train")
    check_labels(examples)
    names = sorted(
        {str(example.label) for example in examples}, key=lambda name: (name.isdecimal() and len(name), name)
    )
    if len(names) < 2:
        raise InputError(f"Every image has the label {names[0]!r}. A probe needs two classes or more.")
    backbone = without_head(vision_only(load(model)))
    if out is not None:
        if not backbone.recipe:
            raise InputError(
                "A probe's folder must name its backbone, and a live module has no name. Load it from a folder."
            )
        check_model_folder(Path(out), CONFIG, source_folders(backbone)[1:] if backbone.key else ())
        make_folder(out)

    check_files(examples, backbone.preprocess, masks=False, progress=progress)
    if progress:
        announce(backbone)
    features = predict(backbone, examples, batch_size, "Reading features", progress, None if out is None else Path(out))
    if features.ndim != 2 or not features.isfinite().all():
        raise InputError(f"{backbone.name} does not give one finite vector for each image. Try --dtype float32.")
    index = {name: position for position, name in enumerate(names)}
    classes = torch.tensor([index[str(example.label)] for example in examples])
    penalty, held_out = choose_penalty(features, classes, seed)
    head = fit_head(features, classes, penalty)
    accuracy = (head(features).argmax(1) == classes).float().mean().item()
    fitted = backbone.with_head(head, [readable(name) for name in names])
    fitted.text, fitted.arguments = None, {} if out is None else {"model": os.path.abspath(out)}
    probe = Probe(fitted, len(examples), accuracy, held_out, penalty)
    if out is not None:
        save_probe(Path(out), fitted, probe.summary())
    return probe
