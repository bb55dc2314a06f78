"""Two classifiers on the same images: which is better, where, and on which images they differ."""

from dataclasses import replace
from typing import Any

from vitscope.api.models import ModelLike, load
from vitscope.audits.class_matching import check_classifier, match_classes
from vitscope.audits.comparison import compare_classifiers
from vitscope.audits.comparison_result import Comparison
from vitscope.data.dataset import check_labels, read_data
from vitscope.data.example import Example
from vitscope.errors import InputError, check_counts
from vitscope.models.model import Model
from vitscope.runs.run import Out, Run
from vitscope.targets.resolving import class_index


def compare(
    a: ModelLike,
    b: ModelLike,
    data: Any,
    out: Out = None,
    *,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
    shared: bool | None = None,
) -> Comparison:
    """Compare any two classifiers, with a paired test and the images on which they differ.

    a, b:        anything that `load` takes. They are the result's `before` and `after`. Their classes are matched by
                 name, and each model keeps its own preprocessing.
    data:        the images, with groups or without. Without labels, the result has only their agreement and the
                 images on which they differ.
    out:         a folder for comparison.html and comparison.json. A run that is stopped resumes.
    batch_size:  images for each pass through a model.
    limit:       use a random sample of this many images.
    seed:        for that sample.
    progress:    whether to show progress.
    shared:      under torchrun, share the images among the processes. All must call it, and each gets the whole
                 result. By default it does, unless your script has set up a process group of its own.
    """
    check_counts(batch_size=batch_size)
    examples = read_data(data, limit, seed, progress=progress)
    before, after = load(a), load(b)
    _check_preprocessing(before, after, examples[0])
    with Run(out, "compare", progress, before.device, shared) as run:
        if run.progress:
            before.announce()
            after.announce()
        result = Comparison.of(compare_classifiers(run, before, after, examples, batch_size))
        run.save(result)
    return result


def _check_preprocessing(before: Model, after: Model, example: Example) -> None:
    alike = replace(before.preprocess, origin="") == replace(after.preprocess, origin="")
    if not alike and example.read(before.preprocess).photo is None:
        raise InputError(
            "The images are preprocessed tensors, and the two models preprocess differently. Give files or PIL images."
        )


def compare_models(
    before: ModelLike,
    after: ModelLike,
    data: Any,
    out: Out = None,
    *,
    cue_only: Any = None,
    target: int | str | None = None,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """The figures of `compare` for a model and its edit, with no page and no heatmaps.

    before, after:  two models with the same classes. If their names differ, they are taken to be in one order.
    data:           labelled images, with groups or without.
    out:            a folder for report.json, which may be the edit's own. A run that is stopped resumes.
    cue_only:       images that show a class's cue without the class. The result then has the ROC-AUC and the average
                    precision with which the class's score tells its real images from these.
    target:         that class. By default, the one that the first model most often sees in them.
    batch_size:     images for each pass through a model.
    limit:          use a random sample of this many images, and of as many cues.
    seed:           for those samples.
    progress:       whether to show progress.
    """
    with Run(out, "compare", progress) as run:
        examples = read_data(data, limit, seed, progress=progress)
        cues = [] if cue_only is None else read_data(cue_only, limit, seed, progress=progress)
        first, second = load(before), load(after)
        check_classifier(first)
        check_labels(examples)
        index = None if target is None else class_index(first, target, partial=True)
        second = _named_alike(first, second)
        compared = compare_classifiers(run, first, second, examples, batch_size, cues=cues, cue_class=index, shown=0)
        result = Comparison.of(compared, page=False)
        run.save(result)
    return result


def _named_alike(first: Model, second: Model) -> Model:
    """The second model, with the first one's labels if it has as many and its own do not match them."""
    try:
        match_classes(first, second)
    except InputError:
        if second.num_outputs != first.num_outputs:
            raise
        return second.derive(labels=first.labels)
    return second
