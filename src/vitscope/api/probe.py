"""`fit_probe`: a head for a model that has none."""

from vitscope.api.models import ModelLike, load
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import check_files, read_data, with_levels_of
from vitscope.data.float_tensors import check_float_tensors
from vitscope.data.listing import check_no_doubts
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.recipes import images_key, model_key, settings_of
from vitscope.models.requirements import require_plain_vit
from vitscope.probes.config import ProbeConfig
from vitscope.probes.fitting import fit, targets_of
from vitscope.probes.probe_result import Probe
from vitscope.probes.stored import PROBE
from vitscope.runs.run import Out, Run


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
    overwrite: bool = False,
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
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        A `Probe` with the accuracies of the head. Its `model` is the new classifier.

    Example:
        ```python
        probe = vitscope.fit_probe("facebook/dinov2-small", "photos/", "probe/")
        print(probe.held_out_accuracy, probe.model.labels)
        ```
    """
    config = ProbeConfig(batch_size=batch_size, limit=limit, seed=seed, multi_label=multi_label)
    with Run(out, "probe", progress, overwrite=overwrite) as run:
        examples = read_data(data, config.limit, config.seed, split="train", progress=progress)
        check_no_doubts(examples)
        labels, classes = targets_of(examples, config.multi_label)
        given = require_plain_vit(load(model))
        check_float_tensors(examples, given.preprocess)
        backbone = (given.probed or given).derive(preprocess=with_levels_of(examples, given.preprocess))
        if run.folder:
            check_model_folder(run.folder, PROBE, backbone)
            data_key = images_key(examples, backbone.preprocess)
            run.will_store(PROBE, labels=labels, base_model=model_key(backbone), data=data_key, **settings_of(config))
        check_files(examples, backbone.preprocess, masks=False, progress=progress)
        if progress:
            backbone.announce()
        result = fit(run, backbone, examples, labels, classes, config)
        run.save(result)
    return result
