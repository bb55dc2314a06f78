"""The wording of the checks, shared by the terminal and the pages. A check that found nothing takes one line."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vitscope.audits import audit_text
from vitscope.audits.checks.checking import Checks
from vitscope.audits.checks.properties import Property
from vitscope.audits.checks.slices import Slice
from vitscope.audits.comparison_text import score_name, score_text
from vitscope.audits.cues import Cue
from vitscope.audits.findings import Findings
from vitscope.audits.gate import CheckName
from vitscope.data.leaks import LeakKind
from vitscope.data.listing import counted
from vitscope.drawing.pages import short_path

_LEAK_WORDS: dict[LeakKind, tuple[str, str]] = {
    "exact copy": ("exact copy", "exact copies"),
    "near copy": ("near copy", "near copies"),
    "same case": ("image of an audited patient or case", "images of audited patients or cases"),
}


class Line(NamedTuple):
    """One check in a sentence or two."""

    check: CheckName
    title: str
    text: str
    is_problem: bool
    was_run: bool


def lines(findings: Findings) -> list[Line]:
    """Return a line for each check: first those that found a problem, and last those that were not run."""
    checks, labelled = findings.checks, findings.survey.labelled
    if not checks.checked:
        return []
    few = "Not checked, as the classes have too few images." if labelled else "Not checked, as there are no labels."
    is_regression = findings.survey.task.kind == "regression"
    no_doubts = "Not checked, as the labels are measurements." if is_regression else few
    no_test = "Not checked. Give --test."
    partly = f" The audit left out {counted(findings.left_out, 'image')} of your data." * bool(findings.left_out)
    rows: list[tuple[CheckName, str, object, str, str]] = [
        ("leaks", "Leaks", checks.leaks, _leaks(checks, len(findings.survey.examples)) + partly, no_test),
        (
            "slices",
            "Weak slices",
            checks.slices,
            _slices(checks.slices),
            "Not checked, as fewer than ten test images are new and of different patients." if checks.test else no_test,
        ),
        ("properties", "Properties", telling(checks), _properties(checks), _undecided_property(checks) or few),
        ("duplicates", "Duplicates", checks.duplicates, _duplicates(checks) + partly, ""),
        ("doubtful_labels", "Doubtful labels", checks.doubtful_labels, _doubtful_labels(checks), no_doubts),
    ]
    made = [
        Line(name, title, text if name in checks.checked else why_not, bool(found), name in checks.checked)
        for name, title, found, text, why_not in rows
    ]
    return sorted(made, key=lambda line: (not line.is_problem, not line.was_run))


def telling(checks: Checks) -> list[Property]:
    return [each for each in checks.properties if each.predicts_label]


def _leaks(checks: Checks, images: int) -> str:
    if (test := checks.test) is None:
        return ""
    if not checks.leaks:
        repeated = test.images - test.unseen_images
        sentences = [f"None of the {test.images:,} test images is a copy of one of the {images:,} audited images."]
        if repeated:
            sentences.append(f"But {counted(repeated, 'is a copy', 'are copies')} of another test image.")
        once = ", with copies counted once," * bool(repeated)
        scores = test.unseen or test.all
        return " ".join([*sentences, f"The test {score_name(scores)}{once} is {score_text(scores)}."])
    counts = Counter(leak.kind for leak in checks.leaks)
    kinds = [counted(counts[kind], *words) for kind, words in _LEAK_WORDS.items() if counts[kind]]
    conflicts = sum(leak.conflicting for leak in checks.leaks)
    sentences = [
        f"Of the {test.images:,} test images, {counted(len(checks.leaks), 'is', 'are')} not new: "
        f"{audit_text.joined(kinds)}."
    ]
    if conflicts:
        sentences.append(f"Of these, {counted(conflicts, 'has', 'have')} another label than the audited copy.")
    if test.unseen is None:
        sentences.append(f"So the test {score_name(test.all)} of {score_text(test.all)} says nothing about new images.")
    else:
        sentences.append(
            f"The test {score_name(test.all)} is {score_text(test.all)} with them, and {score_text(test.unseen)} "
            f"on the {counted(test.unseen_images, 'different image')} that remain without them."
        )
    return " ".join(sentences)


def _slices(slices: Sequence[Slice]) -> str:
    if not slices:
        return "No group of the test images was shown to be worse than the rest. A small one can be missed."
    named = [f"{each.description} ({each.accuracy:.0%} against {each.elsewhere:.0%})" for each in slices]
    return f"The model is less accurate on {audit_text.first_few(named)}."


def _properties(checks: Checks) -> str:
    if not (found := telling(checks)):
        return f"None of {len(checks.properties)} simple properties, such as size or brightness, gives a class away."
    by_class: dict[str, list[str]] = {}
    for each in found:
        by_class.setdefault(each.label, []).append(each.name)
    named = [f"“{label}” (by {audit_text.joined(names)})" for label, names in by_class.items()]
    return f"Simple properties of the images give away {audit_text.first_few(named)}."


def _undecided_property(checks: Checks) -> str | None:
    if not checks.properties:
        return None
    best = checks.properties[0]
    return (
        f"Not decided. The {best.name} may give “{best.label}” away (AUC {best.auc:.2f}), but there are too few "
        "different images or patients to rule out chance."
    )


def _duplicates(checks: Checks) -> str:
    if not (groups := checks.duplicates):
        return "No audited image was found to be a copy of another."
    copies, conflicts = sum(len(group.images) - 1 for group in groups), sum(group.conflicting for group in groups)
    sentence = f"{counted(copies, 'audited image is a copy', 'audited images are copies')} of another"
    return f"{sentence}." + f" The labels conflict in {counted(conflicts, 'group')} of copies." * bool(conflicts)


def _doubtful_labels(checks: Checks) -> str:
    if not checks.doubtful_labels:
        return "No image clearly looks like another class than its own."
    return f"{counted(len(checks.doubtful_labels), 'image looks', 'images look')} like another class."


def about_property(found: Property, cues: Sequence[Cue]) -> str:
    """How well it predicts the label, and what the audit found about the related look."""
    sentences = [f"It tells “{found.label}” from the other classes with an AUC of {found.auc:.2f}."]
    if telltale := found.telltale:
        value = short_path(telltale.value)
        others = f"{telltale.elsewhere:.1%}" if telltale.elsewhere else "none"
        sentences.append(f"It is {value} in {telltale.share:.0%} of those images, and in {others} of the others.")
    if found.predicts_label and (cue := _cue(found.cue, cues)):
        sentences.append(f"The related cue is the {cue.look} ({cue.id}). {_dependence(cue)}")
    return " ".join(sentences)


def about_slice(found: Slice, cues: Sequence[Cue]) -> str:
    """Its accuracy, and the cue that may explain it."""
    others = "other classes" if found.kind == "class" else f"other images of the same class{'es' * (not found.label)}"
    low, high = found.interval
    sentences = [
        f"The accuracy is {found.accuracy:.1%} on these {len(found.images):,} test images (95% interval: {low:.1%} to "
        f"{high:.1%}), and {found.elsewhere:.1%} on the {others}."
    ]
    if found.cue and (cue := _cue(found.cue.id, cues)):
        has = f"show {cue.id}, {cue.description}"
        if cue.kind == "scene":
            has = f"have a background that is typical of their class ({cue.id}, {cue.description})"
        sentences.append(
            f"A possible cause: {found.cue.audited:.0%} of the audited images of the same class {has}, against "
            f"{found.cue.here:.0%} here. {_dependence(cue)}"
        )
    return " ".join(sentences)


def _cue(cue_id: str | None, cues: Sequence[Cue]) -> Cue | None:
    return next((cue for cue in cues if cue.id == cue_id), None)


def _dependence(cue: Cue) -> str:
    if cue.is_unedited:
        return "It had nothing to swap: no difference runs through both the subject and the background."
    return {
        "yes": "Swaps show that the model depends on it.",
        "no": "Swaps showed no dependence on it.",
        "undecided": "Swaps could not tell whether the model depends on it.",
        "untested": "It was not tested by swaps.",
    }[cue.dependence]
