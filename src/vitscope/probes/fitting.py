"""Fitting a linear head on a frozen backbone, by L2-regularised logistic regression."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.data.copies import first_copies, miniatures, with_cases
from vitscope.data.dataset import check_labels
from vitscope.data.example import Example
from vitscope.data.label_sets import check_not_lists, label_sets
from vitscope.data.listing import case_of
from vitscope.data.synsets import readable
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.passes import collect_several
from vitscope.probes.config import ProbeConfig
from vitscope.probes.head import ends_in_activation, feature_model, linear_layer, with_probe
from vitscope.probes.probe_result import Probe
from vitscope.probes.stored import backbone_snapshot
from vitscope.runs.run import Run
from vitscope.tracing.hooks import differentiable

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)


def fit(
    run: Run, backbone: Model, examples: Sequence[Example], labels: list[str], classes: Tensor, config: ProbeConfig
) -> Probe:
    """Choose the penalty on a held-out fifth, then fit on all images. `labels` and `classes` are from `targets_of`."""
    skips_activation = ends_in_activation(backbone)
    headless = feature_model(backbone, skips_activation)

    def read(pixels: Tensor) -> list[Tensor]:
        return [headless.predict(pixels, config.batch_size), miniatures(backbone.preprocess.to_rgb(pixels))]

    features, small = collect_several(run, headless, examples, config.batch_size, "Reading the features", read)
    if features.ndim != 2 or not features.isfinite().all():
        raise InputError(
            f"{backbone.name} does not return one finite feature vector for each image. Try --dtype float32."
        )
    relatives = with_cases(first_copies(small), list(map(case_of, examples)))
    is_held_out = held_out_rows(classes, config.seed, relatives.tolist())
    penalty, held_out = choose_penalty(features, classes, is_held_out)
    has_label = classes.bool() if config.multi_label else F.one_hot(classes).bool()
    untested = [label for label, is_tested in zip(labels, has_label[is_held_out].any(0), strict=True) if not is_tested]
    head = fit_head(features, classes, penalty)
    train_accuracy = accuracy(head(features), classes)
    model = with_probe(backbone, head, labels, "sigmoid" if config.multi_label else "softmax", skips_activation)
    return Probe(model, len(examples), train_accuracy, held_out, untested, penalty, backbone_snapshot(model))


def targets_of(examples: Sequence[Example], multi_label: bool) -> tuple[list[str], Tensor]:
    """Return the names of the head's outputs, and what the head should predict for each image."""
    if not multi_label:
        check_labels(examples)
        check_not_lists([example.label for example in examples])
    read_targets = multi_label_targets if multi_label else class_targets
    names, classes = read_targets([example.label for example in examples])
    return [readable(name) for name in names], classes


def class_targets(labels: Sequence[object]) -> tuple[list[str], Tensor]:
    """Return the class names, and each image's class index."""
    names = _sorted_names(map(str, labels))
    if len(names) < 2:
        raise InputError(f"Every image has the label {names[0]!r}. A probe needs two classes or more.")
    index = {name: position for position, name in enumerate(names)}
    return names, torch.tensor([index[str(label)] for label in labels])


def multi_label_targets(labels: Sequence[object]) -> tuple[list[str], Tensor]:
    """Return the label names, and (images, labels) of 0 or 1."""
    present = label_sets(labels, ", or leave out --multi-label")
    if not (names := _sorted_names(name for of_image in present for name in of_image)):
        raise InputError(
            "No image has a label. Give a table whose label column lists each image's labels, as in cat;dog, "
            "or give --label-column a column of 0 and 1 for each label, as in cat,dog."
        )
    if everywhere := set.intersection(*present):
        raise InputError(f"Every image has the label {min(everywhere)!r}. Add images without it, or leave it out.")
    return names, torch.tensor([[float(name in of_image) for name in names] for of_image in present])


def _sorted_names(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (name.isdecimal() and len(name), name))


def accuracy(logits: Tensor, classes: Tensor) -> float:
    """Return the accuracy. With several labels for each image, it is the share of correct yes-or-no decisions."""
    return ((logits > 0 if classes.ndim == 2 else logits.argmax(1)) == classes).float().mean().item()


def _loss(logits: Tensor, classes: Tensor) -> Tensor:
    if classes.ndim == 2:
        return F.binary_cross_entropy_with_logits(logits, classes, reduction="none").sum(1).mean()
    return F.cross_entropy(logits, classes)


def fit_head(features: Tensor, classes: Tensor, penalty: float) -> nn.Linear:
    """L2-regularised logistic regression. The features' centring and scale are folded into the layer.

    `classes` comes from `class_targets` or `multi_label_targets`.
    """
    outputs = classes.shape[1] if classes.ndim == 2 else int(classes.max()) + 1
    mean, scale = features.mean(0), features.std(0).square().mean().sqrt().clamp_min(1e-12)
    inputs = (features - mean) / scale
    with differentiable():
        weight = torch.zeros(outputs, features.shape[1], requires_grad=True)
        bias = torch.zeros(len(weight), requires_grad=True)
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            value = _loss(F.linear(inputs, weight, bias), classes) + penalty / 2 * weight.square().sum()
            value.backward()
            return value

        optimiser.step(loss)
    folded = weight.detach() / scale
    return linear_layer({"weight": folded, "bias": bias.detach() - folded @ mean})


def _fifth(classes: Tensor, seed: int, are_cases: bool) -> Tensor:
    """Return which rows are in a random fifth of each class or set of labels.

    A class of two to four gives one, unless the rows are single images and no class has five.
    """
    strata = classes.unique(dim=0, return_inverse=True)[1]
    held_out, sizes = torch.zeros(len(classes), dtype=torch.bool), strata.bincount()
    order = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))
    tests_small_classes = classes.ndim == 1 and (are_cases or sizes.max() >= 5)
    for stratum in strata.unique():
        rows = order[strata[order] == stratum]
        held_out[rows[-1:] if tests_small_classes and 1 < len(rows) < 5 else rows[4::5]] = True
    if classes.ndim == 2:  # most sets of labels may be rare
        held_out[order[sizes[strata[order]] < 5][4::5]] = True
    return held_out


def held_out_rows(classes: Tensor, seed: int, relatives: Sequence[int] = ()) -> Tensor:
    """Return whether each image is in the held-out fifth.

    `relatives` gives each image's first copy, or the first image of its patient. They are held out together.
    """
    leaders = torch.tensor(relatives or range(len(classes)))
    rows, places = leaders.unique(return_inverse=True)
    held_out = _fifth(classes[rows], seed, len(rows) < len(classes))[places]
    if classes.ndim == 1 and len(classes[~held_out].unique()) < len(classes.unique()):  # a class went with its cases
        held_out &= torch.isin(leaders, leaders[~torch.isin(classes, classes[~held_out])], invert=True)
    return held_out


def choose_penalty(features: Tensor, classes: Tensor, held_out: Tensor) -> tuple[float, float | None]:
    """Return the penalty with the lowest loss on the `held_out` images, and its accuracy."""
    if not held_out.any():
        return PENALTIES[1], None
    logits = {
        penalty: fit_head(features[~held_out], classes[~held_out], penalty)(features[held_out]) for penalty in PENALTIES
    }
    best = min(PENALTIES, key=lambda penalty: _loss(logits[penalty], classes[held_out]).item())
    return best, accuracy(logits[best], classes[held_out])
