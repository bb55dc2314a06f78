"""`audit` finds out whether a model relies on a shortcut, and `repair` refits it to do without."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from vitscope.api.audit_data import (
    check_test_labels,
    is_table_file,
    read_test_images,
    source_exists,
    source_path,
    stored_test,
    with_columns_of,
)
from vitscope.api.audit_models import audited_model, load_audited, load_helper, take_over, token_reader
from vitscope.api.models import ModelLike, load_as_stored
from vitscope.audits import auditing, repairing
from vitscope.audits.audit_result import Audit
from vitscope.audits.basis import Basis
from vitscope.audits.checks.checking import run_checks
from vitscope.audits.config import AuditConfig, CueIds, RepairConfig, check_takes_cues_over
from vitscope.audits.cue_selection import select_cues, select_images, select_test
from vitscope.audits.findings import TestData
from vitscope.audits.fine_tuning import check_blocks
from vitscope.audits.given_cues import CueLike, parse_cues
from vitscope.audits.naming import Namer, check_subject_model
from vitscope.audits.outlining import DrawingOutliner
from vitscope.audits.output_fitting import check_has_common_label
from vitscope.audits.records import Records
from vitscope.audits.repair_result import Repair
from vitscope.audits.stored import AUDIT, StoredAudit
from vitscope.audits.stored_repair import REPAIR
from vitscope.audits.survey import Hints
from vitscope.audits.swap_dataset import SwapDataset
from vitscope.audits.swap_folder import check_swaps_folder
from vitscope.audits.tasks.kinds import task_for
from vitscope.audits.tokens import TokenReader
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.data.float_tensors import check_float_tensors
from vitscope.data.image_keys import check_repeatable, file_keys
from vitscope.data.listing import check_no_doubts, origin_of
from vitscope.data.source import Data
from vitscope.errors import InputError
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.heads import linear_head
from vitscope.models.model import Model
from vitscope.models.recipes import images_key, model_key
from vitscope.runs.keys import digest
from vitscope.runs.run import Out, Run


def audit(
    model: ModelLike,
    data: DataLike,
    out: Out = None,
    *,
    test: DataLike | None = None,
    like: Audit | str | os.PathLike[str] | None = None,
    subject: str | os.PathLike[str] | None = AuditConfig.subject,
    cue: CueLike | Sequence[CueLike] | None = AuditConfig.cue,
    effort: int = AuditConfig.effort,
    classes: Sequence[int | str] | None = AuditConfig.classes,
    cue_model: ModelLike | None = AuditConfig.cue_model,
    subject_model: ModelLike = AuditConfig.subject_model,
    batch_size: int = AuditConfig.batch_size,
    limit: int | None = AuditConfig.limit,
    seed: int = AuditConfig.seed,
    progress: bool = True,
    shared: bool | None = None,
) -> Audit:
    """Find out whether a model relies on a shortcut, such as a watermark or the background.

    The audit finds cues, which are things that recur in the images. It tests each cue by swapping it between images of
    different classes, and counting the predictions that flip. It also checks the data for properties that give a class
    away, for duplicates and for doubtful labels.

    Args:
        model: Anything that `load` takes. Its head may predict one class, several labels or one number.
        data: At least 20 images, of two or more classes. If the data have splits, the training split is used. Without
            labels, the model's predictions are used as labels. The columns `mask`, `group` and `clean` are used if
            they exist.
        out: A folder for audit.html, audit.json and the CSV files. `repair` can open it. A run that is stopped resumes.
        test: Labelled images on which to measure the accuracy, and to look for leaks and weak slices. If the data have
            splits, the test split is used.
        like: An earlier audit, or its folder. Its cues, its subject and its ids are used, and no new cues are looked
            for. The model and the images may both differ.
        subject: What the images show, such as "a bird". An image-text model then outlines the subject and names the
            cues. It can also be the JSON file of a drawing from the workbench. With either, the background is ticked
            for repair. Without this or a `mask` column, the subject is only guessed.
        cue: A cue of your own to test, or a list of them. Each is words such as "a ruler", a folder with a mask for
            each image that shows it, a box as left, top, right and bottom in shares of the image, or a drawing.
        effort: Spend up to this many times as many swaps, and test more of the cues.
        classes: Audit only the images of these classes, given by label or by index. If the head predicts several
            labels, audit only these labels, on all the images.
        cue_model: The ViT whose patch tokens are searched for cues, or "self" for the audited model. The default is
            DINOv2-S, unless the audited model is a full-depth DINO or is much smaller.
        subject_model: The image-text model that looks for `subject`, and for a `cue` in words.
        batch_size: The number of images in each pass through a model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample, for the clustering, and for choosing donor images.
        progress: Whether to show progress.
        shared: Under torchrun, whether to divide the images among the processes. Every process must then call this
            function, and each gets the full result. By default they are divided, unless your script has set up a
            process group of its own.

    Returns:
        A verdict, the cues with their measurements, what the checks found, and the model's accuracy and mistakes.

    Example:
        ```python
        audit = vitscope.audit("probe/", "cells/train.csv", "audit/")
        print(audit.verdict)
        for cue in audit.cues:
            print(cue.id, cue.kind, cue.flip_rate, cue.control_rate)
        ```
    """
    config = AuditConfig(
        subject=subject,
        cue=cue,
        effort=effort,
        classes=classes,
        cue_model=cue_model,
        subject_model=subject_model,
        batch_size=batch_size,
        limit=limit,
        seed=seed,
    )
    if like is not None:
        check_takes_cues_over(config)
    finished = like if like is None or isinstance(like, Audit) else StoredAudit.read(Path(like).expanduser())
    given = parse_cues(config.cue)
    examples = read_data(data, split="train", progress=progress)
    for each in given:
        each.check_masks(examples)
    check_no_doubts(examples)
    test = None if test is None else with_columns_of(test, data)
    test_images = read_test_images(test, source_path(data), examples, progress)
    audited = load_audited(model, examples)
    check_repeatable(examples, audited.preprocess)
    for images in (examples, test_images):
        check_float_tensors(images, audited.preprocess)
    with Run(out, "audit", progress, audited.device, shared) as run:
        if run.folder:
            AUDIT.check_replaceable(run.folder)
        if run.progress:
            audited.announce()
        offered = examples
        examples, test_images = select_images(run, audited, examples, config), select_test(audited, test_images, config)
        task = task_for(audited, examples, config.classes)
        check_test_labels(task, test_images)
        files = file_keys(examples, audited.preprocess)
        if finished is None:
            has_words = config.subject_words is not None or any(each.form == "words" for each in given)
            namer = _namer(run, config.subject_model, audited) if has_words else None
            reader = token_reader(audited, config.cue_model)
            drawn = DrawingOutliner(reader, offered).locators(config.subject_drawing, given)
            findings = auditing.audit(run, reader, task, examples, Hints(given, namer, drawn), config)
        else:
            earlier, reader = take_over(finished, audited)
            findings = auditing.audit_like(run, reader, task, examples, earlier, config)
        checks = run_checks(run, findings.survey, findings.cues, test_images, config.batch_size)
        tested = TestData(test_images, None if test is None else source_path(test))
        findings = findings._replace(left_out=len(offered) - len(examples), checks=checks, test=tested)
        result = Audit.of(findings, Basis.of(findings.survey, files), source_path(data))
        run.save(result)
    return result


def load_audit(
    folder: str | os.PathLike[str],
    *,
    model: ModelLike | None = None,
    data: DataLike | None = None,
    progress: bool = True,
) -> Audit:
    """Open a saved audit, together with its model and its images. Neither may have changed since the audit.

    Args:
        folder: The folder that `audit` wrote.
        model: The audited model. Give it if it has moved, or if you passed `audit` an `nn.Module`.
        data: The audited images. Give them if they have moved, or if they were in memory. They are read with the same
            column and split options as in the audit.
        progress: Whether to show progress while the images are checked.

    Returns:
        The same result that `audit` returned.
    """
    stored = StoredAudit.read(Path(folder).expanduser())
    if data is None and not (stored.data and source_exists(stored.data)):
        origin = f"{stored.data}, which has moved" if stored.data else "images in memory"
        raise InputError(f"{folder} was made from {origin}. Say where the images are, with --data.")
    data = stored.with_data_options(stored.data if data is None else data)
    examples = read_data(data, split="train", progress=progress)
    audited = load_audited(audited_model(stored) if model is None else model, examples)
    found_with = stored.basis.cue_model
    if found_with and not found_with.arguments:
        raise InputError(
            f"The cues in {folder} were found with a module in memory, which cannot be loaded by name. "
            "Run the audit again."
        )
    cue_model = None
    if found_with:
        cue_model = load_helper(load_as_stored(found_with, stored.folder, device=audited.device), audited)
    with Run(None, "audit", progress) as run:
        findings = stored.findings(run, TokenReader(audited, cue_model), examples, stored_test(stored))
    files = file_keys(findings.survey.examples, audited.preprocess)
    return Audit.of(findings, Basis.of(findings.survey, files), source_path(data))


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
        namer = _namer(run, config.subject_model, original) if is_new_subject else None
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


class Swaps(SwapDataset):
    """A torch `Dataset` of an audit's images, in which some cues come from a new random donor at every access.

    Train on it, and the model cannot learn the class from those cues: each class is as likely to be the donor's, the
    image's own included. An item is the preprocessed image and its target: the index of its class, a tensor with 0 or 1
    for each of `labels`, or the value of a regression. The draws follow torch's random generator, so they differ
    between epochs and between a DataLoader's workers.

    Args:
        audit: The result of `audit`, or its folder.
        ignore: The cues to swap, as a list or as "C3,C7". By default, those that the audit ticked.
        keep: Instead of `ignore`, the cues that should matter. Everything else is swapped.
        transform: Your own preprocessing. It gets a PIL image of the model's input size.

    Attributes:
        labels: The name of each class, or of each audited label.
        outputs: The model's output for each of `labels`. With several labels, the targets match `logits[:, outputs]`.

    Example:
        ```python
        from torch.utils.data import DataLoader

        audit = vitscope.audit("probe/", "cells/train.csv")
        for images, classes in DataLoader(vitscope.Swaps(audit, ignore=["C0", "C1"]), batch_size=16, shuffle=True):
            print(images.shape, classes)
        ```
    """

    def __init__(
        self,
        audit: Audit | str | os.PathLike[str],
        *,
        ignore: CueIds = RepairConfig.ignore,
        keep: CueIds = RepairConfig.keep,
        transform: Callable[[Image.Image], Any] | None = None,
    ) -> None:
        config = RepairConfig(ignore=ignore, keep=keep)
        if isinstance(audit, Audit):  # its model may be in training by now, and the swaps do not need it
            audit._basis.check_images(audit._findings.survey)
        else:
            audit = load_audit(audit)
        choice = select_cues(audit._findings, config)
        super().__init__(choice.survey, choice.patterns, transform)


class Outliner(DrawingOutliner):
    """Shows what an audit would take for the subject or for a cue, if it were given a drawing.

    It remembers the images that it has seen, so that it answers quickly after each change to a drawing.

    Args:
        model: The model to audit.
        data: The images to audit, which hold those that were drawn on. If they have splits, the training split is used.
        cue_model: As in `audit`.

    Example:
        ```python
        outliner = vitscope.Outliner("probe/", "cells/train.csv")
        masks = outliner.masks("subject.json", ["cells/val/smooth/1.png"])
        ```
    """

    def __init__(
        self, model: ModelLike, data: DataLike, *, cue_model: ModelLike | None = AuditConfig.cue_model
    ) -> None:
        examples = read_data(data, split="train")
        super().__init__(token_reader(load_audited(model, examples), cue_model), examples)


def _namer(run: Run, subject_model: ModelLike, audited: Model) -> Namer:
    loaded = load_helper(subject_model, audited)
    check_subject_model(loaded)
    return Namer(run, loaded, audited.preprocess)
