"""An audit, step by step.

1. One pass gives each image's prediction and tokens. The subject, the regions and the marks are learned from a sample
   of the images, and then located in all of them.
2. A few cues are chosen for testing: those that together cover everything but the subject, the looks, and the regions
   that are most strongly associated with a class.
3. Each of them is swapped between the classes, until it is clear whether that flips predictions.
"""

from collections.abc import Sequence

from vitscope.audits.candidates import associations_of, cues_to_test, in_every_audit, without_doubles
from vitscope.audits.class_looks import look_patterns
from vitscope.audits.config import AuditConfig
from vitscope.audits.cue_listing import CueName, describe, list_cues
from vitscope.audits.cue_maps import Pattern
from vitscope.audits.cues import Cue
from vitscope.audits.earlier import Earlier
from vitscope.audits.findings import Findings
from vitscope.audits.survey import Hints, Survey, subject_source, take_survey
from vitscope.audits.swap_testing import swap_cues
from vitscope.audits.tasks.task import Task
from vitscope.audits.tokens import TokenReader
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.runs.run import Run

SWAP_PASSES = 1100  # the most forward passes that are spent on swaps, however many images there are
OTHER_CUES = 2  # how many regions and natural marks are tested. `effort` multiplies both numbers.


def audit(
    run: Run, reader: TokenReader, task: Task, examples: Sequence[Example], hints: Hints, config: AuditConfig
) -> Findings:
    """Find the cues and test them."""
    survey = take_survey(run, reader, task, examples, hints, config)
    layout, words, subject_by = survey.layout, config.subject_words, subject_source(examples, config)
    _check_given(survey)
    located = without_doubles(layout, list(survey.patterns.values()))
    goes_with = {pattern: associations_of(survey, pattern) for pattern in [*in_every_audit(survey), *located]}
    tested = cues_to_test(survey, goes_with, subject_by, OTHER_CUES * config.effort)
    trials = swap_cues(run, survey, tested, goes_with, config, SWAP_PASSES * config.effort)

    to_name = [pattern for pattern in trials if pattern.kind in ("region", "mark") and pattern not in layout.subject]
    names = hints.namer.names(layout, to_name, examples) if hints.namer and words else {}
    names |= dict.fromkeys(layout.subject, words) if words else {}
    called = {pattern: CueName(None, names.get(pattern), describe(survey, pattern)) for pattern in goes_with}
    return Findings(*list_cues(survey, called, goes_with, tested, trials, subject_by), words, subject_by)


def audit_like(
    run: Run, reader: TokenReader, task: Task, examples: Sequence[Example], earlier: Earlier, config: AuditConfig
) -> Findings:
    """Test an earlier audit's cues on this model and these images."""
    survey = take_survey(run, reader, task, examples, Hints(earlier.codebook.given), config, earlier)
    return _retest(run, survey, earlier, config, OTHER_CUES * config.effort, SWAP_PASSES * config.effort)


def audit_repaired(run: Run, survey: Survey, before: Findings, config: AuditConfig) -> list[Cue]:
    """Test the cues on which a verdict rests once more. `survey` has the repaired model and its predictions."""
    return _retest(run, survey, before.as_earlier, config, 0, SWAP_PASSES // 2).cues


def _retest(run: Run, survey: Survey, earlier: Earlier, config: AuditConfig, others: int, passes: int) -> Findings:
    """What had to be ruled out then has to be now, even if these images do not show it."""
    looks = look_patterns(survey.model.preprocess)
    known = {pattern: cue for pattern, cue in earlier.cues.items() if pattern.kind != "look" or pattern in looks}
    goes_with = {pattern: associations_of(survey, pattern) for pattern in [*known, *in_every_audit(survey)]}
    tested = cues_to_test(survey, goes_with, earlier.subject_by, others)
    tested |= {
        pattern: cue.beside_subject or tested.get(pattern, False)
        for pattern, cue in known.items()
        if cue.beside_subject or cue.suspect
    }
    trials = swap_cues(run, survey, tested, goes_with, config, passes)

    def name_of(pattern: Pattern) -> CueName:
        cue = known.get(pattern)
        if cue is None or pattern.kind == "look":  # how the classes differ in a look depends on the images
            return CueName(cue.id if cue else None, None, describe(survey, pattern))
        return CueName(cue.id, cue.name, cue.description)

    called = {pattern: name_of(pattern) for pattern in goes_with}
    listed = list_cues(survey, called, goes_with, tested, trials, earlier.subject_by)
    return Findings(*listed, earlier.subject, earlier.subject_by, reuses_cues=True)


def _check_given(survey: Survey) -> None:
    for number, cue in enumerate(survey.codebook.given):
        if Pattern("given", number) not in survey.patterns.values():
            raise InputError(
                f"Too few images show {cue.description} in the part that the model sees, so it cannot be tested. "
                "Give that cue in another way, or add images."
            )
