"""An audit, step by step.

1. One pass gives each image's prediction and tokens. Regions and marks are learned from a sample, and found in all.
2. The cues that are the subject are told from the rest: by masks, by an image-text model, or by their place.
3. Each cue is set against the classes, and tested by swaps.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from vitscope.audits.association import Association, associations
from vitscope.audits.layout import (
    ARTEFACT,
    NO_MASK,
    SCENE,
    Kind,
    Layout,
    Pattern,
    shown_in,
    typical_area,
)
from vitscope.audits.survey import Survey, common, take_survey
from vitscope.audits.tokens import TokenReader
from vitscope.audits.trials import Trials, plan, run_trials
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.metrics.statistics import wilson
from vitscope.models.model import Model
from vitscope.runs.records import Record
from vitscope.runs.run import Run

PASSES, LEAST_SWAP_PASSES = 3.4, 320  # an image, which leaves room for what is no pass; and in all

Dependence = Literal["yes", "no", "undecided"]
SubjectBy = Literal["masks", "model-labelled", "place"]


@dataclass(frozen=True, eq=False)
class Cue(Record):
    """Something that recurs in the images.

    id:                   such as "C3", by which `repair` and `Audit.mask` take it.
    kind:                 "mark", "region", "scene" (all but the subject and pasted marks) or "artefact" (what the
                          `clean` column removes).
    name:                 model-labelled, if a subject was given.
    images:               how many show it.
    area:                 the share of such an image that it takes.
    goes_with:            the classes in which it is commoner than chance allows. This is a fact about the data.
    swapped_with:         the ids of the marks that other classes have in its stead, and for which it was exchanged.
    swaps:                how many right predictions it was tested on.
    flip_rate, interval:  the share of them that turned when it was swapped with another class's, with a 95% interval.
    control_rate, control_interval:  the same when it was swapped within the class.
    p_value:              of McNemar's exact one-sided test between the two.
    model_depends_on_it:  whether the swap turns at least 5 points more than the control, with p < 0.01.
    dependence:           "yes" if so, "no" if it surely turns under 10 points more, and otherwise "undecided".
    part_of_subject:      whether it seems to be what the images are of.
    beside_subject:       whether it is one of the few cues that together cover all but the subject.
    suspect:              the model depends on it, and it is no part of the subject.
    ticked:               whether `repair` swaps it, when it is told nothing else.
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
    survey: Survey
    cues: list[Cue]
    subject: str | None
    subject_by: SubjectBy


def audit(
    run: Run,
    reader: TokenReader,
    examples: Sequence[Example],
    subject: tuple[str, Model] | None,
    batch_size: int,
    seed: int,
) -> Findings:
    """The cues, most suspect first. `subject` is its name, and the image-text model that looks for it."""
    survey, names = take_survey(run, reader, examples, batch_size, seed), dict[Pattern, str]()
    subject_by: SubjectBy = "masks" if (survey.layout.maps.objects != NO_MASK).any() else "place"
    if subject:
        (survey, names), subject_by = survey.with_subject(run, *subject), "model-labelled"
    layout, classes, labels = survey.layout, survey.classes.numpy(), survey.model.labels or []
    right, rng = (survey.predicted == survey.classes).numpy(), random.Random(seed)
    candidates = [*common(layout, [SCENE, ARTEFACT]), *survey.patterns.values()]
    goes_with = {each: associations(layout.areas([each]), classes, labels) for each in candidates}
    goes_with[SCENE] = []  # every image has one
    rivals, trials, beside_subject = _rivals(layout, goes_with), {}, survey.beside_subject()
    for pattern in candidates:
        swapper = survey.swapper([pattern, *rivals.get(pattern, ())])
        if planned := plan(swapper, shown_in(layout.areas([pattern])), classes, right, rng):
            head_start, weight = 0.02 + 0.05 * bool(goes_with[pattern]), 0.25 if pattern in layout.subject else 1.0
            trials[pattern] = Trials(swapper, planned, pattern in beside_subject, head_start, weight)
    if not trials:
        raise InputError("No cue can be swapped between the classes that the model gets right. Give more images.")
    passes = max(int(len(examples) * max(PASSES - reader.passes, 0.5)), LEAST_SWAP_PASSES)
    run_trials(run, survey.model, list(trials.values()), classes, passes, batch_size)

    cues = {}
    for pattern, tried in trials.items():
        cue = _cue(layout, pattern, names.get(pattern), goes_with[pattern], tried)
        in_data = pattern in layout.pasted and bool(cue.goes_with) and not cue.part_of_subject
        cues[pattern] = replace(cue, ticked=cue.beside_subject if subject else cue.suspect or in_data)
    order = sorted(cues, key=lambda pattern: _suspicion(cues[pattern]), reverse=True)
    ids = {pattern: f"C{number}" for number, pattern in enumerate(order)}
    ranked = [
        replace(cues[pattern], id=name, swapped_with=[ids[rival] for rival in rivals.get(pattern, ()) if rival in ids])
        for pattern, name in ids.items()
    ]
    survey = replace(survey, patterns={name: pattern for pattern, name in ids.items()})
    return Findings(survey, ranked, subject[0] if subject else None, subject_by)


def _rivals(layout: Layout, goes_with: Mapping[Pattern, list[Association]]) -> dict[Pattern, list[Pattern]]:
    """For each pasted mark, those that other classes have in its stead. An exchange must move both."""
    marks = sorted(mark for mark in layout.pasted - layout.subject if goes_with.get(mark))
    labels = {mark: {entry.label for entry in goes_with[mark]} for mark in marks}
    return {mark: [other for other in marks if labels[mark].isdisjoint(labels[other])] for mark in marks}


def _cue(layout: Layout, pattern: Pattern, name: str | None, goes_with: list[Association], trials: Trials) -> Cue:
    areas, count = layout.areas([pattern]), len(trials.turned)
    turned, control_turned = sum(trials.turned), sum(trials.control_turned)
    return Cue(
        id="",
        kind=pattern.kind,
        name=name,
        images=int(shown_in(areas).sum()),
        area=typical_area(areas),
        goes_with=goes_with,
        swapped_with=[],
        swaps=count,
        flip_rate=turned / count,
        interval=wilson(turned, count),
        control_rate=control_turned / count,
        control_interval=wilson(control_turned, count),
        p_value=trials.p_value,
        model_depends_on_it=trials.depends,
        dependence="yes" if trials.depends else "no" if trials.cleared else "undecided",
        part_of_subject=pattern in layout.subject,
        beside_subject=trials.decisive,
        suspect=trials.depends and pattern not in layout.subject,
        ticked=False,
    )


def _suspicion(cue: Cue) -> tuple[bool, bool, bool, float]:
    """Proven shortcuts; then planted-looking marks; then what else lies beside the subject; then the subject."""
    gap = max((entry.share - entry.elsewhere for entry in cue.goes_with), default=0.0)
    effect = cue.interval[0] - cue.control_rate
    planted = cue.beside_subject and cue.kind != "scene"
    return cue.suspect, planted, not cue.part_of_subject, effect if cue.suspect else max(effect, 0) + gap / 2
