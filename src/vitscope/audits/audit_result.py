"""`Audit`: the result of `vitscope.audit`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from vitscope.audits import audit_text as text, check_text
from vitscope.audits.audit_page import PAGE, render_cell, render_page
from vitscope.audits.basis import Basis
from vitscope.audits.checks.checking import TestScores
from vitscope.audits.checks.doubtful_labels import DoubtfulLabel
from vitscope.audits.checks.duplicates import Duplicates, Leak
from vitscope.audits.checks.properties import Property
from vitscope.audits.checks.slices import Slice
from vitscope.audits.cues import Cue
from vitscope.audits.finding_tables import write_tables
from vitscope.audits.findings import Findings
from vitscope.audits.gate import PROBLEM_OF, CheckName, Problem
from vitscope.audits.mistakes import Confusion, Mistake, common_confusions, confident_mistakes
from vitscope.audits.stored import save_audit
from vitscope.audits.subject import SubjectBy
from vitscope.audits.tasks.task import TaskKind
from vitscope.data.aliases import ImageLike
from vitscope.data.dataset import read_data
from vitscope.metrics.groups import ClassifierScores
from vitscope.runs.files import write_text
from vitscope.runs.results import Result, Table

_CUES_IN_VIEW = 8


@dataclass(frozen=True, eq=False)
class Audit(Result):
    """Whether a model depends on something other than the subject of the images.

    `save` writes audit.html, a CSV file for each kind of finding, and the files that `load_audit` and `repair` open.

    Attributes:
        verdict: The conclusion, in one sentence.
        outcome: "depends" if any cue is `suspect`, "cleared" if the background, the pasted marks and the looks were
            ruled out in every class, and "undecided" if these images show neither.
        problems: What was found, in the words of `--fail-on`: "depends" or "undecided", "leak", "slice", "property",
            "duplicate" and "label".
        model: The name of the audited model.
        task: What it predicts for an image: "one class", "several labels", or a number ("regression").
        scoring: For the last two, what counts as a correct prediction, and as a class.
        images: The number of audited images.
        left_out: The number of other images in the data, which `limit` or `classes` left out.
        copies: How many of the audited images are copies of another. An image and its copies count once.
        subject: What the images show, if you gave that in words.
        subject_by: How the subject was found: from your "masks" or your "drawing", by an image-text model
            ("model-labelled"), or guessed from its "place" in the middle of the images.
        reuses_cues: Whether the cues and the subject are those of an earlier audit, which you gave as `like`.
        cues: Each `Cue` with its measurements, the most suspect first.
        checked: Which of the next five checks could be made. The list of any other says nothing.
        properties: Simple properties of the images, such as their size, and whether each predicts the label.
        duplicates: The groups of audited images that are copies of each other. Conflicting labels come first.
        leaks: The test images that are copies of audited images, or show the same patient.
        doubtful_labels: The images that look like another class than their own, the most doubtful first.
        slices: The groups of test images on which the model is clearly worse.
        test: The accuracy on the test images, with and without the leaks. None if you gave none.
        scores: The accuracy overall, by class and by group. None if the images have no labels.
        confusions: The pairs of classes that the model confuses most often.
        mistakes: The wrong predictions of which the model was most confident.
    """

    verdict: str
    outcome: text.Outcome
    problems: list[Problem]
    model: str
    task: TaskKind = field(repr=False)
    scoring: str | None = field(repr=False)
    images: int
    left_out: int = field(repr=False)
    copies: int
    subject: str | None
    subject_by: SubjectBy
    reuses_cues: bool = field(repr=False)
    cues: list[Cue] = field(repr=False)
    checked: list[CheckName] = field(repr=False)
    properties: list[Property] = field(repr=False)
    duplicates: list[Duplicates] = field(repr=False)
    leaks: list[Leak] = field(repr=False)
    doubtful_labels: list[DoubtfulLabel] = field(repr=False)
    slices: list[Slice] = field(repr=False)
    test: TestScores | None = field(repr=False)
    scores: ClassifierScores | None = field(repr=False)
    confusions: list[Confusion] = field(repr=False)
    mistakes: list[Mistake] = field(repr=False)
    _findings: Findings = field(repr=False)
    _basis: Basis = field(repr=False)
    _data: str | None = field(repr=False)

    @classmethod
    def of(cls, findings: Findings, basis: Basis, data: str | None) -> Self:
        """Return the result for these findings. `data` is the path of the images, or None if they were in memory."""
        survey, task = findings.survey, findings.survey.task
        voters = np.flatnonzero(survey.distinct).tolist()
        targets, predicted = survey.targets[voters], survey.predicted[voters]
        groups = [survey.examples[at].group for at in voters]
        outcome = text.outcome(findings.cues)
        problems: list[Problem] = [] if outcome == "cleared" else [outcome]
        problems += [PROBLEM_OF[line.check] for line in check_text.lines(findings) if line.is_problem]
        return cls(
            verdict=text.verdict(findings.cues, findings.subject_by),
            outcome=outcome,
            problems=problems,
            model=survey.model.name,
            task=task.kind,
            scoring=task.scoring,
            images=len(survey.examples),
            left_out=findings.left_out,
            copies=len(survey.examples) - len(voters),
            subject=findings.subject,
            subject_by=findings.subject_by,
            reuses_cues=findings.reuses_cues,
            cues=findings.cues,
            **findings.checks,
            scores=task.scores(predicted, targets, groups) if survey.labelled else None,
            confusions=[]
            if task.kind == "regression"
            else common_confusions(task.names(targets), task.names(predicted)),
            mistakes=confident_mistakes(survey),
            _findings=findings,
            _basis=basis,
            _data=data,
        )

    def mask(self, image: ImageLike, cues: str | Iterable[str]) -> Tensor:
        """Locate cues in any image, including one that was not audited.

        Args:
            image: A path, a PIL image, an array or a preprocessed tensor.
            cues: The ids of the cues, as a list or as "C3,C7".

        Returns:
            A boolean (height, width) tensor at the model's input size, which is true where any of the cues lies.
        """
        survey = self._findings.survey
        self._basis.token_source.check(survey.reader.token_source.snapshot(), "The audit's cues were")
        return survey.mask(read_data([image])[0], survey.find(cues))

    def view(self) -> list[Table | str]:
        """Return the verdict, the measurements behind it, a table of the most suspect cues, and the checks."""
        table = Table(text.HEADER, [text.cells(cue, self.subject_by) for cue in self.cues[:_CUES_IN_VIEW]])
        findings = text.findings(self.cues, self.subject_by, self.reuses_cues)
        parts: list[Table | str] = [self.verdict, *findings, *filter(None, [self.scoring]), table]
        if len(self.cues) > _CUES_IN_VIEW:
            parts.append(f"The table shows the {_CUES_IN_VIEW} most suspect of {len(self.cues)} cues.")
        return [*parts, *(f"{line.title}: {line.text}" for line in check_text.lines(self._findings))]

    def _repr_html_(self) -> str:
        return super()._repr_html_() + render_cell(self._findings)

    def _write(self, folder: Path) -> None:
        self._basis.check(self._findings.survey)
        page = render_page(self, self._findings, self._data, folder)
        save_audit(folder, self._findings, self._basis, self._data, self)
        write_tables(folder, self._findings)
        write_text(folder / PAGE, page)
