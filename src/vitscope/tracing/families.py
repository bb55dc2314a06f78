"""Where each known kind of ViT keeps its parts. Everything else is measured on the running model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import nn

from vitscope.errors import InputError


@dataclass(frozen=True)
class Family:
    """Where a backbone keeps its parts. Pass one to `register_family`. Paths are dotted attribute names.

    Attributes:
        name: The name shown in messages. It replaces an earlier family with the same name.
        backbone: The backbone's class, or "package.ClassName". Subclasses match too.
        blocks: The path of its list of blocks, or a function that takes the backbone and yields the blocks.
        attention: The name of a block's attention module, which is a direct child of the block.
        mlp: The name of a block's MLP, if a single module maps the MLP's input to its output.
        projection: The layers that the attention module applies after mixing the values, in order. `gated-reslrp` needs
            them for a model that reads its class token.
        pooler: The path of the backbone's attention-pooling head, if it can have one.
        windowed: Whether attention is within windows, and the token grid halves from stage to stage, as in Swin.
    """

    name: str
    backbone: type[nn.Module] | str
    blocks: str | Callable[[nn.Module], Iterable[nn.Module]]
    attention: str
    mlp: str | None = None
    projection: tuple[str, ...] = ()
    pooler: str | None = None
    windowed: bool = False

    def matches(self, module: nn.Module) -> bool:
        """Return whether `module` is a backbone of this family."""
        if not isinstance(self.backbone, str):
            return isinstance(module, self.backbone)
        return any(f"{cls.__module__.split('.')[0]}.{cls.__name__}" == self.backbone for cls in type(module).__mro__)

    def blocks_of(self, backbone: nn.Module) -> list[nn.Module]:
        """Return the backbone's blocks, in order."""
        try:
            blocks = list(
                backbone.get_submodule(self.blocks).children()
                if isinstance(self.blocks, str)
                else self.blocks(backbone)
            )
            for block in blocks:
                block.get_submodule(self.attention)
        except AttributeError as error:
            raise InputError(
                f"This {self.name} model is laid out differently ({error}). See register_family."
            ) from error
        if not blocks:
            raise InputError(f"This {self.name} model has no blocks. Check the `blocks` of its Family.")
        return blocks


def _staged(path: str) -> Callable[[nn.Module], Iterable[nn.Module]]:
    def blocks(backbone: nn.Module) -> Iterable[nn.Module]:
        for stage in backbone.get_submodule(path).children():
            yield from stage.get_submodule("blocks").children()

    return blocks


_VIT = Family("vit", "transformers.ViTModel", "layers", "attention", "mlp", ("o_proj",))
_CLIP = Family("clip", "transformers.CLIPVisionModel", "encoder.layers", "self_attn", "mlp", ("out_proj",))
_SWIN = Family("swin", "transformers.SwinModel", _staged("encoder.layers"), "attention", "mlp", windowed=True)
_TIMM = Family("timm-vit", "timm.VisionTransformer", "blocks", "attn", "mlp", ("norm", "proj"), pooler="attn_pool")

_families = [
    _VIT,
    replace(_VIT, name="deit", backbone="transformers.DeiTModel"),
    replace(_VIT, name="beit", backbone="transformers.BeitModel"),
    replace(_VIT, name="dinov2", backbone="transformers.Dinov2Model", blocks="encoder.layer"),
    replace(_VIT, name="dinov2-registers", backbone="transformers.Dinov2WithRegistersModel", blocks="encoder.layer"),
    replace(_VIT, name="dinov3", backbone="transformers.DINOv3ViTModel", blocks="model.layer"),
    _CLIP,
    replace(_CLIP, name="siglip", backbone="transformers.SiglipVisionModel", pooler="head"),
    replace(_CLIP, name="siglip2", backbone="transformers.Siglip2VisionModel", pooler="head"),
    _SWIN,
    replace(_SWIN, name="swinv2", backbone="transformers.Swinv2Model", mlp=None),
    _TIMM,
    replace(_TIMM, name="timm-eva", backbone="timm.Eva"),
    Family("timm-swin", "timm.SwinTransformer", _staged("layers"), "attn", "mlp", windowed=True),
    Family("timm-swinv2", "timm.SwinTransformerV2", _staged("layers"), "attn", "mlp", windowed=True),
    Family(
        "torchvision-vit", "torchvision.VisionTransformer", "encoder.layers", "self_attention", "mlp", ("out_proj",)
    ),
    Family("zach-vit", "vitscope.ZachViT", "blocks", "attention"),
    Family(
        "open-clip",
        "open_clip.VisionTransformer",
        "transformer.resblocks",
        "attn",
        "mlp",
        ("ln_inner", "out_proj"),
        pooler="attn_pool",
    ),
]


def families() -> list[Family]:
    return list(_families)


def register_family(family: Family) -> None:
    """Tell vitscope where a new kind of backbone keeps its parts.

    This is rarely needed, because vitscope finds the parts of most networks by running them. The new family takes
    precedence over earlier ones, and replaces one with the same name.

    Args:
        family: Where the backbone keeps its parts.

    Returns:
        Nothing. Models that are loaded afterwards use the family.
    """
    _families[:] = [family, *(known for known in _families if known.name != family.name)]


def find_backbone(module: nn.Module) -> tuple[Family, nn.Module]:
    """Return the one known backbone in `module`, however it is wrapped, with its family."""
    backbones: list[tuple[Family, nn.Module]] = []
    for part in module.modules():
        family = next((family for family in _families if family.matches(part)), None)
        if family and not any(part in outer.modules() for _, outer in backbones):
            backbones.append((family, part))
    if len(backbones) > 1:
        raise InputError(
            f"{type(module).__name__} holds {len(backbones)} Vision Transformers. Pass the one to explain."
        )
    if not backbones:
        raise InputError(
            f"{type(module).__name__} is not a Vision Transformer that vitscope knows. "
            "Use a ViT from transformers, timm, torchvision or open_clip, or describe yours with register_family."
        )
    return backbones[0]


def part(module: nn.Module, path: str | None) -> nn.Module | None:
    """Return the submodule at `path`, or None if this variant of the family has none."""
    try:
        return module.get_submodule(path) if path else None
    except AttributeError:
        return None
