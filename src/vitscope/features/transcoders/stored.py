"""A replacement model's folder. It holds no weights, only the names of the model and of the transcoder."""

from collections.abc import Callable
from pathlib import Path

from vitscope.data.files import check_version, read_json, write_json
from vitscope.errors import InputError
from vitscope.features.owner import Owner
from vitscope.features.transcoders.transcoder import Transcoder
from vitscope.models.model import Model

FORMAT_VERSION = 1
CONFIG = "replacement.json"


def save_replacement(folder: Path, owner: Owner, transcoder: Transcoder, window: range, tokens: str) -> None:
    assert transcoder.folder is not None
    own = {"transcoder": str(transcoder.folder.resolve()), "key": transcoder.key, "layers": [*window], "tokens": tokens}
    write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, "model": owner.to_json(), **own})


def read_replacement(folder: Path) -> tuple[Owner, Callable[[Model], Model]]:
    """The original model's description, and what makes the replacement of it."""
    index = read_json(folder / CONFIG)
    check_version(index, FORMAT_VERSION, folder / CONFIG)
    try:
        owner, source = Owner.from_json(index["model"]), folder / index["transcoder"]
        key, layers, tokens = index["key"], index["layers"], index["tokens"]
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / CONFIG} is incomplete ({error!r}). Restore it, or make it again.") from error

    def replace(model: Model) -> Model:
        if (transcoder := Transcoder.read(source)).key != key:
            raise InputError(f"{source} has changed since {folder} was made. Run 'vitscope transcoder replace' again.")
        return transcoder.replacement(model, layers, tokens)

    return owner, replace
