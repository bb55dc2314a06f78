"""`Repair`: the result of `vitscope.repair`, its page, and its swapped images."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from vitscope.audits.comparison_result import Comparison
from vitscope.audits.cue_selection import Choice, ChosenBy
from vitscope.audits.pictures import photo
from vitscope.audits.repairing import Repaired
from vitscope.audits.stored import save_repair
from vitscope.data.tables import table_text
from vitscope.drawing.figures import data_uri
from vitscope.drawing.pages import render
from vitscope.models.model import Model
from vitscope.models.refit import RefitSettings
from vitscope.runs.files import write_bytes, write_text
from vitscope.runs.results import Result, Table
from vitscope.runs.run import Run

PAGE, SWAPS = "repair.html", "swaps.csv"
_SWAPS_SHOWN = 12
_CHOSEN_BY = {"you": "as you chose", "audit": "as the audit suggested", "model-labelled": "a model-labelled choice"}


@dataclass(frozen=True, eq=False)
class Repair(Result):
    """A repair, whose `model` is the repaired one. `save` writes repair.html, and what `load` needs to give that model.

    verdict:    one sentence in plain words.
    helped:     whether it did, on held-out images. If not, `model` is the original.
    cues:       the ids of those that were swapped.
    chosen_by:  "you", "model-labelled" or "audit".
    images:     how many it was fitted on.
    swaps:      how many changed images were made of them.
    settings:   the head's, as chosen on held-out images.
    blocks:     how many of the last blocks have changed too.
    held_out:   a `Comparison` on those images, in the groups "original" and "swapped".
    test:       a `Comparison` on the test images, if there were any.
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

    @classmethod
    def of(cls, repaired: Repaired, choice: Choice, blocks_tried: int) -> Self:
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
        )

    @property
    def model(self) -> Model:
        return self._repaired.model

    def findings(self) -> list[str]:
        """What was done, as sentences."""
        swapped = ", ".join(self.cues) or "the surroundings"
        sentences = [
            f"Swapped: {swapped} ({_CHOSEN_BY[self.chosen_by]}), in {self.swaps:,} copies of {self.images:,} images."
        ]
        if self.blocks:
            sentences.append(f"The head and {self.blocks} of the last blocks have changed.")
        elif self.helped:
            sentences.append(
                "Only the head has changed" + ": training blocks did no better" * bool(self._blocks_tried) + "."
            )
        if not self._choice.survey.labelled:
            sentences.append("The images have no labels, so the original model's predictions stood in for them.")
        if self.test is None and self.helped:
            sentences.append("Swapped images are made ones. Confirm the gain on real images, with --test.")
        return sentences

    def view(self) -> list[Table | str]:
        shown = self.test if self.test and self.helped else self.held_out
        where = "On the test images:" if shown is self.test else "On held-out images, as they are and swapped:"
        return [self.verdict, *self.findings(), where, *shown.tables(), *filter(None, [shown.harm()])]

    def save_swaps(self, out: str | os.PathLike[str], progress: bool = True) -> Path:
        """Write the swapped images, at the model's input size, and give the path of their table.

        out:       the folder for swaps/ and swaps.csv, whose columns are image, label, original and donor.
        progress:  whether to show progress.
        """
        survey, lines = self._choice.survey, []
        preprocess, labels = survey.model.preprocess, survey.model.labels or []
        rows = [row for row in self._repaired.rows if row.is_changed and row.donor is not None]
        with Run(out, "swaps", progress) as run, run.bar("Writing the swaps", len(rows)) as advance:
            assert run.folder is not None
            for number, row in enumerate(rows):
                pixels, content = row.example.read(preprocess).pixels, io.BytesIO()
                name = f"swaps/{number:06}.{'png' if preprocess.is_of_photos else 'npy'}"
                if preprocess.is_of_photos:
                    preprocess.restore(pixels).save(content, "png")
                else:
                    np.save(content, preprocess.to_unit(pixels).numpy())
                write_bytes(run.folder / name, content.getvalue())
                label = row.example.label if survey.labelled else labels[survey.classes[row.image]]
                lines.append([name, label, survey.examples[row.image].name, survey.examples[row.donor or 0].name])
                advance(1)
            write_text(run.folder / SWAPS, table_text(["image", "label", "original", "donor"], lines))
            return run.folder / SWAPS

    def _write(self, folder: Path) -> None:
        survey, changed = self._choice.survey, [row for row in self._repaired.rows if row.is_changed]
        shown = changed[:: max(len(changed) // _SWAPS_SHOWN, 1)][:_SWAPS_SHOWN]
        page = render(f"audits/{PAGE}", result=self, swaps=[data_uri(photo(survey, row.example)) for row in shown])
        save_repair(folder, survey.model, self._repaired.weights, self)
        write_text(folder / PAGE, page)
        if self.helped and survey.model.provenance.arguments:
            self.model.note_saved_in(folder)


def _verdict(refusal: str | None, test: Comparison | None) -> str:
    if refusal:
        return f"The repair did not help: on held-out images {refusal}. The original head is kept."
    if test is None or test.paired is None:
        return "The repair helped on held-out images."
    if test.paired.significant and test.paired.change < 0:
        return "The repair helped on held-out swaps, but the model is now less accurate on the test images."
    if not test.paired.significant:
        return "The repair helped on held-out images. The test images show no clear change in overall accuracy."
    if test.worsened and test.worsened[0].significant:
        return "The repair helped on held-out images and on the test images, but a class or group got worse."
    return "The repair helped, on held-out images and on the test images."
