"""What a user chooses: the classes to audit, and the cues to repair."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from vitscope.audits.auditing import Findings
from vitscope.audits.layout import SCENE, Pattern
from vitscope.audits.survey import Survey
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.passes import collect
from vitscope.runs.run import Run
from vitscope.targets.labels import classes_of
from vitscope.targets.resolving import class_index

ChosenBy = Literal["you", "model-labelled", "audit"]


class Choice(NamedTuple):
    """The `patterns` to swap, in a `survey` whose subject is the chosen one, and the `ids` of the cues among them."""

    survey: Survey
    patterns: set[Pattern]
    ids: list[str]
    by: ChosenBy


def of_classes(
    run: Run, model: Model, examples: Sequence[Example], wanted: Sequence[int | str], batch_size: int
) -> list[Example]:
    """The images with these labels, or if none has a label, with these predictions."""
    names = [wanted] if isinstance(wanted, int | str) else wanted
    chosen = {class_index(model, name, partial=True) for name in names}
    if len(chosen) < 2:
        raise InputError("One class is chosen. Cues are swapped between classes, so choose two or more.")
    if any(example.label is not None for example in examples):
        classes = classes_of(model, examples).tolist()
    else:
        classes = collect(run, model, examples, batch_size, "Predicting", lambda x: model.predict(x).argmax(1)).tolist()
    if lacking := chosen - set(classes):
        raise InputError(f"The data have no image of {(model.labels or [])[min(lacking)]!r}. Choose other classes.")
    return [example for example, index in zip(examples, classes, strict=True) if index in chosen]


def check_one_choice(**choices: Any) -> None:
    if len(given := [f"--{name}" for name, value in choices.items() if value is not None]) > 1:
        raise InputError(f"{' and '.join(given)} each say what to swap. Give one of them.")


def chosen_cues(
    run: Run,
    findings: Findings,
    ignore: str | Iterable[str] | None,
    keep: str | Iterable[str] | None,
    subject: str | None,
    new_subject: tuple[str, Model] | None,
) -> Choice:
    """`new_subject` is the `subject` with its image-text model, unless the audit has looked for it already."""
    survey = findings.survey
    by: ChosenBy = "you"
    if ignore is not None:
        patterns = survey.find(ignore)
    elif keep is not None:
        kept = survey.find(keep)
        # With the scene kept, or only a detail, there is no new outline of a subject to go by.
        if SCENE not in kept and any(pattern.kind == "region" for pattern in kept):
            survey = replace(survey, layout=replace(survey.layout, subject=frozenset(kept)))
        patterns = survey.beside_subject() - kept if kept else set()
    elif subject is not None:
        survey = survey.with_subject(run, *new_subject)[0] if new_subject else survey
        patterns, by = survey.beside_subject(), "model-labelled"
    else:
        patterns = survey.find([cue.id for cue in findings.cues if cue.ticked])
        by = "model-labelled" if findings.subject else "audit"
        if not patterns:
            raise InputError("The audit found no shortcut to repair. To swap a cue anyway, name it, as in --ignore C0.")
    if not patterns:
        raise InputError("That leaves no cue to swap. Name those that should not matter, as in --ignore C0,C3.")
    return Choice(survey, patterns, [name for name, pattern in survey.patterns.items() if pattern in patterns], by)
