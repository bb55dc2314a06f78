"""`Audit`: the result of `vitscope.audit`, and its page."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from vitscope.audits import audit_text as text, pictures
from vitscope.audits.auditing import Cue, Findings, SubjectBy
from vitscope.audits.stored import save_audit
from vitscope.audits.survey import Survey
from vitscope.data.dataset import read_data
from vitscope.drawing.pages import render
from vitscope.metrics.groups import ClassifierScores, group_accuracies
from vitscope.runs.files import write_text
from vitscope.runs.records import Record
from vitscope.runs.results import Result, Table
from vitscope.targets.labels import distinct_names

PAGE = "audit.html"
_CONFUSIONS, _MISTAKES, _CUES_IN_VIEW = 10, 6, 8


@dataclass(frozen=True, eq=False)
class Confusion(Record):
    """This many `images` with the `label`, which is this `share` of them, were `predicted` to be something else."""

    label: str
    predicted: str
    images: int
    share: float


@dataclass(frozen=True, eq=False)
class Mistake(Record):
    """An `image` with this `label` that was `predicted` to be something else, with this `probability`."""

    image: str
    label: str
    predicted: str
    probability: float
    _index: int = field(repr=False)


@dataclass(frozen=True, eq=False)
class Audit(Result):
    """Whether a model depends on something that is not its subject. `save` writes audit.html and audit.json.

    verdict:     one sentence in plain words.
    outcome:     "depends" if a cue is `suspect`; "cleared"; or "undecided", if that needs more images.
    model:       its name.
    images:      how many were audited.
    subject:     what they are of, if that was given.
    subject_by:  how the subject was told from the rest: by "masks", "model-labelled", or by its "place".
    cues:        each a `Cue`, the most suspect first.
    scores:      accuracy overall, by class and by group; None without labels.
    confusions:  the commonest.
    mistakes:    the most confident.
    """

    verdict: str
    outcome: text.Outcome
    model: str
    images: int
    subject: str | None
    subject_by: SubjectBy
    cues: list[Cue] = field(repr=False)
    scores: ClassifierScores | None = field(repr=False)
    confusions: list[Confusion] = field(repr=False)
    mistakes: list[Mistake] = field(repr=False)
    _findings: Findings = field(repr=False)
    _data: str | None = field(repr=False)

    @classmethod
    def of(cls, findings: Findings, data: str | None) -> Self:
        """`data` is the path from which the images were read."""
        survey = findings.survey
        names = distinct_names(survey.model.labels or [])
        labels, predicted = ([names[index] for index in part.tolist()] for part in (survey.classes, survey.predicted))
        groups = [example.group for example in survey.examples]
        return cls(
            verdict=text.verdict(findings.cues),
            outcome=text.outcome(findings.cues),
            model=survey.model.name,
            images=len(survey.examples),
            subject=findings.subject,
            subject_by=findings.subject_by,
            cues=findings.cues,
            scores=group_accuracies(survey.predicted == survey.classes, labels, groups) if survey.labelled else None,
            confusions=_confusions(labels, predicted),
            mistakes=_mistakes(survey, labels, predicted),
            _findings=findings,
            _data=data,
        )

    def mask(self, image: Any, cues: str | Iterable[str]) -> Tensor:
        """Where these cues lie in any image, as (H, W) bool on the model's input.

        image:  a path, a PIL image, an array or a preprocessed tensor.
        cues:   their ids, as a list or as "C3,C7".
        """
        survey = self._findings.survey
        return survey.mask(read_data([image])[0], survey.find(cues))

    def view(self) -> list[Table | str]:
        header = ["cue", "what", "goes with", "swaps", "turned (95% interval)", "control", "the model depends on it"]
        rows = [text.cells(cue) for cue in self.cues[:_CUES_IN_VIEW]]
        more = [f"{len(self.cues) - len(rows)} more cues are less suspect."] * (len(self.cues) > len(rows))
        return [self.verdict, *text.findings(self.cues, self.subject_by), Table(header, rows), *more]

    def _write(self, folder: Path) -> None:
        survey = self._findings.survey
        page = render(
            f"audits/{PAGE}",
            result=self,
            text=text,
            strips={cue.id: pictures.cue_pictures(survey, cue) for cue in self.cues},
            heatmaps=[pictures.mistake_pictures(survey, mistake._index) for mistake in self.mistakes],
            command=self._command(folder),
        )
        save_audit(folder, survey, self._data, self)
        write_text(folder / PAGE, page)

    def _command(self, folder: Path) -> str:
        """The start of the command that repairs this audit."""
        words = ["vitscope", "repair", os.path.abspath(folder)]
        words += [] if self._findings.survey.model.provenance.arguments else ["--model", "MODEL"]
        return shlex.join(words + ([] if self._data else ["--data", "DATA"]))


def _confusions(labels: list[str], predicted: list[str]) -> list[Confusion]:
    sizes, pairs = Counter(labels), Counter(pair for pair in zip(labels, predicted, strict=True) if pair[0] != pair[1])
    return [Confusion(*pair, count, count / sizes[pair[0]]) for pair, count in pairs.most_common(_CONFUSIONS)]


def _mistakes(survey: Survey, labels: list[str], predicted: list[str]) -> list[Mistake]:
    wrong = [at for at in survey.confidence.argsort(descending=True).tolist() if labels[at] != predicted[at]]
    return [
        Mistake(survey.examples[at].name, labels[at], predicted[at], float(survey.confidence[at]), at)
        for at in wrong[:_MISTAKES]
    ]
