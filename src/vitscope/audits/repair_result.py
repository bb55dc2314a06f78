"""`Repair`: the result of `vitscope.repair`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from vitscope.audits import repair_text as text
from vitscope.audits.basis import Basis
from vitscope.audits.comparison_result import Comparison
from vitscope.audits.cue_selection import Choice, ChosenBy
from vitscope.audits.cues import Cue
from vitscope.audits.judging import Accuracies, Outcome, Reason, outcome_of
from vitscope.audits.real_images import Gain
from vitscope.audits.records import Records
from vitscope.audits.remaining import RemainingDependence
from vitscope.audits.repair_page import PAGE, deciding_test, render_page, worst_class
from vitscope.audits.repairing import Repaired
from vitscope.audits.report_page import REPORT, render_report
from vitscope.audits.stored_repair import REPAIR, save_repair
from vitscope.audits.swap_files import write_swaps
from vitscope.audits.swap_folder import check_swaps_folder
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.model import Model
from vitscope.models.refit import RefitSettings
from vitscope.runs.files import write_text
from vitscope.runs.results import Result, Table
from vitscope.runs.run import Run
from vitscope.runs.saving import saving


@dataclass(frozen=True, eq=False)
class Repair(Result):
    """A repaired model, in `model`, with what was measured about it.

    `save` writes repair.html, report.html for a reviewer, and the new weights, in a folder that `load` opens as a
    model. If the repair failed, the measurements are those of the new head, which was not kept.

    Attributes:
        verdict: The conclusion, in a sentence or a few.
        outcome: "helped" if real images show a gain. "unconfirmed" if the dependence is gone in edited images, but no
            real images show a gain. "failed" otherwise, and then `model` is the original model.
        helped: Whether the outcome is "helped".
        reason: What decided the outcome, in a few words.
        cues: The ids of the cues that were swapped.
        chosen_by: Who chose those cues: "you", an image-text model ("model-labelled"), or the "audit".
        images: The number of original images that the new head was fitted on. Copies count once.
        swaps: The number of changed images that it was also fitted on: swaps, controls, and any clean versions.
        settings: The settings of the refit.
        blocks: How many of the last blocks were fine-tuned and kept.
        remaining: The dependence before and after, on the swapped cues and on proven ones that were left in.
        unchanged: The accuracy on the held-out images as they are, which is what the repair cost there.
        held_out_gain: The gain on those images, if cue and class disagree in ten or more of them.
        test_gain: The gain on the test images.
        test_copies: The number of test images that were left out, as copies of audited images or of each other, or as
            images of audited patients.
        held_out: A `Comparison` on the held-out images, in the groups "original" and "swapped".
        test: A `Comparison` on the test images, or None if you gave none.
        cues_after: The audit's cues, tested again on the repaired model, with the same ids. None if the repair failed.
        records: The version, the date, and hashes of the models and the images.
    """

    verdict: str
    outcome: Outcome
    helped: bool
    reason: Reason
    cues: list[str]
    chosen_by: ChosenBy
    images: int
    swaps: int
    settings: RefitSettings
    blocks: int
    remaining: list[RemainingDependence] = field(repr=False)
    unchanged: Accuracies = field(repr=False)
    held_out_gain: Gain | None = field(repr=False)
    test_gain: Gain | None = field(repr=False)
    test_copies: int = field(repr=False)
    held_out: Comparison = field(repr=False)
    test: Comparison | None = field(repr=False)
    cues_after: list[Cue] | None = field(repr=False)
    records: Records = field(repr=False)
    _repaired: Repaired = field(repr=False)
    _choice: Choice = field(repr=False)
    _basis: Basis = field(repr=False)
    _blocks_tried: int = field(repr=False)

    @classmethod
    def of(cls, repaired: Repaired, choice: Choice, basis: Basis, blocks_tried: int, records: Records) -> Self:
        """Return the result for a finished repair. `blocks_tried` is the number that the user asked for."""
        evidence, outcome = repaired.evidence, outcome_of(repaired.reason)
        return cls(
            verdict=text.verdict(repaired),
            outcome=outcome,
            helped=outcome == "helped",
            reason=repaired.reason,
            cues=choice.ids,
            chosen_by=choice.by,
            images=sum(row.kind == "original" for row in repaired.rows),
            swaps=sum(row.is_changed for row in repaired.rows),
            settings=repaired.settings,
            blocks=repaired.blocks,
            remaining=evidence.remaining,
            unchanged=evidence.unchanged,
            held_out_gain=evidence.held_out,
            test_gain=evidence.test,
            test_copies=repaired.test_copies,
            held_out=Comparison.of(repaired.held_out),
            test=None if evidence.tested is None else Comparison.of(evidence.tested),
            cues_after=repaired.cues_after,
            records=records,
            _repaired=repaired,
            _choice=choice,
            _basis=basis,
            _blocks_tried=blocks_tried,
        )

    @property
    def model(self) -> Model:
        """The repaired model, or the original one if the repair failed."""
        return self._repaired.model

    @property
    def has_new_head(self) -> bool:
        return self.outcome != "failed"

    def findings(self) -> list[str]:
        """Return three paragraphs: what was done, what was measured, and what is still open. The last may be empty."""
        paragraphs = (
            text.what_was_done(self._repaired, self._choice, self._blocks_tried),
            text.what_was_measured(self._repaired.evidence),
            text.what_would_settle_it(self._repaired, self._choice),
        )
        return [" ".join(sentences) for sentences in paragraphs]

    def view(self) -> list[Table | str]:
        """Return the verdict, the findings, and the accuracies on the test images if there are any."""
        parts: list[Table | str | None] = [self.verdict, *self.findings(), worst_class(self.test, self.held_out)]
        if self.test:
            after = "" if self.has_new_head else ", where “after” is the new head that was not kept"
            parts += [f"On the test images{after}:", *self.test.tables()]
            parts += [deciding_test(self.test, self.test_gain), self.test.harm()]
        return list(filter(None, parts))

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write repair.html, report.html and the new weights, so that `load(out)` gives the model.

        Args:
            out: The folder for them.
            overwrite: Whether to replace a different model that is already there.
        """
        folder, original = Path(out).expanduser(), self._choice.survey.model
        check_model_folder(folder, REPAIR, original if original.provenance.arguments else None)
        self._basis.check(self._choice.survey)
        with saving(overwrite) as save:
            self._write(folder)
            if self.has_new_head and original.provenance.arguments:
                save.afterwards.append(lambda: self.model.note_saved_in(folder))

    def save_swaps(self, out: str | os.PathLike[str], progress: bool = True) -> Path:
        """Write the swapped images and their controls as a data set, at the model's input size.

        Args:
            out: The folder for swaps/ and swaps.csv.
            progress: Whether to show progress.

        Returns:
            The path of swaps.csv, whose columns are image, label, original and donor.
        """
        check_swaps_folder(Path(out).expanduser(), [self.records.data], self._choice.survey.examples)
        self._basis.check_images(self._choice.survey)
        with Run(out, "swaps", progress) as run, run.saving():
            return write_swaps(run, self._choice.survey, self._repaired.rows)

    def _write(self, folder: Path) -> None:
        page = render_page(self, self._repaired, self._choice, folder)
        save_repair(folder, self._choice.survey.model, self._repaired.weights, self)
        write_text(folder / PAGE, page)
        write_text(folder / REPORT, render_report(self, self._repaired, self._choice, self.records))
