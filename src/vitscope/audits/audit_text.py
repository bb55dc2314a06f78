"""An audit in words. The terminal and the page share them, and they claim only what was measured."""

from collections.abc import Sequence
from typing import Literal

from vitscope.audits.auditing import Cue, SubjectBy
from vitscope.audits.comparison_text import with_interval
from vitscope.data.synsets import short

Outcome = Literal["depends", "cleared", "undecided"]
_KINDS = {
    "scene": "the surroundings",
    "region": "a kind of region",
    "mark": "a small mark",
    "artefact": "the artefact of the clean column",
}
_SUBJECT_BY = {
    "masks": "The subject of the images is taken from their masks.",
    "model-labelled": "The cues' names, and which of them are the subject, are model-labelled.",
    "place": "What tends to lie in the middle of the images was taken for their subject. Check that by the pictures.",
}
_MOST_NAMED = 3


def outcome(cues: Sequence[Cue]) -> Outcome:
    if any(cue.suspect for cue in cues):
        return "depends"
    return "undecided" if _open_questions(cues) else "cleared"


def _open_questions(cues: Sequence[Cue]) -> list[Cue]:
    """The undecided cues, of those that cover all but the subject. A region of the scene is swapped along with it."""
    return [cue for cue in cues if cue.beside_subject and cue.dependence == "undecided"]


def verdict(cues: Sequence[Cue]) -> str:
    if suspects := [cue for cue in cues if cue.suspect]:
        return f"The model depends on something other than its subject: {_listed(suspects)}."
    if undecided := _open_questions(cues):
        return f"No shortcut was proven, but these images cannot rule out {_listed(undecided)}."
    return "No shortcut was found: swapping what lies beside the subject turns few of the model's answers."


def findings(cues: Sequence[Cue], subject_by: SubjectBy) -> list[str]:
    """The figures behind the verdict."""
    shown = [cue for cue in cues if cue.suspect] or [cue for cue in cues if cue.beside_subject]
    sentences = [
        f"Swapping {cue.id} with another class's turned {with_interval(cue.flip_rate, cue.interval)} of "
        f"{cue.swaps} right answers, against {cue.control_rate:.1%} within the class."
        for cue in shown[:_MOST_NAMED]
    ]
    if harmless := [cue for cue in cues if cue.goes_with and cue.beside_subject and cue.dependence == "no"]:
        sentences.append(f"In your data, but not used by this model: {_listed(harmless)}.")
    return [*sentences, _SUBJECT_BY[subject_by]]


def title(cue: Cue) -> str:
    if cue.name:
        return f"{cue.name}, a small mark" if cue.kind == "mark" and not cue.part_of_subject else cue.name
    return "part of the subject" if cue.part_of_subject else _KINDS[cue.kind]


def dependence(cue: Cue) -> str:
    if cue.dependence == "yes" and cue.part_of_subject:
        return "yes, as it should"
    return "cannot tell" if cue.dependence == "undecided" else cue.dependence


def cells(cue: Cue) -> list[str]:
    goes_with, turned = (
        ", ".join(short(entry.label) for entry in cue.goes_with),
        with_interval(cue.flip_rate, cue.interval),
    )
    return [cue.id, title(cue), goes_with, str(cue.swaps), turned, f"{cue.control_rate:.1%}", dependence(cue)]


def _listed(cues: Sequence[Cue]) -> str:
    names = [f"{title(cue)} ({cue.id})" for cue in cues[:_MOST_NAMED]]
    names += [f"{len(cues) - _MOST_NAMED} more"] * (len(cues) > _MOST_NAMED)
    return " and ".join(filter(None, ["; ".join(names[:-1]), names[-1]]))
