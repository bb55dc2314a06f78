"""`fit_probe`: a head for a model that has none."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vitscope.api.model_folders import check_model_folder
from vitscope.api.models import ModelLike, load
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import check_files, check_labels, read_data
from vitscope.data.synsets import readable
from vitscope.errors import InputError
from vitscope.models import probe
from vitscope.models.config import ProbeConfig
from vitscope.models.model import Link, Model
from vitscope.models.passes import predict
from vitscope.models.requirements import require_plain_vit
from vitscope.runs.results import Result, Table
from vitscope.runs.run import Out, Run


@dataclass(frozen=True, eq=False)
class Probe(Result):
    """A linear head that was fitted on a frozen backbone.

    Attributes:
        model: The backbone with that head. Every function that takes a model takes it.
        images: The number of images that it was fitted on.
        train_accuracy: Its accuracy on those images.
        held_out_accuracy: The accuracy on a held-out fifth, of a head fitted on the rest. None with too few images.
        penalty: The L2 penalty that did best on that fifth.
    """

    model: Model
    images: int
    train_accuracy: float
    held_out_accuracy: float | None
    penalty: float

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in super().summary().items() if name != "model"}

    def view(self) -> list[Table | str]:
        held_out = "" if self.held_out_accuracy is None else f", {self.held_out_accuracy:.1%} on a held-out fifth"
        outputs, measure = ("labels", "Accuracy per label") if self.model.link == "sigmoid" else ("classes", "Accuracy")
        return [
            f"{self.model.num_outputs} {outputs}, {self.images} images.",
            f"{measure}: {self.train_accuracy:.1%} in training{held_out}.",
        ]

    def _write(self, folder: Path) -> None:
        check_model_folder(folder, probe.PROBE, self.model.probed)
        probe.save_probe(folder, self.model, self)
        self.model.note_saved_in(folder)


def fit_probe(
    model: ModelLike,
    data: DataLike,
    out: Out = None,
    *,
    batch_size: int = ProbeConfig.batch_size,
    limit: int | None = ProbeConfig.limit,
    seed: int = ProbeConfig.seed,
    progress: bool = True,
    multi_label: bool = ProbeConfig.multi_label,
) -> Probe:
    """Turn a backbone into a classifier, by fitting logistic regression on its pooled features.

    The L2 penalty is chosen on a held-out fifth of the images, and the head is then fitted on all of them.

    Args:
        model: Anything that `load` takes. If it has a head, the new head replaces it.
        data: Labelled images.
        out: A folder to save the head in. `load(out)` then returns the new classifier. An interrupted run resumes.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample, and for the held-out fifth.
        progress: Whether to show progress.
        multi_label: Fit a separate yes or no for each label. An image then has any number of labels, as in "cat;dog".

    Returns:
        A `Probe` with the accuracies of the head. Its `model` is the new classifier.

    Example:
        ```python
        probe = vitscope.fit_probe("facebook/dinov2-small", "photos/", "probe/")
        print(probe.held_out_accuracy, probe.model.labels)
        ```
    """
    config = ProbeConfig(batch_size=batch_size, limit=limit, seed=seed, multi_label=multi_label)
    with Run(out, "probe", progress) as run:
        examples = read_data(data, config.limit, config.seed, split="train", progress=progress)
        if not config.multi_label:
            check_labels(examples)
        read_targets = probe.multi_label_targets if config.multi_label else probe.class_targets
        names, classes = read_targets([example.label for example in examples])
        given = require_plain_vit(load(model))
        backbone = (given.probed or given).derive(preprocess=given.preprocess)
        if run.folder:
            check_model_folder(run.folder, probe.PROBE, backbone)
        check_files(examples, backbone.preprocess, masks=False, progress=progress)
        if progress:
            backbone.announce()

        features = predict(run, probe.without_head(backbone), examples, config.batch_size, "Reading features")
        if features.ndim != 2 or not features.isfinite().all():
            raise InputError(
                f"{backbone.name} does not return one finite feature vector for each image. Try --dtype float32."
            )
        penalty, held_out = probe.choose_penalty(features, classes, config.seed)
        head = probe.fit_head(features, classes, penalty)
        accuracy = probe.accuracy(head(features), classes)
        link: Link = "sigmoid" if config.multi_label else "softmax"
        fitted = probe.with_probe(backbone, head, list(map(readable, names)), link)
        result = Probe(fitted, len(examples), accuracy, held_out, penalty)
        run.save(result)
    return result
