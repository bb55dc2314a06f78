"""From the trials to the list of cues: each one's measurements, description, rank, id and tick."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from vitscope.audits.association import Association
from vitscope.audits.candidates import Associations, find_rivals, widest_gap
from vitscope.audits.cue_maps import ARTEFACT, SCENE, Pattern, typical_area
from vitscope.audits.cues import Cue
from vitscope.audits.descriptions import describe_background, describe_look, describe_place, has_fixed_colour
from vitscope.audits.looks import LOOKS
from vitscope.audits.subject import SubjectBy
from vitscope.audits.survey import Survey
from vitscope.audits.telltale import predicts_class
from vitscope.audits.trials import FLIPPED, WEAKENED, Trials
from vitscope.metrics.statistics import wilson

BY_HEART = 0.95  # the accuracy from which a model may have memorised the images
OVERRULING = 0.4  # the share of the predictions that a look must flip, to be a shortcut where there is no background
TELLING = 0.6  # the separation of the classes from which a look counts as one of theirs


class CueName(NamedTuple):
    """What a cue is called. A new one has no id yet."""

    id: str | None
    name: str | None
    description: str


def list_cues(
    survey: Survey,
    called: Mapping[Pattern, CueName],
    goes_with: Associations,
    tested: Mapping[Pattern, bool],
    trials: Mapping[Pattern, Trials],
    subject_by: SubjectBy,
) -> tuple[Survey, list[Cue]]:
    """Rank the cues, and give each that has no id the next free one. Return the survey with those ids, and the cues."""
    cues = {
        pattern: _cue(survey, pattern, name, goes_with[pattern], trials.get(pattern), tested.get(pattern, False))
        for pattern, name in called.items()
    }
    taken, rivals = {name.id for name in called.values()}, find_rivals(survey, goes_with)
    free = (name for name in map("C{}".format, count()) if name not in taken)
    ids = {pattern: called[pattern].id or next(free) for pattern in _ranked(cues, survey)}
    ranked = [
        replace(
            cues[pattern],
            id=name,
            swapped_with=[ids[rival] for rival in rivals.get(pattern, ()) if rival in ids],
            ticked=_is_ticked(cues[pattern], pattern, survey, subject_by),
        )
        for pattern, name in ids.items()
    ]
    return replace(survey, patterns={name: pattern for pattern, name in ids.items()}), ranked


def _cue(
    survey: Survey,
    pattern: Pattern,
    called: CueName,
    goes_with: list[Association],
    trials: Trials | None,
    is_decisive: bool,
) -> Cue:
    """Return the cue's measurements. Its id, rivals and tick are filled in once all cues are ranked."""
    layout, labels, done = survey.layout, survey.task.class_names, trials.done if trials else []
    flipped, control_flipped = trials.counts(FLIPPED) if trials else (0, 0)
    weakened, control_weakened = trials.counts(WEAKENED) if trials else (0, 0)
    dependence = trials.dependence if trials else "untested"
    is_memorised = dependence == "yes" and _may_be_memorised(survey, pattern)
    if is_memorised:
        dependence = "undecided"
    # The look of a subject that fills the frame is that subject's own, unless it overrules all the rest of it.
    fills_frame = pattern.kind == "look" and not _has_backgrounds(survey)
    is_subject = pattern in layout.subject or (fills_frame and flipped - control_flipped < OVERRULING * len(done))
    return Cue(
        id="",
        kind=pattern.kind,
        name=called.name,
        images=int(layout.shows(pattern)[survey.distinct].sum()),
        area=typical_area(layout.areas([pattern])),
        goes_with=goes_with,
        swapped_with=[],
        swaps=len(done),
        flip_rate=flipped / max(len(done), 1),
        interval=wilson(flipped, len(done)),
        control_rate=control_flipped / max(len(done), 1),
        control_interval=wilson(control_flipped, len(done)),
        p_value=trials.p_value if trials else 1.0,
        model_depends_on_it=dependence == "yes",
        dependence=dependence,
        part_of_subject=is_subject,
        beside_subject=is_decisive,
        suspect=dependence == "yes" and not is_subject,
        ticked=False,
        description=called.description,
        weakened_rate=weakened / len(done) if done else None,
        control_weakened_rate=control_weakened / len(done) if done else None,
        may_be_memorised=is_memorised,
        edited=sum(trial.swapped != 1 for trial in done),
        look=LOOKS[pattern.number].name if pattern.kind == "look" else None,
        open_classes=[labels[each] for each in trials.open_classes] if trials and dependence == "undecided" else [],
        has_swaps_left=trials is not None and (trials.is_cut_short or len(done) < len(trials.planned)),
    )


def _has_backgrounds(survey: Survey) -> bool:
    return bool(survey.layout.shows(SCENE).mean() > 0.8)


def _may_be_memorised(survey: Survey, pattern: Pattern) -> bool:
    """A model that knows its images by heart recognises a donor's background, even one that predicts no class."""
    if survey.background_classes is None or pattern.kind not in ("scene", "region") or pattern in survey.layout.subject:
        return False
    correct, classes = survey.correct[survey.distinct], survey.classes[survey.distinct]
    is_by_heart = survey.labelled and bool(correct.float().mean() >= BY_HEART)
    return is_by_heart and not predicts_class(survey.background_classes[survey.distinct], classes)


def describe(survey: Survey, pattern: Pattern) -> str:
    classes, labels = survey.classes.numpy(), survey.task.class_names
    if pattern.kind == "look":
        return describe_look(survey.looks, pattern, classes, labels)
    if pattern.kind == "given":
        return survey.codebook.given[pattern.number].description
    if pattern == SCENE:
        return describe_background(survey.layout, pattern, classes, labels, survey.originals)
    if pattern == ARTEFACT:
        return "the difference from the clean image"
    return describe_place(survey.layout, pattern, survey.originals)


def _is_ticked(cue: Cue, pattern: Pattern, survey: Survey, subject_by: SubjectBy) -> bool:
    """Without a subject from the user, only what was pasted on, or what the user named, is safe to remove."""
    if cue.part_of_subject or not cue.images:
        return False
    is_pasted, is_stated = pattern in survey.layout.pasted, subject_by in ("model-labelled", "drawing")
    if pattern in survey.layout.in_frame and not cue.suspect:
        return False
    if is_pasted and subject_by == "place":  # it could also be a small subject
        is_pasted = has_fixed_colour(survey.layout, pattern, survey.originals)
    if is_pasted or cue.kind in ("given", "artefact"):
        return cue.suspect or bool(cue.goes_with) or is_stated
    if subject_by == "place":
        return False
    if cue.kind == "look":
        return cue.suspect and _has_backgrounds(survey)
    return cue.suspect or (cue.kind == "scene" and is_stated)


def _weight(pattern: Pattern, cue: Cue, survey: Survey) -> float:
    """How much a proven cue's effect counts in the ranking.

    The background brings along the donor's look, and whatever was missed of a mark, so it and its parts count less. An
    edit only approximates a look, so a look that tells the classes apart counts more. One that hardly does is more
    likely a side effect of another cue.
    """
    if cue.look:
        return 1.5 if survey.looks.separation(pattern.number) >= TELLING else 0.4
    if pattern in survey.layout.in_frame:  # if it does as much as the whole background, it is the cue
        return 0.55
    return 1 if cue.beside_subject and cue.kind != "scene" else 0.5


def _ranked(cues: Mapping[Pattern, Cue], survey: Survey) -> list[Pattern]:
    """Proven shortcuts come first, then what was pasted on or named, then the other cues, then parts of the subject."""

    def suspicion(pattern: Pattern) -> tuple[bool, bool, bool, bool, float]:
        cue = cues[pattern]
        is_specific = cue.beside_subject and cue.kind not in ("scene", "look")
        effect = abs(cue.effect)
        strength = _weight(pattern, cue, survey) * effect if cue.suspect else effect + widest_gap(cue.goes_with) / 2
        return cue.suspect, is_specific and not cue.suspect, not cue.part_of_subject, cue.swaps > 0, strength

    return sorted(cues, key=suspicion, reverse=True)
