"""The options that commands share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

from typer import Argument, Option

from vitscope.data.comma_lists import parse_names, parse_numbers
from vitscope.data.source import flag
from vitscope.runs.config import Config, OptionInfo

Command = TypeVar("Command", bound=Callable[..., None])
Values = dict[str, Any]

DEFAULT_MODEL = "google/vit-base-patch16-224"
MODEL_HELP = "A hub id, a folder, timm/NAME, torchvision/NAME or open_clip/NAME/TAG."


def of_model(text: str) -> Any:
    return Option(help=text, rich_help_panel="Model", show_default=False)


Data = Annotated[
    str,
    Argument(
        help="A folder of images or of class folders, a table, shards, a hub name or an .npz.", show_default=False
    ),
]
ModelName = Annotated[str, Option(help=MODEL_HELP, rich_help_panel="Model")]
AnyModel = Annotated[str | None, of_model(f"{MODEL_HELP} Default: that of --features, or {DEFAULT_MODEL}.")]
Out = Annotated[Path, Option(help="The folder to write to.")]
ModelOut = Annotated[Path, Option(help="The folder to write to. Pass it as --model afterwards.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value on stdout.")]
BatchSize = Annotated[int, Option(min=1, help="Images for each pass through the model.")]
Limit = Annotated[int | None, Option(min=1, help="Use a random sample of this many images.")]
Seed = Annotated[int, Option(min=0, help="For the sample, and for methods and metrics that draw at random.")]
Steps = Annotated[int, Option(min=2, help="Occlusion steps.")]
Layers = Annotated[str | None, Option(help="Blocks, from 0: 2,6,10 or 8-11.", show_default=False)]
Features = Annotated[Path, Option(help="A folder from 'vitscope features train'.", show_default=False)]
FeaturesFolder = Annotated[
    Path, Argument(help="A folder from 'vitscope features train' or 'transcoder train'.", show_default=False)
]
TargetFeatures = Annotated[
    Path | None, Option(help="A folder of features or a transcoder, so that a target can be one: L6#123.")
]
OwnModel = Annotated[str | None, of_model("Another head on the same backbone. Default: the features' own model.")]
_ASKING = "Vision-language models"
Prompt = Annotated[str | None, Option(help="What to ask about the image.", rich_help_panel=_ASKING)]
Answer = Annotated[str | None, Option(help="Explain this answer, and not the model's own.", rich_help_panel=_ASKING)]
Tiles = Annotated[bool, Option(help="Without tiles the photo is one tile: much faster.", rich_help_panel=_ASKING)]
MaxTokens = Annotated[int, Option(min=1, help="The longest answer to generate.", rich_help_panel=_ASKING)]
Checkpoint = Annotated[
    bool | None,
    Option(help="Trade time for memory. Default: where a pass would keep over 4 GB.", rich_help_panel=_ASKING),
]

Stream = Annotated[bool, Option("--stream", help="Store no activations; run the model on every pass.")]
KeepActivations = Annotated[bool, Option("--keep-activations", help="Keep them for another run.")]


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
    return parse_names("", values or [])


def numbers(flag: str, text: str | None) -> list[int] | None:
    return None if text is None else parse_numbers(flag, text)
