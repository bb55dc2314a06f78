"""Whether a model cheats, and a model that does not: `audit` and `repair`."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vitscope.api.model_folders import check_model_folder
from vitscope.api.models import ModelLike, load, load_as_stored
from vitscope.audits import auditing, repairing
from vitscope.audits.audit_result import Audit
from vitscope.audits.class_matching import check_classifier
from vitscope.audits.cue_selection import check_one_choice, chosen_cues, of_classes
from vitscope.audits.fine_tuning import check_blocks
from vitscope.audits.repair_result import Repair
from vitscope.audits.stored import AUDIT, REPAIR, StoredAudit
from vitscope.audits.subject import NAMING_MODEL, check_namer
from vitscope.audits.tokens import CUE_MODEL, TokenReader, supplies_own_tokens
from vitscope.data.dataset import check_files, read_data, sample
from vitscope.data.example import Example
from vitscope.data.hub import is_hub_name
from vitscope.data.listing import origin_of
from vitscope.data.source import Data
from vitscope.errors import InputError, check_counts
from vitscope.models.heads import linear_head
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.model import Model
from vitscope.models.requirements import require_plain_vit
from vitscope.runs.run import Out, Run
from vitscope.targets.labels import classes_of

CueIds = str | Iterable[str] | None


def audit(
    model: ModelLike,
    data: Any,
    out: Out = None,
    *,
    subject: str | None = None,
    classes: Sequence[int | str] | None = None,
    cue_model: ModelLike | None = None,
    subject_model: ModelLike = NAMING_MODEL,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
    shared: bool | None = None,
) -> Audit:
    """Find what recurs in the images, and measure by swaps whether the model depends on it.

    model:          a classifier: anything that `load` takes.
    data:           images of two classes or more; of a folder with splits, train/. Without labels, the predictions
                    are used. The columns `mask`, `group` and `clean` are used where they exist.
    out:            a folder for audit.html and audit.json, which `repair` takes. A run that is stopped resumes.
    subject:        what the images are of, as in "a bird". An image-text model then names the cues, and ticks the rest.
    classes:        only the images of these, by label or index.
    cue_model:      the ViT in whose tokens cues are found, or "self". By default DINOv2-S, unless the model is a whole
                    DINO or is much smaller.
    subject_model:  the image-text model for `subject`.
    batch_size:     images for each pass through a model.
    limit:          use a random sample of this many images.
    seed:           for that sample, the clustering and the donors.
    progress:       whether to show progress.
    shared:         under torchrun, share the images among the processes. All must call it, and each gets the whole
                    result. By default it does, unless your script has set up a process group of its own.
    """
    check_counts(batch_size=batch_size, limit=limit)
    examples, audited = read_data(data, split="train", progress=progress), _classifier(model)
    with Run(out, "audit", progress, audited.device, shared) as run:
        if run.folder:
            AUDIT.check_replaceable(run.folder)
        if run.progress:
            audited.announce()
        examples = sample(of_classes(run, audited, examples, classes, batch_size) if classes else examples, limit, seed)
        named = None if subject is None else (subject, _namer(subject, subject_model, audited))
        findings = auditing.audit(run, _reader(audited, cue_model), examples, named, batch_size, seed)
        result = Audit.of(findings, _path_of(data))
        run.save(result)
    return result


def load_audit(
    folder: str | os.PathLike[str], *, model: ModelLike | None = None, data: Any = None, progress: bool = True
) -> Audit:
    """Open a folder from `audit`, with its model and its images. Both must be as they were.

    folder:    that folder.
    model:     the audited model, if it was a live module, or has moved.
    data:      the audited images, if they were in memory, or have moved. They are read with the audit's options.
    progress:  whether to show progress while the images are checked.
    """
    stored = StoredAudit.read(Path(folder).expanduser())
    if data is None and not (stored.data and _is_there(stored.data)):
        origin = f"{stored.data}, which has moved" if stored.data else "images in memory"
        raise InputError(f"{folder} was made from {origin}. Say where the images are, with --data.")
    data = stored.reading(stored.data if data is None else data)
    audited = _classifier(audited_model(stored) if model is None else model)
    if stored.cue_model and not stored.cue_model.arguments:
        raise InputError(f"The cues of {folder} are from a live module, which has no name to load. Audit again.")
    source = load_as_stored(stored.cue_model, stored.folder, device=audited.device) if stored.cue_model else None
    with Run(None, "audit", progress) as run:
        findings = stored.findings(run, TokenReader(audited, source), read_data(data, split="train", progress=progress))
    return Audit.of(findings, _path_of(data))


def audited_model(stored: StoredAudit, **options: Any) -> Model:
    """`options` are those of `load`."""
    if not stored.model.arguments:
        raise InputError(f"{stored.folder} was made for a live module, which has no name to load. Give it as --model.")
    return load_as_stored(stored.model, stored.folder, **options)


def repair(
    audit: Audit | str | os.PathLike[str],
    out: Out = None,
    *,
    ignore: CueIds = None,
    keep: CueIds = None,
    subject: str | None = None,
    test: Any = None,
    blocks: int = 0,
    swaps_to: Out = None,
    subject_model: ModelLike = NAMING_MODEL,
    batch_size: int = 8,
    seed: int = 0,
    progress: bool = True,
    shared: bool | None = None,
) -> Repair:
    """Swap cues between the classes, and refit the model's head until they do not matter.

    The settings are chosen on held-out images of the audit. If the repair does not help there, the head is kept.
    Give at most one of `ignore`, `keep` and `subject`. With none, the cues that the audit ticked are swapped.

    audit:          the result of `audit`, or its folder.
    out:            a folder for repair.html, from which `load` gives the model. A run that is stopped resumes.
    ignore:         the cues that should not matter, as a list or as "C3,C7".
    keep:           the cues that should matter. All else in the images is swapped.
    subject:        what should matter, as in "a bird". An image-text model finds it, and all else is swapped.
    test:           labelled images on which to compare the two models; of a folder with splits, test/. They choose
                    nothing.
    blocks:         also train this many of the last blocks, and keep them if they beat the new head alone.
    swaps_to:       a folder for the swapped images and swaps.csv, for training of your own.
    subject_model:  the image-text model for `subject`.
    batch_size:     images for each pass through the model.
    seed:           for the held-out images and the donors.
    progress:       whether to show progress.
    shared:         as in `audit`.
    """
    check_counts(batch_size=batch_size)
    check_one_choice(ignore=ignore, keep=keep, subject=subject)
    audit = audit if isinstance(audit, Audit) else load_audit(audit, progress=progress)
    findings, test_images = audit._findings, _test_images(test, audit, progress)
    original = findings.survey.model
    head = linear_head(original)
    check_blocks(original, blocks)
    classes_of(original, test_images)  # it raises for a label that the model lacks
    with Run(out, "repair", progress, original.device, shared) as run:
        if run.folder:
            check_model_folder(run.folder, REPAIR, original if original.provenance.arguments else None)
        if run.progress:
            original.announce()
        named = None
        if subject is not None and subject != findings.subject:
            named = subject, _namer(subject, subject_model, original)
        choice = chosen_cues(run, findings, ignore, keep, subject, named)
        check_files(test_images, original.preprocess, masks=False, progress=run.progress and bool(test_images))
        repaired = repairing.repair(run, choice.survey, head, choice.patterns, test_images, blocks, batch_size, seed)
        result = Repair.of(repaired, choice, blocks)
        run.save(result)
        if swaps_to is not None and run.group.is_main:
            result.save_swaps(swaps_to, progress=run.progress)
    return result


def _classifier(model: ModelLike) -> Model:
    loaded = with_fixed_size(require_plain_vit(load(model)))
    check_classifier(loaded)
    if loaded.link == "none" or (loaded.link == "sigmoid" and not loaded.text):
        raise InputError(f"{loaded.name} does not choose one class for an image. Audit a model that does, or a probe.")
    return loaded


def _reader(model: Model, cue_model: ModelLike | None) -> TokenReader:
    if cue_model == "self" or (cue_model is None and supplies_own_tokens(model)):
        return TokenReader(model, None)
    return TokenReader(model, _beside(CUE_MODEL if cue_model is None else cue_model, model))


def _namer(subject: str, subject_model: ModelLike, model: Model) -> Model:
    if not subject.strip():
        raise InputError("The subject is empty. Say what the images are of, as in --subject 'a bird'.")
    namer = _beside(subject_model, model)
    check_namer(namer)
    return namer


def _beside(helper: ModelLike, model: Model) -> Model:
    """On the audited model's device."""
    loaded = helper if isinstance(helper, Model) else load(helper, device=model.device)
    return with_fixed_size(require_plain_vit(loaded))


def _path_of(data: Any) -> str | None:
    source = Data.of(data).source
    if is_hub_name(source):
        return source
    return os.path.abspath(os.path.expanduser(source)) if isinstance(source, str | os.PathLike) else None


def _is_there(source: str) -> bool:
    return is_hub_name(source) or os.path.exists(source) or bool(glob.glob(source))


def _test_images(test: Any, audit: Audit, progress: bool) -> Sequence[Example]:
    """Another split of the audited data has the same columns."""
    if test is None:
        return []
    data = Data.of(test)
    if audit._data and _path_of(data) == audit._data:
        data = data.with_defaults(origin_of(audit._findings.survey.examples[0]).options | {"split": None})
    return read_data(data, split="test", progress=progress)
