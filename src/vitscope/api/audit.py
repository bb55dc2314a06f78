"""`audit` finds out whether a model relies on a shortcut, and `load_audit` opens what it saved."""

import os
from collections.abc import Sequence
from pathlib import Path

from vitscope.api.audit_data import (
    check_test_labels,
    read_test_images,
    source_exists,
    source_path,
    stored_test,
    with_columns_of,
)
from vitscope.api.audit_models import audited_model, load_audited, load_helper, load_namer, take_over, token_reader
from vitscope.api.models import ModelLike, load_as_stored
from vitscope.audits import auditing
from vitscope.audits.audit_result import Audit
from vitscope.audits.basis import Basis
from vitscope.audits.checks.checking import run_checks
from vitscope.audits.config import AuditConfig, check_takes_cues_over
from vitscope.audits.cue_selection import select_images, select_test
from vitscope.audits.findings import TestData
from vitscope.audits.given_cues import CueLike, parse_cues
from vitscope.audits.outlining import DrawingOutliner
from vitscope.audits.stored import AUDIT, StoredAudit
from vitscope.audits.survey import Hints
from vitscope.audits.tasks.kinds import task_for
from vitscope.audits.tokens import TokenReader
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.data.float_tensors import check_float_tensors
from vitscope.data.image_keys import check_repeatable, file_keys
from vitscope.data.listing import check_no_doubts
from vitscope.errors import InputError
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
            namer = load_namer(run, config.subject_model, audited) if has_words else None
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
