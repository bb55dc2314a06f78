"""The flags for targets other than a class: similarity, a region and a detection."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from vitscope.errors import InputError

if TYPE_CHECKING:
    from vitscope.targets.resolving import TargetLike

_PANEL = "Targets other than a class"
SimilarTo = Annotated[
    str | None, Option(help="Explain the similarity to this image instead of a class.", rich_help_panel=_PANEL)
]
Region = Annotated[
    str | None,
    Option(
        help="For a segmentation or depth model: a box as left,top,right,bottom in pixels, or a mask file.",
        rich_help_panel=_PANEL,
    ),
]
Detection = Annotated[
    int | None,
    Option(
        min=0,
        help="For a detector: the object to explain. 0 is the most confident, 1 the next.",
        rich_help_panel=_PANEL,
    ),
]


def target_of(label: str | None, similar_to: str | None, region: str | None, detection: int | None) -> "TargetLike":
    """Combine one value of --target, which is `label`, with the flags above."""
    import vitscope

    given = {"--similar-to": similar_to, "--region": region, "--detection": detection}
    flags = [flag for flag, value in given.items() if value is not None]
    if similar_to and label:
        flags.append("--target")
    if len(flags) > 1:
        raise InputError(f"{' and '.join(flags)} each choose what to explain. Give only one of them.")
    if similar_to is not None:
        return vitscope.Similar(similar_to)
    if region is not None:
        return vitscope.InRegion(_box(region) or region, label)
    return label if detection is None else vitscope.Detection(detection, label)


def _box(text: str) -> list[float] | None:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        return None
