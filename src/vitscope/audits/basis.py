"""`Basis`: the models and the images as they were audited. A user may change either while they hold the result."""

from collections.abc import Sequence
from typing import NamedTuple

from vitscope.audits.cue_maps import object_cells
from vitscope.audits.survey import Survey
from vitscope.audits.tokens import TokenReader
from vitscope.data.image_keys import ImageKey, first_changed, image_keys
from vitscope.errors import InputError
from vitscope.models.provenance import Provenance

IN_MEMORY = "this audit"


class Basis(NamedTuple):
    """Snapshots of the audited model and of the one that the cues were found with, and a key of each image."""

    model: Provenance
    cue_model: Provenance | None
    image_keys: Sequence[ImageKey]

    @classmethod
    def of(cls, survey: Survey, known_keys: Sequence[ImageKey] | None = None) -> "Basis":
        model, source = survey.model, survey.reader.source
        keys = known_keys or image_keys(survey.examples, model.preprocess)
        return cls(model.snapshot(whole=True), source.snapshot() if source else None, keys)

    @property
    def token_source(self) -> Provenance:
        """What the places of the cues depend on."""
        return (self.cue_model or self.model).of_backbone()

    def check_models(self, reader: TokenReader, audit: object = IN_MEMORY) -> None:
        """Raise if either model has changed. `audit` is what the message calls the audit."""
        what = "This audit" if audit == IN_MEMORY else audit
        self.model.check(reader.model.snapshot(self.model.is_whole), f"{what} was")
        if self.cue_model and reader.source:
            self.cue_model.check(reader.source.snapshot(), f"The list of cues in {audit} was")

    def check_images(self, survey: Survey, audit: object = IN_MEMORY) -> None:
        """Raise if an image or a mask has changed. A mask that is no longer given is not missed."""
        examples, preprocess = survey.examples, survey.model.preprocess
        if self.image_keys and (changed := first_changed(examples, preprocess, self.image_keys)):
            raise image_has_changed(changed.name, audit)
        for example, then in zip(examples, survey.layout.maps.objects, strict=True):
            if not example.regions:
                continue
            if (object_cells(example, example.read(preprocess), preprocess, then.shape) != then).any():
                raise InputError(f"The mask of {example.name} has changed since {audit} was made. Run the audit again.")


def image_has_changed(name: str, audit: object) -> InputError:
    return InputError(f"{name} or its preprocessing has changed since {audit} was made. Run the audit again.")
