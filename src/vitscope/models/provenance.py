"""`Provenance`: where a model came from. Every artefact stores one, to find its model again and to verify it."""

import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import field_validator

from vitscope.data.preprocess import Preprocess
from vitscope.errors import InputError
from vitscope.models.identity import HeadKey, Sketch, is_same_head
from vitscope.models.response import Response
from vitscope.runs.stored_json import Stored

_PATHS = "model", "weights", "base_model"  # the arguments of `load` that may name local files
CODE_NAME = re.compile(r"(.+\.py):([^\W\d][\w.]*)")  # FILE.py:FUNCTION


def is_code(name: object) -> bool:
    """Whether loading this name runs a file of Python."""
    return CODE_NAME.fullmatch(str(name)) is not None


@dataclass(frozen=True)
class Provenance:
    """A loaded model has the first four fields. `Model.snapshot` fills in the rest.

    Attributes:
        arguments: The arguments of `load` that give this model again, with absolute paths. They are empty for a live
            module or an unsaved model.
        change: The key of an edit or a replacement, which the weights alone do not show.
        base: The provenance of the model that this one is based on, such as a probe's backbone.
        revision: The hub's commit.
        labels_key: A key of the labels and the link, if the artefact depends on them.
        head_key: A key of a probe's or a zero-shot head, if the artefact depends on that.
    """

    arguments: dict[str, Any] = field(default_factory=dict)
    change: str | None = None
    base: "Provenance | None" = None
    revision: str | None = None
    name: str = ""
    preprocess: Preprocess = field(default=Preprocess((0, 0), (0, 0)))
    sketch: Sketch | None = None
    probe_labels: list[str] | None = None  # if the model is a probe, whose head the sketch does not cover
    response: Response | None = None
    labels_key: str | None = None
    head_key: HeadKey | None = None

    @property
    def is_whole(self) -> bool:
        """Whether this snapshot covers what follows the last block."""
        return self.sketch is not None and self.sketch.rest is not None

    @property
    def runs_own_code(self) -> bool:
        """Whether the model, or the one that it is based on, is a live module or is built by the user's function."""
        if self.base and not self.arguments:
            return self.base.runs_own_code
        return not self.arguments or is_code(self.arguments["model"])

    @property
    def model_args(self) -> dict[str, Any]:
        """The options with which the network was built, also under a probe or an edit."""
        return self.base.model_args if self.base else self.arguments.get("model_args") or {}

    def of_backbone(self) -> "Provenance":
        """Return the snapshot without what follows the last block."""
        sketch = self.sketch and self.sketch._replace(rest=None)
        response = self.response and self.response._replace(outputs=None)
        return replace(self, sketch=sketch, response=response, labels_key=None, head_key=None)

    def stored_in(self, folder: str | os.PathLike[str]) -> "Provenance":
        """Return the provenance of the same model after it has been saved in `folder`."""
        return replace(self, arguments={"model": os.path.abspath(folder)})

    def folders(self) -> list[Path]:
        """Return the local folder that the model was loaded from, followed by those of its base models."""
        source = self.arguments.get("model")
        own_folder = [Path(source).resolve()] if source and os.path.isdir(source) else []
        return own_folder + (self.base.folders() if self.base else [])

    def check(self, other: "Provenance", what: str) -> None:
        """Raise unless the snapshot `other` is of the same model, in all that this snapshot covers.

        An edited version of this model passes, unless the snapshot is whole.
        """
        if self.change not in (None, other.change):
            raise InputError(
                f"{what} made for an edited model, and {other.name} does not have that edit. "
                "Make it again for this model."
            )
        if self.sketch and other.sketch and not self.sketch.matches(other.sketch):
            revision = f" at revision {self.revision}" if self.revision else ""
            flag = ", with --revision" if self.revision else ""
            raise InputError(
                f"{what} made for {self.name}{revision}, and {other.name} has other weights. "
                f"Use that model{flag}, or make it again for this one."
            )
        if difference := self._difference(other):
            raise InputError(
                f"{what} made for {self.name}, and {other.name} {difference}. "
                "Use the model as it was then, or make it again for this one."
            )

    def _difference(self, other: "Provenance") -> str | None:
        """Say how a model with the same backbone weights differs from this one, if it does."""
        if self.change != other.change:
            return "is an edited or repaired version of it" if self.is_whole else None
        if self.labels_key not in (None, other.labels_key):
            return "now has other labels, or has them in another order"
        if self.head_key is not None and not is_same_head(self.head_key, other.head_key):
            return "now has another head"
        rounded = bool(self.sketch and other.sketch and self.sketch.sample != other.sketch.sample)
        if self.response and other.response and not self.response.matches(other.response, rounded):
            return "now computes something else from the same weights, so its config or its code has changed"
        return None

    def to_json(self, folder: Path) -> dict[str, Any]:
        """Return the entry to store in an index in `folder`."""
        return {
            "name": self.name,
            "arguments": self.arguments,
            "revision": self.revision,
            "edit": self.change,
            "preprocess": asdict(self.preprocess),
            **(self.sketch._asdict() if self.sketch else {}),
            "probe_labels": self.probe_labels,
            "response": self.response and self.response._asdict(),
            "labels_key": self.labels_key,
            "head_key": self.head_key,
            "saved_in": os.path.abspath(folder),
        }


class StoredModel(Stored):
    """What `Provenance.to_json` wrote. The fields that have a default are missing from older files."""

    name: str
    arguments: dict[str, Any]
    preprocess: Preprocess
    revision: str | None = None
    edit: str | None = None
    sample: list[float] | None = None
    projections: list[float] | None = None
    rest: list[float] | None = None
    positions: list[float] | None = None
    probe_labels: list[str] | None = None
    response: Response | None = None
    labels_key: str | None = None
    head_key: HeadKey | None = None
    saved_in: str | None = None

    @field_validator("arguments")
    @classmethod
    def _names_a_model(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        paths_are_text = all(isinstance(arguments.get(name), str | None) for name in _PATHS)
        if arguments and not (arguments.get("model") and paths_are_text):
            raise ValueError("they name no model")
        return arguments

    def provenance(self, folder: Path) -> Provenance:
        """`folder` holds the index. Files that have moved along with that folder are found at their new place."""
        arguments = {
            name: moved_along(value, self.saved_in, folder) if name in _PATHS and value else value
            for name, value in self.arguments.items()
        }
        return Provenance(
            arguments=arguments,
            change=self.edit,
            revision=self.revision,
            name=self.name,
            preprocess=self.preprocess,
            sketch=None if self.sample is None else Sketch(self.sample, self.projections, self.rest, self.positions),
            probe_labels=self.probe_labels,
            response=self.response,
            labels_key=self.labels_key,
            head_key=self.head_key,
        )


def moved_along(path: str, saved_in: str | None, folder: Path) -> str:
    """Return `path`, or if it is gone, its new place after the same move as the artefact's, `saved_in` to `folder`.

    Format 1 does not record where it was saved, so the two are then assumed to have been side by side.
    """
    if not os.path.isabs(path) or os.path.exists(path):
        return path
    with suppress(ValueError):  # on another drive
        beside = os.path.abspath(folder / os.path.relpath(path, saved_in or Path(path).parent / "sibling"))
        if os.path.exists(beside):
            return beside
    return path
