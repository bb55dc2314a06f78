"""The images behind each of an audit's findings."""

from typing import NamedTuple

import numpy as np

from vitscope.audits import audit_text
from vitscope.audits.checks.image_sets import path_of
from vitscope.audits.findings import Findings
from vitscope.data.example import Example
from vitscope.data.synsets import short


class FindingImages(NamedTuple):
    """What was found, in a few words, and its images. Each has a note on its part in the finding.

    `missing` counts the test images that have moved or changed since the audit, or were only in memory.
    """

    title: str
    images: list[tuple[Example, str]]
    missing: int = 0


def images_of_findings(findings: Findings) -> dict[str, FindingImages]:
    """The keys are the cues' ids, "leaks", "duplicates", "doubtful_labels", and "slices-1" and so on."""
    checks = findings.checks
    audited = {path_of(example): example for example in findings.survey.examples}
    test = {path_of(example): example for example in findings.test.examples}
    leaks, duplicates = [], []
    for number, leak in enumerate(checks.leaks, 1):
        leaks += [(audited.get(leak.image), f"Pair {number}: audited image")]
        leaks += [(test.get(leak.test_image), f"Pair {number}: test, {leak.kind}")]
    for number, group in enumerate(checks.duplicates, 1):
        note = f"Group {number}" + ": the labels conflict" * group.conflicting
        duplicates += [(audited.get(image), note) for image in group.images]
    doubtful = [(audited.get(each.image), f"Looks like {short(each.suggested)}") for each in checks.doubtful_labels]
    of_checks = {
        "leaks": ("Test images that are not new, each after the audited image that it repeats", leaks),
        "duplicates": ("Audited images that are copies of each other", duplicates),
        "doubtful_labels": ("Audited images that look like another class than their own", doubtful),
    }
    for number, found in enumerate(checks.slices, 1):
        images = [(test.get(image), "Test image") for image in found.images]
        of_checks[f"slices-{number}"] = f"The weak slice of {found.description}, with the mistakes first", images
    listed = _of_cues(findings)
    for key, (title, images) in of_checks.items():
        present = [(example, note) for example, note in images if example]
        listed[key] = FindingImages(title, present, len(images) - len(present))
    return listed


def _of_cues(findings: Findings) -> dict[str, FindingImages]:
    """The images in which a cue is largest come first."""
    survey, listed = findings.survey, {}
    for cue in findings.cues:
        pattern = survey.patterns[cue.id]
        areas, shows = survey.layout.areas([pattern]), survey.layout.shows(pattern)
        shown = [index for index in np.argsort(-areas, kind="stable").tolist() if shows[index]]
        images = [(survey.examples[index], f"{cue.id} covers {areas[index]:.0%}") for index in shown]
        listed[cue.id] = FindingImages(f"Audited images that show {cue.id}: {audit_text.title(cue)}", images)
    return listed
