"""The wording of an audit, shared by the terminal, the page and the workbench. It claims only what was measured."""

from collections.abc import Sequence
from typing import Literal

from vitscope.audits.association import Association
from vitscope.audits.auditing import Cue, SubjectBy
from vitscope.audits.comparison_text import with_interval
from vitscope.data.synsets import short

Outcome = Literal["depends", "cleared", "undecided"]
HEADER = ["cue", "what it is", "common in", "swaps", "flipped (95% interval)", "control", "the model depends on it"]
_KINDS = {
    "scene": "the background",
    "region": "a recurring region",
    "mark": "a small mark",
    "artefact": "the difference from the clean image",
}
_SUBJECT_BY = {
    "masks": "The subject of each image was taken from its mask.",
    "model-labelled": "An image-text model named the cues and decided which of them are the subject (model-labelled).",
    "place": "The audit assumed that the subject is what usually lies in the middle of the images. "
    "Check that against the pictures of the cues.",
}
_MOST_NAMED = 3


def outcome(cues: Sequence[Cue]) -> Outcome:
    if any(cue.suspect for cue in cues):
        return "depends"
    return "undecided" if _open_questions(cues) else "cleared"


def _open_questions(cues: Sequence[Cue]) -> list[Cue]:
    """The undecided cues outside the subject. Regions of the background do not count, as its own swap covers them."""
    return [cue for cue in cues if cue.beside_subject and cue.dependence == "undecided"]


def verdict(cues: Sequence[Cue]) -> str:
    if suspects := [cue for cue in cues if cue.suspect]:
        return f"The model depends on something other than the subject of the images: {_listed(suspects)}."
    if undecided := _open_questions(cues):
        return (
            f"No shortcut was proven, but these images cannot rule out that the model depends on {_listed(undecided)}."
        )
    return "No shortcut was found: swapping what lies outside the subject flips few of the model's predictions."


def findings(cues: Sequence[Cue], subject_by: SubjectBy) -> list[str]:
    """The measurements behind the verdict. The last sentence says how the subject was found."""
    shown = [cue for cue in cues if cue.suspect] or [cue for cue in cues if cue.beside_subject]
    sentences = [_swap_result(cue) for cue in shown[:_MOST_NAMED]]
    if unused := [cue for cue in cues if cue.goes_with and cue.beside_subject and cue.dependence == "no"]:
        sentences.append(f"Associated with a class in your data, but not used by this model: {_listed(unused)}.")
    return [*sentences, _SUBJECT_BY[subject_by]]


def _swap_result(cue: Cue) -> str:
    if cue.kind == "scene":
        action = f"Replacing the background ({cue.id}) with one from another class"
    else:
        action = f"Swapping {cue.id} between images of different classes"
    low, high = cue.interval
    return (
        f"{action} flipped {cue.flip_rate:.1%} of {cue.swaps} correct predictions (95% interval: {low:.1%} to "
        f"{high:.1%}). The same swap within a class flipped {cue.control_rate:.1%}."
    )


def title(cue: Cue) -> str:
    if cue.name:
        return f"{cue.name}, a small mark" if cue.kind == "mark" and not cue.part_of_subject else cue.name
    return "part of the subject" if cue.part_of_subject else _KINDS[cue.kind]


def dependence(cue: Cue) -> str:
    """The answer to "Does the model depend on it?"."""
    if cue.dependence == "yes" and cue.part_of_subject:
        return "yes, as it should"
    return "cannot tell" if cue.dependence == "undecided" else cue.dependence


def in_data(cue: Cue) -> str:
    """How common the cue is, and in which classes."""
    sentences = [f"Found in {cue.images:,} images, covering about {cue.area:.0%} of each."]
    if cue.goes_with:
        sentences += map(_association, cue.goes_with)
    elif cue.kind == "scene":
        sentences.append("Its regions are listed as cues of their own, with the classes in which each is common.")
    else:
        sentences.append("It is not clearly more common in any one class.")
    return " ".join(sentences)


def _association(entry: Association) -> str:
    others = f"{entry.elsewhere:.0%}" if entry.elsewhere else "none"
    return f"It appears in {entry.share:.0%} of “{entry.label}” images and in {others} of the others."


def cells(cue: Cue) -> list[str]:
    """The cue's row in the table under `HEADER`."""
    common_in = ", ".join(short(entry.label) for entry in cue.goes_with)
    flipped = with_interval(cue.flip_rate, cue.interval)
    return [cue.id, title(cue), common_in, str(cue.swaps), flipped, f"{cue.control_rate:.1%}", dependence(cue)]


def _listed(cues: Sequence[Cue]) -> str:
    names = [f"{title(cue)} ({cue.id})" for cue in cues[:_MOST_NAMED]]
    if len(cues) > _MOST_NAMED:
        names.append(f"{len(cues) - _MOST_NAMED} more")
    return " and ".join(filter(None, ["; ".join(names[:-1]), names[-1]]))
