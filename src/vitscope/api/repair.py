"""`repair` refits a model to do without a shortcut that an audit found."""

import os
from pathlib import Path

from vitscope.api.audit import load_audit
from vitscope.api.audit_data import (
    check_test_labels,
    is_table_file,
    read_test_images,
    source_path,
)
from vitscope.api.audit_models import load_namer
from vitscope.api.models import ModelLike
from vitscope.audits import repairing
from vitscope.audits.audit_result import Audit
from vitscope.audits.config import CueIds, RepairConfig
from vitscope.audits.cue_selection import select_cues
from vitscope.audits.fine_tuning import check_blocks
from vitscope.audits.output_fitting import check_has_common_label
from vitscope.audits.records import Records
from vitscope.audits.repair_result import Repair
from vitscope.audits.stored_repair import REPAIR
from vitscope.audits.swap_folder import check_swaps_folder
from vitscope.data.aliases import DataLike
from vitscope.data.float_tensors import check_float_tensors
from vitscope.data.listing import origin_of
from vitscope.data.source import Data
from vitscope.errors import InputError
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.heads import linear_head
from vitscope.models.recipes import images_key, model_key
from vitscope.runs.keys import digest
from vitscope.runs.run import Out, Run


def repair(
    audit: Audit | str | os.PathLike[str],
    out: Out = None,
    *,
    ignore: CueIds = RepairConfig.ignore,
    keep: CueIds = RepairConfig.keep,
    subject: str | None = RepairConfig.subject,
    test: DataLike | None = None,
    blocks: int = RepairConfig.blocks,
    swaps_to: Out = None,
    subject_model: ModelLike = RepairConfig.subject_model,
    batch_size: int = RepairConfig.batch_size,
    seed: int = RepairConfig.seed,
    progress: bool = True,
    shared: bool | None = None,
    overwrite: bool = False,
) -> Repair:
    """Refit a model's head to ignore some cues, by training it on images in which they are swapped between classes.

    Only real images can show that a repair helped, so give `test` if you can. If the repair fails, the original head is
    kept. Give at most one of `ignore`, `keep` and `subject`. By default, the cues that the audit ticked are
    swapped.

    Args:
        audit: The result of `audit`, or its folder.
        out: A folder for the new weights, repair.html, and report.html for a reviewer. `load` opens it as a model.
            A run that is stopped resumes.
        ignore: The cues that the model should ignore, as a list or as "C3,C7".
        keep: The cues that should matter. Everything else in the images is swapped.
        subject: What should matter, such as "a bird". An image-text model finds it, and everything else is swapped.
        test: Labelled images on which to compare the original and the repaired model. Nothing is trained on them. They
            decide the outcome, and copies of audited images are left out. If the data have splits, the test split is
            used.
        blocks: Also fine-tune this many of the last blocks, and keep them if they beat the new head alone.
        swaps_to: A folder in which to write the swapped images and swaps.csv, for your own training.
        subject_model: The image-text model that looks for `subject`.
        batch_size: The number of images in each pass through the model.
        seed: The seed for choosing the held-out images and the donor images.
        progress: Whether to show progress.
        shared: Under torchrun, whether to divide the work among the processes, as in `audit`.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The outcome, the accuracies before and after, and in `.model` the repaired model.

    Example:
        ```python
        audit = vitscope.audit("probe/", "cells/train.csv")
        repair = vitscope.repair(audit, "repaired/", ignore=["C0", "C1"], test="cells/test.csv")
        print(repair.verdict, repair.test.before.worst_group, repair.test.after.worst_group)
        ```
    """
    config = RepairConfig(
        ignore=ignore,
        keep=keep,
        subject=subject,
        subject_model=subject_model,
        blocks=blocks,
        batch_size=batch_size,
        seed=seed,
    )
    if isinstance(audit, Audit):
        audit._basis.check(audit._findings.survey)
    else:
        audit = load_audit(audit, progress=progress)
    findings = audit._findings
    column = origin_of(findings.survey.examples[0]).options.get("label_column")
    if (
        test is not None and audit.task != "one class" and is_table_file(test)
    ):  # another column could pass for those labels
        test = Data.of(test).with_defaults({"label_column": column})
    test_images = read_test_images(test, audit._data, findings.survey.examples, progress)
    original = findings.survey.model
    head = linear_head(original)
    check_float_tensors(test_images, original.preprocess)
    check_blocks(original, config.blocks)
    check_has_common_label(findings.survey)
    findings.survey.check_cue_places()
    check_test_labels(findings.survey.task, test_images)
    if swaps_to is not None:
        sources = [audit._data, None if test is None else source_path(test)]
        check_swaps_folder(Path(swaps_to).expanduser(), sources, [*findings.survey.examples, *test_images])
    with Run(out, "repair", progress, original.device, shared, overwrite=overwrite) as run:
        if run.folder:
            check_model_folder(run.folder, REPAIR, original if original.provenance.arguments else None)
        if run.progress:
            original.announce()
        is_new_subject = config.subject not in (None, findings.subject)
        namer = load_namer(run, config.subject_model, original) if is_new_subject else None
        choice = select_cues(findings, config, namer)
        if run.folder:
            run.will_store(
                REPAIR,
                cues=choice.ids,
                cue_places=digest(*(cells.tobytes() for cells in choice.survey.layout.maps), sorted(choice.patterns)),
                base_model=model_key(original),
                data=images_key(choice.survey.examples, original.preprocess),
                blocks=config.blocks,
                seed=config.seed,
                outcome="a new head",
            )
        repaired = repairing.repair(run, choice, head, test_images, config)
        records = Records.of(choice.survey, repaired.model, audit._data, test_images)
        result = Repair.of(repaired, choice, audit._basis, config.blocks, records)
        if not result.has_new_head:
            try:
                run.will_store(REPAIR, outcome="the original head")
            except InputError as error:  # the same repair was kept before, for instance with no test images
                raise InputError(f"{result.verdict} {error}") from error
        run.save(result)
    if swaps_to is not None and run.group.is_main:  # after the run, since it may be the same folder
        result.save_swaps(swaps_to, progress=run.progress)
    return result
