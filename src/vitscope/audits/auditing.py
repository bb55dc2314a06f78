"""An audit, step by step.

1. One pass gives each image's prediction and tokens. Regions and marks are learned from a sample of the images, and
   then located in all of them.
2. The cues that form the subject are identified: by masks, by an image-text model, or by their place in the image.
3. Each cue gets two tests: whether it is associated with a class, and whether swapping it flips predictions.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from vitscope.audits.association import Association, associations
from vitscope.audits.config import AuditConfig
from vitscope.audits.cue_maps import ARTEFACT, NO_MASK, SCENE, Kind, Layout, Pattern, shown_in, typical_area
from vitscope.audits.survey import Survey, common, take_survey
from vitscope.audits.tokens import TokenReader
from vitscope.audits.trials import Trials, plan, run_trials
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.metrics.statistics import wilson
from vitscope.models.model import Model
from vitscope.runs.records import Record
from vitscope.runs.run import Run

PASSES = 3.4  # the budget of forward passes per image; clustering and drawing the page come on top
LEAST_SWAP_PASSES = 320  # in total, however few images there are

Dependence = Literal["yes", "no", "undecided"]
SubjectBy = Literal["masks", "model-labelled", "place"]


@dataclass(frozen=True, eq=False)
class Cue(Record):
    """Something that recurs in the images, with what the audit measured about it.

    Attributes:
        id: Such as "C3". `repair` and `Audit.mask` take cues by their ids.
        kind: "mark" (a small thing such as a logo), "region" (a kind of patch such as water), "scene" (the background:
            everything but the subject and pasted marks) or "artefact" (how an image differs from its `clean` version).
        name: A model-labelled name, if the audit was given a subject.
        images: The number of images that show the cue.
        area: The share of such an image that it typically covers.
        goes_with: The classes in which it is more common than chance would explain. This describes the data, not the
            model.
        swapped_with: The ids of the marks that other classes have instead of this one. They were swapped together.
        swaps: The number of correct predictions on which it was tested.
        flip_rate: The share of those predictions that flipped when the cue was swapped with an image of another class.
        interval: The 95% interval of `flip_rate`.
        control_rate: The share that flipped when the cue was swapped within the class.
        control_interval: The 95% interval of `control_rate`.
        p_value: From McNemar's exact one-sided test of the swaps against the controls.
        model_depends_on_it: Whether `flip_rate` is at least 5 percentage points above `control_rate`, with p < 0.01.
        dependence: "yes" if the model depends on it. "no" if the 95% interval of that difference ends below 10 points
            and `control_rate` is under 20%. Otherwise "undecided".
        part_of_subject: Whether it seems to be part of the subject of the images.
        beside_subject: Whether it is one of the few cues that together cover everything but the subject.
        suspect: Whether the model depends on it although it is not part of the subject.
        ticked: Whether `repair` swaps it by default.
    """

    id: str
    kind: Kind
    name: str | None
    images: int
    area: float
    goes_with: list[Association]
    swapped_with: list[str]
    swaps: int
    flip_rate: float
    interval: tuple[float, float]
    control_rate: float
    control_interval: tuple[float, float]
    p_value: float
    model_depends_on_it: bool
    dependence: Dependence
    part_of_subject: bool
    beside_subject: bool
    suspect: bool
    ticked: bool


class Findings(NamedTuple):
    """The cues, most suspect first, and the survey in which they can be located."""

    survey: Survey
    cues: list[Cue]
    subject: str | None
    subject_by: SubjectBy


def audit(
    run: Run, reader: TokenReader, examples: Sequence[Example], namer: Model | None, config: AuditConfig
) -> Findings:
    """Find the cues and test them. `namer` is the image-text model that looks for `config.subject`."""
    survey = take_survey(run, reader, examples, config.batch_size, config.seed)
    names: dict[Pattern, str] = {}
    subject_by: SubjectBy = "masks" if (survey.layout.maps.objects != NO_MASK).any() else "place"
    if config.subject and namer:
        survey, names = survey.with_subject(run, config.subject, namer)
        subject_by = "model-labelled"

    layout, classes, labels = survey.layout, survey.classes.numpy(), survey.model.labels or []
    candidates = [*common(layout, [SCENE, ARTEFACT]), *survey.patterns.values()]
    goes_with = {pattern: associations(layout.areas([pattern]), classes, labels) for pattern in candidates}
    goes_with[SCENE] = []  # every image has a background
    rivals = _rivals(layout, goes_with)

    trials = _plan_trials(survey, candidates, goes_with, rivals, config.seed)
    passes = max(int(len(examples) * max(PASSES - reader.passes, 0.5)), LEAST_SWAP_PASSES)
    run_trials(run, survey.model, list(trials.values()), classes, passes, config.batch_size)

    cues = {}
    for pattern, tried in trials.items():
        cue = _cue(layout, pattern, names.get(pattern), goes_with[pattern], tried)
        marks_a_class = pattern in layout.pasted and bool(cue.goes_with) and not cue.part_of_subject
        cues[pattern] = replace(cue, ticked=cue.beside_subject if config.subject else cue.suspect or marks_a_class)
    order = sorted(cues, key=lambda pattern: _suspicion(cues[pattern]), reverse=True)
    ids = {pattern: f"C{number}" for number, pattern in enumerate(order)}
    ranked = [
        replace(cues[pattern], id=name, swapped_with=[ids[rival] for rival in rivals.get(pattern, ()) if rival in ids])
        for pattern, name in ids.items()
    ]
    survey = replace(survey, patterns={name: pattern for pattern, name in ids.items()})
    return Findings(survey, ranked, config.subject, subject_by)


def _rivals(layout: Layout, goes_with: Mapping[Pattern, list[Association]]) -> dict[Pattern, list[Pattern]]:
    """For each pasted mark, return the marks that other classes have instead. A swap must move them together."""
    marks = sorted(mark for mark in layout.pasted - layout.subject if goes_with.get(mark))
    labels = {mark: {entry.label for entry in goes_with[mark]} for mark in marks}
    return {mark: [other for other in marks if labels[mark].isdisjoint(labels[other])] for mark in marks}


def _plan_trials(
    survey: Survey,
    candidates: Sequence[Pattern],
    goes_with: Mapping[Pattern, list[Association]],
    rivals: Mapping[Pattern, list[Pattern]],
    seed: int,
) -> dict[Pattern, Trials]:
    """Plan the swaps of each candidate. One that cannot be swapped between classes is left out."""
    layout, classes, beside_subject = survey.layout, survey.classes.numpy(), survey.beside_subject()
    rng, trials = random.Random(seed), {}
    for pattern in candidates:
        swapper = survey.swapper([pattern, *rivals.get(pattern, ())])
        if planned := plan(swapper, shown_in(layout.areas([pattern])), classes, survey.correct.numpy(), rng):
            trials[pattern] = Trials(
                swapper,
                planned,
                decisive=pattern in beside_subject,
                head_start=0.02 + 0.05 * bool(goes_with[pattern]),
                weight=0.25 if pattern in layout.subject else 1.0,
            )
    if not trials:
        raise InputError(
            "No cue can be swapped between the classes that the model predicts correctly. Give more images."
        )
    return trials


def _cue(layout: Layout, pattern: Pattern, name: str | None, goes_with: list[Association], trials: Trials) -> Cue:
    """Return the cue's measurements. Its id, rivals and tick are filled in once all cues are ranked."""
    areas, count = layout.areas([pattern]), len(trials.flipped)
    flipped, control_flipped = sum(trials.flipped), sum(trials.control_flipped)
    return Cue(
        id="",
        kind=pattern.kind,
        name=name,
        images=int(shown_in(areas).sum()),
        area=typical_area(areas),
        goes_with=goes_with,
        swapped_with=[],
        swaps=count,
        flip_rate=flipped / count,
        interval=wilson(flipped, count),
        control_rate=control_flipped / count,
        control_interval=wilson(control_flipped, count),
        p_value=trials.p_value,
        model_depends_on_it=trials.depends,
        dependence="yes" if trials.depends else "no" if trials.cleared else "undecided",
        part_of_subject=pattern in layout.subject,
        beside_subject=trials.decisive,
        suspect=trials.depends and pattern not in layout.subject,
        ticked=False,
    )


def _suspicion(cue: Cue) -> tuple[bool, bool, bool, float]:
    """The sort key: proven shortcuts, then pasted marks and artefacts, then other cues, then parts of the subject."""
    gap = max((entry.share - entry.elsewhere for entry in cue.goes_with), default=0.0)
    effect = cue.interval[0] - cue.control_rate
    looks_planted = cue.beside_subject and cue.kind != "scene"
    return cue.suspect, looks_planted, not cue.part_of_subject, effect if cue.suspect else max(effect, 0) + gap / 2
