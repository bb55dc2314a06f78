"""What vitscope needs to know about each kind of ViT. Everything else is read off the running model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import nn

from vitscope.errors import InputError


@dataclass(frozen=True)
class Family:
    """Where a backbone keeps its parts. Paths are dotted attribute names.

    name:       by which it is shown, and replaces an earlier record.
    backbone:   its class, or "package.ClassName". Subclasses match too.
    blocks:     the path of its list of blocks, or a function of the backbone that yields them.
    attention:  a block's attention module, a direct child of it.
    mlp:        a block's MLP, if one module maps the MLP's input to its output.
    projection: what the attention module applies after mixing the values, in order. The class gate needs it.
    pooler:     the backbone's attention-pooling head, where it can have one.
    windowed:   attention is within windows, and the token grid halves from stage to stage.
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
        if not isinstance(self.backbone, str):
            return isinstance(module, self.backbone)
        return any(f"{cls.__module__.split('.')[0]}.{cls.__name__}" == self.backbone for cls in type(module).__mro__)

    def blocks_of(self, backbone: nn.Module) -> list[nn.Module]:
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
            raise InputError(f"This {self.name} model has no blocks. Check its Family record.")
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
    """Teach vitscope a new backbone. It comes before earlier records, and replaces one of the same name.

    family: where that backbone keeps its parts.
    """
    _families[:] = [family, *(known for known in _families if known.name != family.name)]


def find_backbone(module: nn.Module) -> tuple[Family, nn.Module]:
    """The one known backbone in `module`, however it is wrapped."""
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
    """The submodule at `path`, or None where this variant of the family has none."""
    try:
        return module.get_submodule(path) if path else None
    except AttributeError:
        return None
