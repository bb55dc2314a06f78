"""Running the checks. They read what the audit has already observed, and need one pass over any test images."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vitscope.audits.checks import slice_rules
from vitscope.audits.checks.doubtful_labels import DoubtfulLabel, find_doubtful_labels
from vitscope.audits.checks.duplicates import Duplicates, Leak, list_duplicates, list_leaks
from vitscope.audits.checks.image_sets import ImageSet
from vitscope.audits.checks.properties import Property, is_decided, score_properties
from vitscope.audits.checks.slices import LEAST_IMAGES, Counted, Slice, find_slices
from vitscope.audits.cues import Cue
from vitscope.audits.gate import CheckName
from vitscope.audits.survey import Survey
from vitscope.data.copies import with_cases
from vitscope.data.example import Example
from vitscope.data.leaks import find_overlap
from vitscope.data.listing import case_of
from vitscope.metrics.groups import ClassifierScores
from vitscope.models.recipes import images_key
from vitscope.runs.records import Record
from vitscope.runs.run import Run


@dataclass(frozen=True, eq=False)
class TestScores(Record):
    """The model's accuracy on the test images.

    Attributes:
        images: Their number.
        hash: A hash of their contents, labels and groups.
        all: The accuracy on all of them, overall, by class and by group.
        unseen_images: How many are left without the leaks, and with each image's copies counted once.
        unseen: The accuracy on those. None if none is left.
    """

    images: int
    hash: str
    all: ClassifierScores
    unseen_images: int
    unseen: ClassifierScores | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Checks(Record):
    """What the checks found. `Audit` documents the fields."""

    checked: list[CheckName] = field(default_factory=list, repr=False)
    properties: list[Property] = field(default_factory=list, repr=False)
    duplicates: list[Duplicates] = field(default_factory=list, repr=False)
    leaks: list[Leak] = field(default_factory=list, repr=False)
    doubtful_labels: list[DoubtfulLabel] = field(default_factory=list, repr=False)
    slices: list[Slice] = field(default_factory=list, repr=False)
    test: TestScores | None = field(default=None, repr=False)


def run_checks(run: Run, survey: Survey, cues: Sequence[Cue], test: Sequence[Example], batch_size: int) -> Checks:
    tested = ImageSet.for_testing(run, survey, test, batch_size) if test else None
    run.say("Checking the data")
    checks = run.group.broadcast(check_images(survey, cues, tested) if run.group.is_main else None)
    assert checks is not None
    return checks


def check_images(survey: Survey, cues: Sequence[Cue], test: ImageSet | None) -> Checks:
    audited, names = ImageSet.audited(survey), survey.task.class_names
    labels = survey.task.names(survey.targets) if survey.labelled else []
    properties, doubtful, leaks, slices, scores = None, None, None, None, None
    if survey.labelled:
        relatives = with_cases(survey.copies, list(map(case_of, survey.examples)))
        voters = _one_of_each(relatives, audited.classes)
        facts = {name: fact.of(voters) for name, fact in audited.facts.items()}
        properties = score_properties(facts, audited.classes[voters], names, cues)
        if survey.task.kind != "regression":  # a value near the threshold would look like the other class
            doubtful = find_doubtful_labels(audited, relatives, names)
    if test:
        overlap = find_overlap(audited.examples, audited.previews.miniatures, test.examples, test.previews.miniatures)
        leaks, unseen = list_leaks(audited, test, overlap, labels), overlap.unseen
        scores = TestScores(
            images=len(test.examples),
            hash=images_key(test.examples, survey.model.preprocess),
            all=_scores(test, list(range(len(test.examples)))),
            unseen_images=len(unseen),
            unseen=_scores(test, list(unseen)) if unseen else None,
        )
        slices = _slices(survey, cues, audited, test, np.array(unseen, int), names)
    made: dict[CheckName, object] = {
        "leaks": leaks,
        "slices": slices,
        "properties": properties if properties and is_decided(properties) else None,
        "duplicates": True,
        "doubtful_labels": doubtful,
    }
    return Checks(
        checked=[name for name, result in made.items() if result is not None],
        properties=properties or [],
        duplicates=list_duplicates(audited, survey.copies, labels),
        leaks=leaks or [],
        doubtful_labels=doubtful or [],
        slices=slices or [],
        test=scores,
    )


def _one_of_each(relatives: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the first image of each case in each class. More would not be independent evidence."""
    return np.sort(np.unique(np.stack([relatives, classes]), axis=1, return_index=True)[1])


def _scores(test: ImageSet, images: list[int]) -> ClassifierScores:
    return test.task.scores(test.predicted[images], test.targets[images], [test.examples[at].group for at in images])


def _slices(
    survey: Survey, cues: Sequence[Cue], audited: ImageSet, test: ImageSet, unseen: np.ndarray, names: Sequence[str]
) -> list[Slice] | None:
    """Return None if too few test images are new, counting each patient once."""
    relatives = with_cases(np.arange(len(test.examples)), list(map(case_of, test.examples)))
    voters = unseen[_one_of_each(relatives[unseen], test.classes[unseen])]
    if len(voters) < 2 * LEAST_IMAGES:
        return None
    present = slice_rules.presences(survey, cues, audited, test)
    specific, regions = ([each for each in present if (each.cue.kind == "region") == kind] for kind in (False, True))
    rules: list[tuple[slice_rules.SliceKind, list[slice_rules.Rule]]] = [
        ("cue", list(slice_rules.cue_rules(specific))),
        ("property", list(slice_rules.property_rules(audited, test))),
        ("cue", list(slice_rules.cue_rules(regions))),
        ("embedding", list(slice_rules.embedding_rules(audited, test))),
    ]
    return find_slices(audited, test, Counted(unseen, voters), rules, present, names)
