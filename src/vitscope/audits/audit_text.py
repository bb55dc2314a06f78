"""The wording of an audit, shared by the terminal, the page and the workbench. It claims only what was measured."""

from collections.abc import Sequence
from typing import Literal

from vitscope.audits.association import Association
from vitscope.audits.comparison_text import with_interval
from vitscope.audits.cues import Cue
from vitscope.audits.subject import SubjectBy
from vitscope.audits.trials import FLIPPED, MOST_CONTROL, WEAKENED
from vitscope.data.synsets import short

Outcome = Literal["depends", "cleared", "undecided"]
HEADER = ["cue", "what it is", "common in", "swaps", "flipped (95% interval)", "control", "the model depends on it"]
_SUBJECT_BY = {
    "masks": "The subject of each image was taken from its mask.",
    "drawing": "The outlines of the subject were estimated from your drawing, wherever there was no mask.",
    "model-labelled": "An image-text model named the cues, and outlined the subject wherever there was no mask "
    "(model-labelled).",
    "place": "The audit guessed that the subject is what usually lies in the middle of the images. "
    "Say what it is with --subject, or give masks.",
}
_MOST_NAMED = 3


def outcome(cues: Sequence[Cue]) -> Outcome:
    if any(cue.suspect for cue in cues):
        return "depends"
    is_covered = {"scene", "look"} <= {cue.kind for cue in cues}
    return "cleared" if is_covered and not open_questions(cues) else "undecided"


def open_questions(cues: Sequence[Cue]) -> list[Cue]:
    """The cues outside the subject that are not cleared. Regions do not count, as the background's swap covers them."""
    return [cue for cue in cues if cue.beside_subject and cue.dependence != "no"]


def distinct_suspects(cues: Sequence[Cue]) -> list[Cue]:
    """The proven shortcuts. A part of the background that comes after it is not named again."""
    suspects = [cue for cue in cues if cue.suspect]
    place = next((place for place, cue in enumerate(suspects) if cue.kind == "scene"), len(suspects))
    return [*suspects[:place], *(cue for cue in suspects[place:] if cue.beside_subject)]


def verdict(cues: Sequence[Cue], subject_by: SubjectBy) -> str:
    guessed = [cue for cue in cues if cue.model_depends_on_it and cue.part_of_subject and not cue.look]
    if subject_by == "place" and guessed and outcome(cues) != "depends":
        question = f"The model does depend on {listed(guessed)}, which the audit guessed to be the subject. Is it?"
        return f"{_conclusion(cues, subject_by)} {question}"
    return _conclusion(cues, subject_by)


def _conclusion(cues: Sequence[Cue], subject_by: SubjectBy) -> str:
    has_background = any(cue.kind == "scene" for cue in cues)
    if suspects := distinct_suspects(cues):
        if subject_by == "place":
            return f"The model depends on {listed(suspects)}. Should that matter to your task?"
        if not has_background and all(cue.kind == "look" for cue in suspects):
            return f"The model depends on {listed(suspects)}. Does that belong to the subject, which fills the images?"
        return f"The model depends on something other than the subject: {listed(suspects)}."
    if looks_used := [cue for cue in cues if cue.look and cue.model_depends_on_it]:
        return (
            f"No shortcut was proven. The model depends on {listed(looks_used)}, but the subject fills the images, so "
            "that may be its natural look."
        )
    if undecided := open_questions(cues):
        return f"No shortcut was proven, but the audit cannot rule out that the model depends on {listed(undecided)}."
    if not has_background:
        return "No shortcut was proven, but the subject fills the images, so nothing beside it could be tested."
    if outcome(cues) == "undecided":
        return "No shortcut was proven, but this audit tested no look, such as tone. Run it again."
    where = "what lies around the middle of the images" if subject_by == "place" else "the background"
    others = [cue.id for cue in cues if cue.beside_subject and cue.kind not in ("scene", "look")]
    looks = {cue.look for cue in cues if cue.look}
    looks |= {"noise"} if "sharpness" in looks else set()  # the two may have been swapped as one
    return f"No shortcut was found in {joined([where, *others, *sorted(looks, reverse=True)], 'or')}."


def basis(subject_by: SubjectBy, reuses_cues: bool) -> str:
    """Where the subject and the cues came from."""
    if reuses_cues:
        guess = ", which only guessed that subject" * (subject_by == "place")
        return f"The cues and the subject are those of an earlier audit{guess}. No new cues were looked for."
    return _SUBJECT_BY[subject_by]


def findings(cues: Sequence[Cue], subject_by: SubjectBy, reuses_cues: bool = False) -> list[str]:
    """The measurements behind the verdict, and what it covers. The last sentence says how the subject was found."""
    scenes = [cue for cue in cues if cue.kind == "scene" and cue.swaps]
    shown = _one_of_each_swap(distinct_suspects(cues) or open_questions(cues) or scenes)[:_MOST_NAMED]
    sentences = [" ".join(filter(None, [swap_result(cue), why_undecided(cue)])) for cue in shown]
    if unused := [cue for cue in cues if cue.goes_with and cue.beside_subject and cue.dependence == "no"]:
        sentences.append(f"Associated with a class in your data, but not used by this model: {listed(unused)}.")
    if outcome(cues) == "cleared":
        if unedited := [cue.look for cue in cues if cue.look and cue.is_unedited]:
            sentences.append(f"The classes do not differ in {joined(unedited, 'or')}, so that needed no swap.")
        sentences.append(
            "Every class was tested. Anything inside the outlines of the subject was left in place, "
            "unless the audit recognised it as a pasted mark. "
            "A cue that goes with no class in these images can be missed."
        )
    if untested := sum(not cue.swaps for cue in cues):
        sentences.append(f"Of the {len(cues)} cues that were found, {untested} were not tested on their own.")
    return [*sentences, basis(subject_by, reuses_cues)]


def _one_of_each_swap(cues: Sequence[Cue]) -> list[Cue]:
    return list({frozenset([cue.id, *cue.swapped_with]): cue for cue in reversed(cues)}.values())[::-1]


def swap_result(cue: Cue) -> str:
    if not cue.swaps:
        return f"{cue.id} was not swapped."
    if cue.is_unedited:
        return (
            f"The classes do not differ in {cue.look} ({cue.id}) across the whole image, so there was nothing to swap."
        )
    control = "The same swap within a class"
    if cue.kind == "scene":
        action = f"Replacing the background ({cue.id}) with one from another class"
    elif cue.kind == "look":
        action, control = f"Giving the images the {cue.look} of another class ({cue.id})", "The opposite edit"
    else:
        action = f"Swapping {joined(sorted([cue.id, *cue.swapped_with], key=_number))} between the classes"
    low, high = cue.interval
    reversal = " So the model takes this cue as evidence against the class that it goes with." * cue.is_reversed
    weakened = ""
    if cue.model_depends_on_it and cue.weakened_rate is not None and abs(cue.flip_rate - cue.control_rate) < 0.2:
        weakened = (
            f" The model lost at least half of its confidence (in log-odds) in {cue.weakened_rate:.1%} of the swaps, "
            f"and in {cue.control_weakened_rate:.1%} of the controls."
        )
    return (
        f"{action} flipped {cue.flip_rate:.1%} of {cue.swaps} correct predictions (95% interval: {low:.1%} to "
        f"{high:.1%}). {control} flipped {cue.control_rate:.1%}.{weakened}{reversal}"
    )


def why_undecided(cue: Cue) -> str | None:
    """Return what kept the test from deciding, and what would help."""
    if cue.dependence != "undecided":
        return None
    if cue.may_be_memorised:
        return (
            "But the backgrounds do not predict the class, so the model may only know these images by heart. "
            "Audit images that it was not trained on."
        )
    if cue.control_rate >= MOST_CONTROL[FLIPPED] or (cue.control_weakened_rate or 0) >= MOST_CONTROL[WEAKENED]:
        return "The editing alone changes too many predictions for this cue to be ruled out."
    classes = f" Still open: {first_few([f'“{label}”' for label in cue.open_classes])}." if cue.open_classes else ""
    if cue.has_swaps_left:
        return f"The audit ran out of swaps before this was decided, and a higher --effort buys more.{classes}"
    return f"Every usable image was swapped, so it takes more images to decide this.{classes}"


def title(cue: Cue) -> str:
    return f"{cue.description} ({cue.name})" if cue.name else cue.description


def dependence(cue: Cue, subject_by: SubjectBy) -> str:
    """The answer to "Does the model depend on it?"."""
    if cue.is_reversed:
        return "yes, in reverse"
    if cue.is_unedited and cue.dependence == "no":
        return "no; nothing to swap"
    if cue.dependence == "yes" and cue.part_of_subject:
        if cue.look:
            return "yes; may belong to the subject"
        return "yes; guessed to be the subject" if subject_by == "place" else "yes; part of the subject"
    return {"undecided": "cannot tell", "untested": "not tested"}.get(cue.dependence, cue.dependence)


def in_data(cue: Cue) -> str:
    """How common the cue is, and in which classes."""
    if cue.kind == "look":
        return "It affects the whole image. Only the difference between the classes is swapped."
    found = "A background of any colour was found" if cue.kind == "scene" else "Found"
    sentences = [f"{found} in {cue.images:,} images, covering about {cue.area:.0%} of each."]
    if cue.goes_with:
        sentences += map(_association, cue.goes_with)
    elif cue.kind != "scene":
        sentences.append("It is not clearly more common in any one class.")
    return " ".join(sentences)


def _association(entry: Association) -> str:
    others = f"{entry.elsewhere:.0%}" if entry.elsewhere else "none"
    return f"It appears in {entry.share:.0%} of “{entry.label}” images and in {others} of the others."


def cells(cue: Cue, subject_by: SubjectBy) -> list[str]:
    """The cue's row in the table under `HEADER`."""
    common_in = ", ".join(short(entry.label) for entry in cue.goes_with)
    swaps = 0 if cue.is_unedited else cue.swaps
    rates = [with_interval(cue.flip_rate, cue.interval), f"{cue.control_rate:.1%}"] if swaps else ["", ""]
    return [cue.id, title(cue), common_in, str(swaps), *rates, dependence(cue, subject_by)]


def listed(cues: Sequence[Cue]) -> str:
    """Name the first few cues, each with its id and the class that it goes with."""

    def named(cue: Cue) -> str:
        has_class = cue.goes_with and "“" not in cue.description
        goes_with = f" that goes with “{short(cue.goes_with[0].label)}”" if has_class else ""
        return f"{cue.description}{goes_with} ({cue.id})"

    return first_few([named(cue) for cue in cues])


def joined(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def first_few(words: Sequence[str]) -> str:
    others = len(words) - _MOST_NAMED
    return joined([*words[:_MOST_NAMED], f"{others} more"] if others > 0 else words)


def _number(cue_id: str) -> int:
    return int(cue_id[1:])
