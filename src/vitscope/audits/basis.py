"""`Basis`: the models and the images as they were audited. A user may change either while they hold the result."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vitscope.audits.cue_maps import object_cells
from vitscope.audits.survey import Survey
from vitscope.audits.tokens import TokenReader
from vitscope.data.image_keys import ImageKey, first_changed
from vitscope.errors import InputError
from vitscope.models.provenance import Provenance


class Basis(NamedTuple):
    """Snapshots of the audited model and of the one that the cues were found with, and a key of each image."""

    model: Provenance
    cue_model: Provenance | None
    image_keys: Sequence[ImageKey]

    @classmethod
    def of(cls, survey: Survey, file_keys: Sequence[str | None]) -> "Basis":
        """Take the `file_keys` before the images are read, or a file that changes meanwhile would pass for the old."""
        model, source = survey.model, survey.reader.source
        of_pixels = [bytes(row).hex() for row in survey.previews.digests.tolist()]
        keys = [ImageKey(*pair) for pair in zip(of_pixels, file_keys, strict=True)]
        return cls(model.snapshot(whole=True), source.snapshot() if source else None, keys)

    @property
    def token_source(self) -> Provenance:
        """What the places of the cues depend on."""
        return (self.cue_model or self.model).of_backbone()

    def check(self, survey: Survey) -> None:
        """Raise if anything has changed since an audit that is held in memory."""
        self.check_models(survey.reader)
        self.check_images(survey)

    def check_models(self, reader: TokenReader, folder: Path | None = None) -> None:
        self.model.check(reader.model.snapshot(self.model.is_whole), f"{folder or 'The audit'} was")
        if self.cue_model and reader.source:
            self.cue_model.check(reader.source.snapshot(), f"The list of cues in {folder or 'the audit'} was")

    def check_images(self, survey: Survey, folder: Path | None = None) -> None:
        """Raise if an image or a mask has changed. A mask that is no longer given is not missed."""
        examples, preprocess = survey.examples, survey.model.preprocess
        if self.image_keys and (changed := first_changed(examples, preprocess, self.image_keys)):
            cause = "its preprocessing (is that random?)" if callable(changed.source) else "its preprocessing"
            raise has_changed(f"{changed.name} or {cause}", folder)
        for example, then in zip(examples, survey.layout.maps.objects, strict=True):
            if not example.regions:
                continue
            if (object_cells(example, example.read(preprocess), preprocess, then.shape) != then).any():
                raise has_changed(f"The mask of {example.name}", folder)


def has_changed(what: str, folder: Path | None) -> InputError:
    return InputError(f"{what} has changed since {folder or 'the audit'} was made. Run the audit again.")
