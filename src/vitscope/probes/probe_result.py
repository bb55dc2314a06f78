"""`Probe`: the result of `vitscope.fit_probe`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitscope.data.listing import some
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance
from vitscope.probes.stored import PROBE, backbone_snapshot, save_probe
from vitscope.runs.results import Result, Table
from vitscope.runs.saving import saving


@dataclass(frozen=True, eq=False)
class Probe(Result):
    """A linear head that was fitted on a frozen backbone.

    Attributes:
        model: The backbone with that head. Every function that takes a model takes it.
        images: The number of images that it was fitted on.
        train_accuracy: Its accuracy on those images.
        held_out_accuracy: The accuracy on a held-out fifth, of a head fitted on the rest. None with too few images.
        untested: The classes or labels of which that fifth has no image. The accuracy says nothing about them.
        penalty: The L2 penalty that did best on that fifth.
    """

    model: Model
    images: int
    train_accuracy: float
    held_out_accuracy: float | None
    untested: list[str]
    penalty: float
    _backbone: Provenance = field(repr=False)  # a snapshot, from when the head was fitted

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in super().summary().items() if name != "model"}

    def view(self) -> list[Table | str]:
        held_out = "" if self.held_out_accuracy is None else f", {self.held_out_accuracy:.1%} on a held-out fifth"
        outputs, measure = ("labels", "Accuracy per label") if self.model.link == "sigmoid" else ("classes", "Accuracy")
        lines: list[Table | str] = [
            f"{self.model.num_outputs} {outputs}, {self.images} images.",
            f"{measure}: {self.train_accuracy:.1%} in training{held_out}.",
        ]
        if held_out and self.untested:
            lines.append(f"That fifth has no image of {some(self.untested)}. Add images to test those {outputs}.")
        return lines

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the head, so that `load(out)` gives the model.

        Args:
            out: The folder for it.
            overwrite: Whether to replace a different model that is already there.
        """
        folder = Path(out).expanduser()
        check_model_folder(folder, PROBE, self.model.probed)
        self._backbone.check(backbone_snapshot(self.model), "This probe was")
        with saving(overwrite) as save:
            save_probe(folder, self.model, self)
            save.afterwards.append(lambda: self.model.note_saved_in(folder))
