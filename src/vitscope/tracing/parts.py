"""Where a network keeps its parts, according to its registered family or to a recording of one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from torch import nn

from vitscope.errors import InputError
from vitscope.tracing.families import Family, find_backbone, part
from vitscope.tracing.recording import Event, ModuleCall, Recording

Convolution = nn.Conv2d | nn.Conv3d


@dataclass(frozen=True)
class Parts:
    """Paths from the network's root, so that they are valid for its shallow copies too.

    Attributes:
        embedding: The layer that cuts the pixels into patches, or else the first layer with weights.
        blocks: The blocks. Each holds one of the `attentions`.
        junctions: The modules in whose own `forward` a `+` is a residual addition.
        last_branch: If the network adds branches to the residual stream outside its blocks, the last such branch. The
            head follows it.
        has_record: Whether `family` was registered, and not discovered by running the network.
        language_blocks: A vision-language model's language blocks, which follow its `blocks`.
    """

    family: Family
    backbone: str
    embedding: str
    blocks: tuple[str, ...]
    attentions: tuple[str, ...]
    junctions: tuple[str, ...]
    pooler: str | None = None
    last_branch: str | None = None
    has_record: bool = True
    language_blocks: tuple[str, ...] = ()


def registered_parts(module: nn.Module) -> Parts | None:
    """Return the parts if exactly one backbone in `module` fits a registered family, and otherwise None."""
    paths = {layer: path for path, layer in module.named_modules()}
    try:
        family, backbone = find_backbone(module)
        blocks = tuple(paths[block] for block in family.blocks_of(backbone))
    except InputError:
        return None
    pooler = part(backbone, family.pooler)
    pooler_path = None if pooler is None else paths[pooler]
    attentions = tuple(f"{block}.{family.attention}" for block in blocks)
    junctions = (*blocks, *filter(None, [pooler_path]))
    return Parts(family, paths[backbone], paths[first_layer(backbone)], blocks, attentions, junctions, pooler_path)


def first_layer(backbone: nn.Module) -> nn.Module:
    """Return the layer that most likely reads the pixels, without running the network."""
    layers = [(name, layer) for name, layer in backbone.named_modules() if isinstance(layer, Convolution | nn.Linear)]
    if not layers:
        raise InputError(
            f"{type(backbone).__name__} has no linear layer or convolution, so it is not a Vision Transformer."
        )
    convolutions: list[nn.Module] = [layer for _, layer in layers if isinstance(layer, Convolution)]
    return (convolutions or [layer for name, layer in layers if "patch" in name] or [layers[0][1]])[0]


def patch_size(embedding: nn.Module, channels: int) -> tuple[int, int] | None:
    """Return the height and width of the patches, or None unless this layer reads each pixel once."""
    if isinstance(embedding, Convolution):
        cuts = embedding.stride == embedding.kernel_size and embedding.stride[-1] > 1
        return (embedding.stride[-2], embedding.stride[-1]) if cuts else None
    area, rest = divmod(getattr(embedding, "in_features", 0), channels)
    side = max((side for side in range(2, math.isqrt(area) + 1) if area % side**2 == 0), default=0)  # a tubelet's too
    return (side, side) if side and not rest else None


def discovered_parts(recording: Recording, name: str) -> Parts:
    """Find the parts of an unknown network in a recording of one pass.

    1. An attention module is the innermost module with weights that contains an attention operation.
    2. The last one is a pooler if it alone has fewer queries than keys.
    3. A block is the module around one attention and its residual additions. If no module holds both, it is the branch.
    """
    attentions = _attention_calls(recording)
    if not attentions or not recording.additions:
        lacking = "residual addition" if attentions else "attention"
        raise InputError(
            f"{name} is not a Vision Transformer: no {lacking} ran on its input. "
            "If it is one, remove torch.no_grad() and .detach() from its forward."
        )
    pooler = _pooler(attentions)
    trunk = list(attentions)[: -1 if pooler else None]
    additions = [event for event in recording.additions if not (pooler and pooler.spans(event.time))]
    blocks = [_block(call, list(attentions), additions) for call in trunk]
    stem = [call for call in recording.calls if call.start < trunk[0].start and call.is_live]
    layers = [call for call in stem if isinstance(call.module, Convolution | nn.Linear)]
    cutting = [call for call in layers if isinstance(call.module, Convolution) and patch_size(call.module, 1)]
    embedding = (cutting or layers or trunk)[0]

    pairs = dict(zip((block.path for block in blocks), (call.path for call in trunk), strict=True))
    family = Family(
        name=type(recording.module).__name__,
        backbone=type(recording.module),
        blocks=partial(_submodules, tuple(pairs)),
        attention=_relative_path(blocks[0], trunk[0]),
        mlp=_mlp(blocks[0], trunk[0]),
        projection=_projection(trunk[0], recording.attentions),
    )
    junctions = tuple(dict.fromkeys(event.call.path for event in recording.additions))
    return Parts(
        family,
        backbone="",
        embedding=embedding.path,
        blocks=tuple(pairs),
        attentions=tuple(pairs.values()),
        junctions=junctions,
        pooler=pooler.path if pooler else None,
        last_branch=_last_branch(blocks, additions),
        has_record=False,
    )


def _submodules(paths: Sequence[str], module: nn.Module) -> list[nn.Module]:
    return [module.get_submodule(path) for path in paths]


def _has_matrix(call: ModuleCall) -> bool:
    return any(weight.ndim > 1 for weight in call.module.parameters())


def _relative_path(outer: ModuleCall, inner: ModuleCall) -> str:
    return inner.path.removeprefix(outer.path).lstrip(".")


def _attention_calls(recording: Recording) -> dict[ModuleCall, Event]:
    """Map each attention module's call to its last attention event.

    A product with no softmax and no residual addition after it belongs to the head, and is not attention.
    """
    last_addition = recording.additions[-1].time if recording.additions else math.inf
    calls = {
        next(filter(_has_matrix, event.call.lineage()), recording.root): event
        for event in recording.attentions
        if event.shape is not None or event.time < last_addition
    }
    outer = {caller for call in calls for caller in call.lineage() if caller is not call}
    return {call: event for call, event in calls.items() if call not in outer}


def _exclusive_callers(call: ModuleCall, attentions: Sequence[ModuleCall]) -> list[ModuleCall]:
    """Return the call, and those of its callers that run no other attention. The root is left out."""
    return [call] + [
        caller
        for caller in list(call.lineage())[1:-1]
        if sum(caller.spans(attention.start) for attention in attentions) == 1
    ]


def _pooler(attentions: dict[ModuleCall, Event]) -> ModuleCall | None:
    *before, last = (event.shape for event in attentions.values())
    if before and all(shape and shape[0] == shape[-1] for shape in before) and last and last[0] < last[-1]:
        return _exclusive_callers(list(attentions)[-1], list(attentions))[:2][-1]
    return None


def _block(attention: ModuleCall, attentions: Sequence[ModuleCall], additions: Sequence[Event]) -> ModuleCall:
    def count(call: ModuleCall) -> int:
        return sum(call.spans(event.time) for event in additions)

    candidates = _exclusive_callers(attention, attentions)
    keeping_shape = [call for call in candidates if call.shape == call.result_shape] or candidates[:1]
    inner = next((call for call in keeping_shape if count(call)), None)
    if inner is None:
        return keeping_shape[-1]
    return max((call for call in keeping_shape if call.shape == inner.shape), key=count)


def _last_branch(blocks: Sequence[ModuleCall], additions: Sequence[Event]) -> str | None:
    """Return None if every addition to the residual stream happens inside a block."""
    ends = [later.start for _, later in pairwise(blocks)] + [math.inf]
    outside = [
        event
        for block, end in zip(blocks, ends, strict=True)
        for event in additions
        if block.end < event.time < end and event.shape == block.shape
    ]
    if not outside:
        return None
    last = outside[-1]
    branches = [call for call in last.call.children if call.end < last.time and _has_matrix(call)]
    return branches[-1].path if branches and branches[-1].end >= blocks[-1].end else blocks[-1].path


def _mlp(block: ModuleCall, attention: ModuleCall) -> str | None:
    """The innermost module that runs all of a block's linear layers after its attention."""

    def linears(call: ModuleCall) -> list[ModuleCall]:
        return [call] if isinstance(call.module, nn.Linear) else [x for child in call.children for x in linears(child)]

    layers = [call for call in linears(block) if call.start > attention.end]
    common = next(call for call in layers[0].lineage() if call.spans(layers[-1].start)) if len(layers) > 1 else block
    return None if common.spans(attention.start) else _relative_path(block, common)


def _projection(attention: ModuleCall, events: Sequence[Event]) -> tuple[str, ...]:
    if isinstance(attention.module, nn.MultiheadAttention):
        return ("out_proj",)
    mixed = max(event.time for event in events if attention.spans(event.time))
    after = [call for call in attention.children if call.start > mixed and list(call.module.parameters())]
    return tuple(_relative_path(attention, call) for call in after)
