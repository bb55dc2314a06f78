"""Reading JSON that vitscope stored. Each file has a pydantic type, against which it is validated in one place."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from vitscope.errors import InputError
from vitscope.runs.files import check_version, read_json

Json = dict[str, Any]
Upgrade = Callable[[Json], Json]
FIRST_FORMAT = 1  # the `format_version` of a kind of file that has no upgrades


class Stored(BaseModel):
    """The type of a stored JSON object. It declares the keys that are read back, and ignores all others."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())


S = TypeVar("S", bound=Stored)


def read_stored(path: Path, schema: type[S], remedy: str, upgrades: Sequence[Upgrade] = ()) -> S:
    """Read a file with a `format_version`, upgrade it to the current format, and validate it.

    Args:
        path: The JSON file.
        schema: Its type in the current format.
        remedy: What a user can do if the file is damaged.
        upgrades: For each older format, from 1 on, a function that validates it and returns the next format.
    """
    stored = read_json(path)
    check_version(stored, len(upgrades) + 1, path)
    try:
        for upgrade in upgrades[stored["format_version"] - 1 :]:
            stored = upgrade(stored)
        return schema.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is incomplete or altered ({place}: {first['msg']}). {remedy}") from error
