"""The options of `load`, which every command with a model takes."""

from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from vitscope.cli.options import DEFAULT_MODEL, Command, of_model, with_options
from vitscope.data.source import flag
from vitscope.loading.config import LoadConfig
from vitscope.runs.config import OptionInfo

if TYPE_CHECKING:
    from vitscope.models.model import Model


_FLAGS: dict[str, OptionInfo] = {entry.name: entry.metadata["option"] for entry in fields(LoadConfig) if entry.metadata}


def _annotation(name: str, info: OptionInfo) -> Any:
    """A flag is a switch if it declares a type. All others are text, which `load` parses."""
    if info.flag_type:
        return Annotated[info.flag_type, Option(flag(name), help=info.help, rich_help_panel="Model")]
    return Annotated[str | None, of_model(info.help)]


def loads(without: str | None = None) -> Callable[[Command], Command]:
    """Give a command the flags of `load`. `load_model` reads their values from the command's context."""
    added = {name: _annotation(name, info) for name, info in _FLAGS.items() if name != without}
    return with_options(added, lambda given, _: given)


def load_options(context: Context) -> dict[str, Any]:
    """Return the values of the command's Model flags, as keyword arguments for `load`."""
    return {name: context.params.get(name) or None for name in _FLAGS}


def load_model(context: Context, name: str | None, **changes: Any) -> "Model":
    """Load a model with the command's Model flags. With no name, load that of --features or --transcoder."""
    from vitscope.api.dictionaries import own_model
    from vitscope.api.models import load

    given = load_options(context) | changes
    if name is None and (features := context.params.get("features") or context.params.get("transcoder")):
        return own_model(features, **given)
    return load(name or DEFAULT_MODEL, **given)
