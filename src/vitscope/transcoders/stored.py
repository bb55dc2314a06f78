"""The folder of a replacement model. It holds no weights, only references to the model and the transcoder."""

import os
from collections.abc import Callable
from pathlib import Path

from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.provenance import Provenance, StoredModel, moved_along
from vitscope.runs.artefacts import Artefact
from vitscope.runs.stored_json import Stored
from vitscope.transcoders.transcoder import Transcoder


class ReplacementIndex(Stored):
    model: StoredModel
    transcoder: str
    key: str
    layers: list[int]
    tokens: str


REPLACEMENT = Artefact("replacement.json", "transcoder replace", ReplacementIndex)


def save_replacement(folder: Path, original: Model, transcoder: Transcoder, window: range, tokens: str) -> None:
    assert transcoder.folder is not None
    with REPLACEMENT.writing(folder) as stored:
        stored.index = {
            "model": original.snapshot(whole=True).to_json(folder),
            "transcoder": os.path.abspath(transcoder.folder),
            "key": transcoder.key,
            "layers": list(window),
            "tokens": tokens,
        }


def read_replacement(folder: Path) -> tuple[Provenance, Callable[[Model], Model]]:
    """Return the original model's provenance, and a function that turns that model into the replacement model."""
    index = REPLACEMENT.read(folder).index
    source = folder / moved_along(index.transcoder, index.model.saved_in, folder)

    def replace(model: Model) -> Model:
        if (transcoder := Transcoder.read(source)).key != index.key:
            raise InputError(f"{source} has changed since {folder} was made. Run 'vitscope transcoder replace' again.")
        return transcoder.replacement(model, index.layers, index.tokens)

    return index.model.provenance(folder), replace
