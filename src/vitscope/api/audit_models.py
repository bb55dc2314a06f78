"""Loading the models of an audit: the classifier, and those that help to find its cues."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from vitscope.api.models import ModelLike, load, load_as_stored
from vitscope.audits.audit_result import Audit
from vitscope.audits.earlier import Earlier
from vitscope.audits.naming import Namer, check_subject_model
from vitscope.audits.stored import StoredAudit
from vitscope.audits.tasks.kinds import task_kind
from vitscope.audits.tokens import CUE_MODEL, TokenReader, supplies_own_tokens
from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.input_sizes import with_fixed_size
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance
from vitscope.models.requirements import require_plain_vit
from vitscope.runs.run import Run

_TRIED = 8  # images of each label, to see whether an output is a logit
_CLEARLY_NEGATIVE = -0.5
_NUMBER = re.compile(r"-?[\d.,]+")


def with_two_sides(model: Model, examples: Sequence[Example]) -> Model:
    """One yes-or-no output is two classes."""
    if model.num_outputs != 1 or model.labels is None or model.text or model.structure.task != "classes":
        return model
    is_yes_or_no = model.link != "none" or _is_logit(model, examples)
    return load(model, labels=["class 0", "class 1"]) if is_yes_or_no else model


def _is_logit(model: Model, examples: Sequence[Example]) -> bool:
    """With two labels, a logit is well below 0 for one of them. A regression on 0 and 1 is not."""
    labels = {str(example.label) for example in examples if example.label is not None}
    if len(labels) != 2 or (labels != {"0", "1"} and all(map(_NUMBER.fullmatch, labels))):
        return False

    def typical_output(label: str) -> float:
        tried = sample([example for example in examples if str(example.label) == label], _TRIED, seed=0)
        return median(float(model.predict(example.read(model.preprocess).pixels[None])) for example in tried)

    return min(map(typical_output, labels)) < _CLEARLY_NEGATIVE


def load_audited(model: ModelLike, examples: Sequence[Example]) -> Model:
    loaded = with_two_sides(with_fixed_size(require_plain_vit(load(model))), examples)
    task_kind(loaded)  # raises for a model that predicts nothing
    return loaded


def audited_model(stored: StoredAudit, **options: Any) -> Model:
    """Load the model that a saved audit names. The `options` are those of `load`."""
    if not stored.basis.model.arguments:
        raise InputError(
            f"{stored.folder} was made for a module in memory, which cannot be loaded by name. Give it as --model."
        )
    return load_as_stored(stored.basis.model, stored.folder, **options)


def load_helper(helper: ModelLike, audited: Model) -> Model:
    """Load a second model on the audited model's device. It uses mixed precision only if that model may."""
    loaded = helper if isinstance(helper, Model) else load(helper, device=audited.device)
    if not audited.mixed_precision:
        loaded = loaded.derive(mixed_precision=False)
    return with_fixed_size(require_plain_vit(loaded))


def token_reader(model: Model, cue_model: ModelLike | None) -> TokenReader:
    if cue_model == "self" or (cue_model is None and supplies_own_tokens(model)):
        return TokenReader(model, None)
    return TokenReader(model, load_helper(CUE_MODEL if cue_model is None else cue_model, model))


def take_over(like: Audit | StoredAudit, model: Model) -> tuple[Earlier, TokenReader]:
    """Return an earlier audit's cues, and a reader of the tokens in which they were found."""
    if isinstance(like, Audit):
        earlier, needed = like._findings.as_earlier, like._basis.token_source
    else:
        earlier, needed = like.as_earlier, like.basis.token_source
    if _has_tokens_of(model, needed):
        return earlier, TokenReader(model, None)
    if isinstance(like, Audit):
        source = like._findings.survey.reader.token_source
        if _has_tokens_of(source, needed):
            return earlier, TokenReader(model, source)
        raise InputError(
            f"The earlier audit's cues were found with {needed.name}, which has changed since. Give like= the folder "
            f"of that audit, or make it again with cue_model={CUE_MODEL!r}, so that it needs no model of yours."
        )
    try:
        if not needed.arguments:
            raise InputError("It was a module in memory.")
        source = load_helper(load_as_stored(needed, like.folder, device=model.device), model)
        needed.check(source.snapshot(), "They were")
    except InputError as error:
        raise InputError(
            f"The cues in {like.folder} were found with {needed.name}, which has changed or cannot be loaded. Put it "
            f"back, or make that audit again with --cue-model {CUE_MODEL}, so that it needs no model of yours."
        ) from error
    return earlier, TokenReader(model, source)


def _has_tokens_of(model: Model, other: Provenance) -> bool:
    try:
        other.check(model.snapshot(), "The cues were")
    except InputError:
        return False
    return replace(model.preprocess, origin="") == replace(other.preprocess, origin="")


def load_namer(run: Run, subject_model: ModelLike, audited: Model) -> Namer:
    loaded = load_helper(subject_model, audited)
    check_subject_model(loaded)
    return Namer(run, loaded, audited.preprocess)
