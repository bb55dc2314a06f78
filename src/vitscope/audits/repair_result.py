"""`Repair`: the result of `vitscope.repair`, and its page."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from vitscope.audits.comparison_result import Comparison
from vitscope.audits.cue_selection import Choice, ChosenBy
from vitscope.audits.pictures import photo
from vitscope.audits.repairing import Repaired
from vitscope.audits.stored import REPAIR, save_repair
from vitscope.audits.swap_files import write_swaps
from vitscope.audits.swap_folder import check_swaps_folder
from vitscope.drawing.figures import data_uri
from vitscope.drawing.pages import render
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.model import Model
from vitscope.models.refit import RefitSettings
from vitscope.runs.files import write_text
from vitscope.runs.results import Result, Table
from vitscope.runs.run import Run
from vitscope.runs.saving import saving

PAGE = "repair.html"
_SWAPS_SHOWN = 12
_CHOSEN_BY = {
    "you": "your choice",
    "audit": "the audit's suggestion",
    "model-labelled": "chosen by an image-text model, so model-labelled",
}


@dataclass(frozen=True, eq=False)
class Repair(Result):
    """A repaired model, in `model`, with its accuracy before and after.

    `save` writes repair.html and the new weights, in a folder that `load` opens as a model.

    Attributes:
        verdict: The conclusion, in one sentence or two.
        helped: Whether the repair helped on held-out images. If it did not, `model` is the original model.
        cues: The ids of the cues that were swapped.
        chosen_by: Who chose those cues: "you", an image-text model ("model-labelled"), or the "audit".
        images: The number of original images that the new head was fitted on.
        swaps: The number of changed copies of them that it was also fitted on: swaps, and any clean versions.
        settings: The settings of the refit, as tuned on held-out images.
        blocks: How many of the last blocks were fine-tuned and kept.
        held_out: A `Comparison` on the held-out images, in the groups "original" and "swapped".
        test: A `Comparison` on the test images, or None if you gave none.
    """

    verdict: str
    helped: bool
    cues: list[str]
    chosen_by: ChosenBy
    images: int
    swaps: int
    settings: RefitSettings
    blocks: int
    held_out: Comparison = field(repr=False)
    test: Comparison | None = field(repr=False)
    _repaired: Repaired = field(repr=False)
    _choice: Choice = field(repr=False)
    _blocks_tried: int = field(repr=False)
    _data: str | None = field(repr=False)

    @classmethod
    def of(cls, repaired: Repaired, choice: Choice, blocks_tried: int, data: str | None) -> Self:
        """Return the result for a finished repair.

        `blocks_tried` is the number that the user asked for, and `data` is the path of the audited images.
        """
        test = None if repaired.test is None else Comparison.of(repaired.test)
        return cls(
            verdict=_verdict(repaired.refusal, test),
            helped=repaired.refusal is None,
            cues=choice.ids,
            chosen_by=choice.by,
            images=sum(row.kind == "original" for row in repaired.rows),
            swaps=sum(row.is_changed for row in repaired.rows),
            settings=repaired.settings,
            blocks=repaired.blocks,
            held_out=Comparison.of(repaired.held_out),
            test=test,
            _repaired=repaired,
            _choice=choice,
            _blocks_tried=blocks_tried,
            _data=data,
        )

    @property
    def model(self) -> Model:
        """The repaired model, or the original one if the repair did not help."""
        return self._repaired.model

    def findings(self) -> list[str]:
        """Return sentences that say what was swapped and which weights changed."""
        swapped = ", ".join(self.cues) or "the background"
        clean = sum(row.kind == "clean" for row in self._repaired.rows)
        sentences = [
            f"The repair swapped {swapped} ({_CHOSEN_BY[self.chosen_by]}) between the classes, "
            f"in {self.swaps - clean:,} copies of {self.images:,} images."
        ]
        if clean:
            sentences.append(f"It also used the clean versions of {clean:,} images.")
        if self.blocks:
            blocks = "block was" if self.blocks == 1 else f"{self.blocks} blocks were"
            sentences.append(f"The head was refitted, and the last {blocks} fine-tuned.")
        elif self.helped and self._blocks_tried:
            sentences.append("Only the head was changed, because fine-tuning blocks did no better.")
        elif self.helped:
            sentences.append("Only the head was changed.")
        if not self._choice.survey.labelled:
            sentences.append("The images have no labels, so the original model's predictions were used as labels.")
        if self.test is None and self.helped:
            sentences.append("Swapped images are synthetic. Confirm the gain on real images, with --test.")
        return sentences

    def view(self) -> list[Table | str]:
        """Return the verdict, what was done, and a table of the accuracies before and after."""
        shown = self.test if self.test and self.helped else self.held_out
        where = "On the test images:" if shown is self.test else "On held-out images, both original and swapped:"
        return [self.verdict, *self.findings(), where, *shown.tables(), *filter(None, [shown.harm()])]

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write repair.html and the new weights, so that `load(out)` gives the model.

        Args:
            out: The folder for them.
            overwrite: Whether to replace a different model that is already there.
        """
        folder, original = Path(out).expanduser(), self._choice.survey.model
        check_model_folder(folder, REPAIR, original if original.provenance.arguments else None)
        with saving(overwrite) as save:
            self._write(folder)
            if self.helped and original.provenance.arguments:
                save.afterwards.append(lambda: self.model.note_saved_in(folder))

    def save_swaps(self, out: str | os.PathLike[str], progress: bool = True) -> Path:
        """Write the swapped images as a data set, at the model's input size.

        Args:
            out: The folder for swaps/ and swaps.csv.
            progress: Whether to show progress.

        Returns:
            The path of swaps.csv, whose columns are image, label, original and donor.
        """
        check_swaps_folder(Path(out).expanduser(), [self._data], self._choice.survey.examples)
        with Run(out, "swaps", progress) as run, run.saving():
            return write_swaps(run, self._choice.survey, self._repaired.rows)

    def _write(self, folder: Path) -> None:
        survey = self._choice.survey
        changed = [row for row in self._repaired.rows if row.is_changed]
        shown = changed[:: max(len(changed) // _SWAPS_SHOWN, 1)][:_SWAPS_SHOWN]
        page = render(f"audits/{PAGE}", result=self, swaps=[data_uri(photo(survey, row.example)) for row in shown])
        save_repair(folder, survey.model, self._repaired.weights, self)
        write_text(folder / PAGE, page)


def _verdict(refusal: str | None, test: Comparison | None) -> str:
    if refusal:
        return f"The repair did not help: on held-out images, {refusal}. The original head is kept."
    if test is None or test.paired is None:
        return "The repair helped on held-out images."
    if test.paired.significant and test.paired.change < 0:
        return "The repair helped on held-out swapped images, but made the model less accurate on the test images."
    if not test.paired.significant:
        return "The repair helped on held-out images. The test images show no clear change in overall accuracy."
    if test.worsened and test.worsened[0].significant:
        return "The repair helped on held-out images and on the test images, but a class or group got worse."
    return "The repair helped on held-out images and on the test images."
