"""`fit_probe`: a head for a model that has none."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitscope.api.model_folders import check_model_folder
from vitscope.api.models import ModelLike, load
from vitscope.data.dataset import check_files, check_labels, read_data
from vitscope.data.synsets import readable
from vitscope.errors import InputError
from vitscope.models import probe
from vitscope.models.model import Model
from vitscope.models.passes import predict
from vitscope.models.requirements import require_plain_vit
from vitscope.runs.results import Table, Viewable
from vitscope.runs.run import Out, Run


@dataclass(frozen=True)
class Probe(Viewable):
    """A backbone with a fitted head.

    model:              the two together.
    images:             how many it was fitted on.
    train_accuracy:     on those. With several labels, the share of all yes-or-no decisions that are right.
    held_out_accuracy:  on the fifth that chose the penalty; None when no class has five images.
    penalty:            the weight of the L2 term.
    """

    model: Model
    images: int
    train_accuracy: float
    held_out_accuracy: float | None
    penalty: float

    def summary(self) -> dict[str, Any]:
        """The figures, as JSON."""
        return {name: value for name, value in vars(self).items() if name != "model"}

    def view(self) -> list[Table | str]:
        held_out = "" if self.held_out_accuracy is None else f", {self.held_out_accuracy:.1%} on a held-out fifth"
        outputs, measure = ("labels", "Accuracy per label") if self.model.link == "sigmoid" else ("classes", "Accuracy")
        return [
            f"{self.model.num_outputs} {outputs}, {self.images} images.",
            f"{measure}: {self.train_accuracy:.1%} in training{held_out}.",
        ]

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write the head, so that `load(out)` gives the model.

        out: the folder for it.
        """
        folder = Path(out).expanduser()
        check_model_folder(folder, probe.PROBE, self.model.probed)
        probe.save_probe(folder, self.model, self.summary())
        self.model.note_saved_in(folder)


def fit_probe(
    model: ModelLike,
    data: Any,
    out: Out = None,
    *,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
    multi_label: bool = False,
) -> Probe:
    """Fit logistic regression on a model's pooled features.

    The L2 penalty is chosen on a held-out fifth of the images, and the head is then fitted on all of them.

    model:       anything that `load` takes. A head that it has is left out.
    data:        labelled images.
    out:         a folder, from which `load` gives the backbone with this head. A run that is stopped resumes.
    batch_size:  images for each pass through the model.
    limit:       use a random sample of this many images.
    seed:        for that sample, and for the held-out fifth.
    progress:    whether to show progress.
    multi_label: fit a yes or no for each label. An image then has any number of labels, as in "cat;dog".
    """
    with Run(out, "probe", progress) as run:
        examples = read_data(data, limit, seed, split="train", progress=progress)
        if not multi_label:
            check_labels(examples)
        read_targets = probe.multi_label_targets if multi_label else probe.class_targets
        names, classes = read_targets([example.label for example in examples])
        given = require_plain_vit(load(model))
        backbone = (given.probed or given).derive(preprocess=given.preprocess)
        if run.folder:
            check_model_folder(run.folder, probe.PROBE, backbone)
        check_files(examples, backbone.preprocess, masks=False, progress=progress)
        if progress:
            backbone.announce()

        features = predict(run, probe.without_head(backbone), examples, batch_size, "Reading features")
        if features.ndim != 2 or not features.isfinite().all():
            raise InputError(f"{backbone.name} does not give one finite vector for each image. Try --dtype float32.")
        penalty, held_out = probe.choose_penalty(features, classes, seed)
        head = probe.fit_head(features, classes, penalty)
        accuracy = probe.accuracy(head(features), classes)
        fitted = probe.with_probe(backbone, head, list(map(readable, names)), "sigmoid" if multi_label else "softmax")
        result = Probe(fitted, len(examples), accuracy, held_out, penalty)
        run.save(result)
    return result
