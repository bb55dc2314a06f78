"""The arguments that commands share, and the way in which a `Config` becomes flags."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

from typer import Argument, Option

from vitscope.data.comma_lists import parse_names
from vitscope.data.source import flag
from vitscope.runs.config import Config, OptionInfo

Command = TypeVar("Command", bound=Callable[..., None])
Values = dict[str, Any]

DEFAULT_MODEL = "google/vit-base-patch16-224"
MODEL_HELP = "A Hugging Face id, a folder, timm/NAME, torchvision/NAME or open_clip/NAME/TAG."


def of_model(text: str) -> Any:
    return Option(help=text, rich_help_panel="Model", show_default=False)


Data = Annotated[
    str,
    Argument(
        help="A folder of images or of class folders, a table, shards, a Hugging Face data set or an .npz.",
        show_default=False,
    ),
]
ModelName = Annotated[str, Option(help=MODEL_HELP, rich_help_panel="Model")]
AnyModel = Annotated[str | None, of_model(f"{MODEL_HELP} Default: the model of --features, or else {DEFAULT_MODEL}.")]
Out = Annotated[Path, Option(help="The folder to write to.")]
ModelOut = Annotated[Path, Option(help="The folder to write to. Pass it as --model afterwards.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a different model that is already in --out.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]
Features = Annotated[Path, Option(help="A folder from 'vitscope features train'.", show_default=False)]
FeaturesFolder = Annotated[
    Path, Argument(help="A folder from 'vitscope features train' or 'transcoder train'.", show_default=False)
]
TargetFeatures = Annotated[
    Path | None, Option(help="A folder of features or a transcoder. --target can then name a feature, as in L6#123.")
]
OwnModel = Annotated[
    str | None,
    of_model("The same backbone with another head. Default: the model that the features were trained on."),
]


def with_options(
    added: Mapping[str, Any],
    apply: Callable[[Values, Values], Values],
    defaults: Mapping[str, Any] | None = None,
    hidden: str | None = None,
) -> Callable[[Command], Command]:
    """Give a command flags that it does not declare itself.

    Args:
        added: The annotation of each new flag, by name.
        apply: From the command's own values and those of the new flags, it gives the command's arguments.
        defaults: The new flags' defaults, if they are not None.
        hidden: A parameter of the command that `apply` fills in, and that is no flag.
    """

    def decorate(command: Any) -> Any:
        @wraps(command)
        def run(**given: Any) -> None:
            options = {name: given.pop(name) for name in added}
            command(**apply(given, options))

        declared = signature(command)
        kept = [parameter for name, parameter in declared.parameters.items() if name != hidden]
        more = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=(defaults or {}).get(name), annotation=annotation)
            for name, annotation in added.items()
        ]
        vars(run)["__signature__"] = declared.replace(parameters=[*kept, *more])
        run.__annotations__ = command.__annotations__ | added
        return run

    return decorate


def takes(config: type[Config], without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each `option` of the config. Their values arrive in its parameter `options`."""
    declared = [entry for entry in fields(config) if "option" in entry.metadata and entry.name not in without]
    types = get_type_hints(config)
    infos: dict[str, OptionInfo] = {entry.name: entry.metadata["option"] for entry in declared}
    defaults = {entry.name: entry.default for entry in declared}

    def annotation(name: str, info: OptionInfo) -> Any:
        switch = [flag(name)] if defaults[name] is False else []  # it needs no --no-... form
        option = Option(*switch, help=info.help, min=info.minimum, rich_help_panel=info.panel)
        return Annotated[info.flag_type or types[name], option]

    def parsed(given: Values, values: Values) -> Values:
        for name, info in infos.items():
            if info.parse and values[name] is not None:
                values[name] = info.parse(flag(name), values[name])
        return given | {"options": values}

    annotations = {name: annotation(name, info) for name, info in infos.items()}
    return with_options(annotations, parsed, defaults, hidden="options")


def names(values: list[str] | None) -> list[str] | None:
    """The names in a flag that may be repeated or hold commas, or None if it was not given."""
    return parse_names("", values or [])
