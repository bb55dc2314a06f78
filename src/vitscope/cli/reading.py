"""The options of `Data`, which every command that reads data takes."""

from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

from typer import Option

from vitscope.cli.options import Command, with_options
from vitscope.data.source import Data, flag
from vitscope.errors import InputError

_FLAGS = {
    entry.name: Annotated[
        str | None, Option(help=entry.metadata["option"].help, rich_help_panel="Data", show_default=False)
    ]
    for entry in fields(Data)
    if entry.metadata
}


def reads(*arguments: str) -> Callable[[Command], Command]:
    """Give a command the flags of `Data`.

    If any is set, the first of the named `arguments` that has a value reaches the command wrapped in a `Data`.
    """

    def apply_flags(given: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        if not (chosen := {name: value for name, value in options.items() if value is not None}):
            return given
        name = next((name for name in arguments if given[name]), None)
        if name is None:
            raise InputError(
                f"{flag(next(iter(chosen)))} describes data, but no data was given. Give data, or drop the flag."
            )
        value = given[name]
        described = [Data(each, **chosen) for each in value] if isinstance(value, list) else Data(value, **chosen)
        return given | {name: described}

    return with_options(_FLAGS, apply_flags)
