"""A tiny random model of every family, and what each is known to contain."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import pytest
import timm
import torch
import torchvision
import transformers as hf
from torch import nn

import vitscope
from vitscope.attribution.base import Request
from vitscope.targets.resolving import Target, Targets

CLASSES = 5
HF = {
    "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48,
    "image_size": 32, "patch_size": 8, "num_labels": CLASSES,
}  # fmt: skip
TEXT = {
    "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32, "vocab_size": 64,
    "max_position_embeddings": 12, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
SWIN = {
    "image_size": 32,
    "patch_size": 4,
    "embed_dim": 16,
    "depths": [2, 2],
    "num_heads": [2, 4],
    "window_size": 4,
    "num_labels": CLASSES,
}
TIMM = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 4, "num_classes": CLASSES}
TIMM_SWIN = {
    "img_size": 32,
    "embed_dim": 16,
    "depths": (2, 2),
    "num_heads": (2, 4),
    "window_size": 4,
    "num_classes": CLASSES,
}
OPEN_CLIP = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "layers": 2, "head_width": 8},
    "text_cfg": {"context_length": 12, "width": 32, "heads": 4, "layers": 1},
}


class Entry(NamedTuple):
    build: Callable[[], nn.Module]
    family: str
    residuals: int = 6
    pooling: str = "class"
    prefix: int = 1


class Wrapper(nn.Module):
    """A user's own classifier around a backbone."""

    def __init__(self, mean=False):
        super().__init__()
        self.mean = mean
        self.encoder = hf.ViTModel(hf.ViTConfig(**HF), add_pooling_layer=False)
        self.top = nn.Sequential(nn.Linear(32, 16), nn.ReLU(inplace=True), nn.Dropout(0.5), nn.Linear(16, CLASSES))

    def forward(self, x):
        tokens = self.encoder(pixel_values=x).last_hidden_state
        return self.top(tokens.mean(1) if self.mean else tokens[:, 0])


def open_clip_model(**vision):
    open_clip = pytest.importorskip("open_clip")
    vision = {"image_size": 32, "patch_size": 8, "width": 32, "layers": 3, "head_width": 8} | vision
    return open_clip.CLIP(16, vision, {"context_length": 12, "width": 32, "heads": 4, "layers": 1}, quick_gelu=True)


def torchvision_vit():
    return torchvision.models.VisionTransformer(32, 8, 3, 4, 32, 48, num_classes=CLASSES)


def timm_vit(**options):
    return timm.models.VisionTransformer(**TIMM | options)


ZOO = {
    "vit": Entry(lambda: hf.ViTForImageClassification(hf.ViTConfig(**HF)), "vit"),
    "vit-gelu-new": Entry(lambda: hf.ViTForImageClassification(hf.ViTConfig(**HF, hidden_act="gelu_new")), "vit"),
    "deit": Entry(lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**HF)), "deit", prefix=2),
    "beit": Entry(
        lambda: hf.BeitForImageClassification(hf.BeitConfig(**HF, use_relative_position_bias=True)),
        "beit",
        pooling="mean",
    ),
    "dinov2": Entry(lambda: hf.Dinov2ForImageClassification(hf.Dinov2Config(**HF)), "dinov2", pooling="mean"),
    "dinov2-swiglu": Entry(lambda: hf.Dinov2Model(hf.Dinov2Config(**HF, use_swiglu_ffn=True)), "dinov2"),
    "dinov2-registers": Entry(
        lambda: hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**HF)), "dinov2-registers", prefix=5
    ),
    "dinov3": Entry(
        lambda: hf.DINOv3ViTModel(
            hf.DINOv3ViTConfig(**HF, num_register_tokens=2, use_gated_mlp=True, hidden_act="silu")
        ),
        "dinov3",
        prefix=3,
    ),
    "clip": Entry(lambda: hf.CLIPModel(hf.CLIPConfig(text_config=TEXT, vision_config=HF, projection_dim=16)), "clip"),
    "siglip": Entry(
        lambda: hf.SiglipModel(hf.SiglipConfig(text_config=TEXT, vision_config=HF)), "siglip", 7, "attention", 0
    ),
    "siglip-classifier": Entry(
        lambda: hf.SiglipForImageClassification(
            hf.SiglipConfig(text_config=TEXT, vision_config=HF, num_labels=CLASSES)
        ),
        "siglip",
        7,
        "mean",
        0,
    ),
    "siglip2": Entry(
        lambda: hf.Siglip2Model(hf.Siglip2Config(text_config=TEXT, vision_config=HF | {"num_patches": 16})),
        "siglip2",
        7,
        "attention",
        0,
    ),
    "swin": Entry(lambda: hf.SwinForImageClassification(hf.SwinConfig(**SWIN)), "swin", 8, "mean", 0),
    "swinv2": Entry(lambda: hf.Swinv2ForImageClassification(hf.Swinv2Config(**SWIN)), "swinv2", 8, "mean", 0),
    "timm-vit": Entry(timm_vit, "timm-vit"),
    "timm-deit3": Entry(lambda: timm_vit(no_embed_class=True, init_values=0.5), "timm-vit"),
    "timm-distilled": Entry(lambda: timm.models.deit.VisionTransformerDistilled(**TIMM), "timm-vit", prefix=2),
    "timm-registers": Entry(lambda: timm_vit(reg_tokens=4, qk_norm=True, norm_layer="rmsnorm"), "timm-vit", prefix=5),
    "timm-map": Entry(lambda: timm_vit(global_pool="map", class_token=False), "timm-vit", 7, "attention", 0),
    "timm-eva": Entry(
        lambda: timm.models.Eva(**TIMM, use_rot_pos_emb=True, swiglu_mlp=True, scale_mlp=True),
        "timm-eva",
        pooling="mean",
    ),
    "timm-eva-token": Entry(
        lambda: timm.models.Eva(**TIMM, use_rot_pos_emb=True, global_pool="token", scale_attn_inner=True), "timm-eva"
    ),
    "timm-swin": Entry(lambda: timm.models.SwinTransformer(**TIMM_SWIN), "timm-swin", 8, "mean", 0),
    "timm-swinv2": Entry(lambda: timm.models.SwinTransformerV2(**TIMM_SWIN), "timm-swinv2", 8, "mean", 0),
    "torchvision": Entry(torchvision_vit, "torchvision-vit"),
    "open-clip": Entry(open_clip_model, "open-clip"),
    "wrapper": Entry(Wrapper, "vit"),
    "wrapper-mean": Entry(lambda: Wrapper(mean=True), "vit", pooling="mean"),
}


def shaken(module, seed=0):
    """Weights far from their start, where zeroed heads, biases and LayerScales would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            scale = parameter.ndim == 1 and not name.endswith("bias")
            parameter.copy_(
                1 + 0.2 * noise if scale else noise * (parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1)
            )
    return module.eval()


def module(name):
    return shaken(ZOO[name].build())


def model(name, **options):
    return vitscope.load(module(name), **options)


def pixels(count=1, size=(32, 32), seed=1):
    return torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(seed))


def request(model, images, *indices):
    return Request(model, images, Targets(map(Target, indices)))


def set_fused(module, fused):
    """Switch between SDPA and written-out attention. False if this model has only one of them."""
    switched = False
    for layer in module.modules():
        if isinstance(layer, hf.PreTrainedModel) and layer._supports_sdpa:
            layer.set_attn_implementation("sdpa" if fused else "eager")
            switched = True
        for flag in ("fused_attn", "use_sdpa"):
            if hasattr(layer, flag):
                setattr(layer, flag, fused)
                switched = True
        if isinstance(layer, nn.MultiheadAttention):  # it writes attention out when asked for the weights
            layer.forward = lambda *args, _layer=layer, **kwargs: nn.MultiheadAttention.forward(
                _layer, *args, **kwargs | {"need_weights": not fused}
            )
            switched = True
    return switched


def assert_same(first, second, tolerance=1e-3):
    """Equal to within `tolerance` of the larger one's size, and not both zero."""
    assert second.abs().max() > 0
    assert (first - second).abs().max() <= tolerance * second.abs().max()


def state(module):
    return [
        (
            layer.training, len(layer._forward_hooks), len(layer._forward_pre_hooks), sorted(vars(layer)),
            [(p.requires_grad, p.grad, p._version) for p in layer.parameters(recurse=False)],
        )
        for layer in module.modules()
    ]  # fmt: skip


@cache
def following_a_mark():
    """A model whose class 1 is a bright mark on the last patch, and 32 images. The mark is on 1, 3 and so on to 15."""
    torch.manual_seed(0)
    mark, marked = 2 * torch.randn(3, 8, 8).sign(), torch.arange(16) % 2

    def images():
        noise = 0.2 * torch.randn(16, 3, 32, 32)
        noise[marked.bool(), :, 24:, 24:] = mark
        return noise

    network = timm_vit(num_classes=2)
    optimiser = torch.optim.AdamW(network.parameters(), 1e-3)
    for _ in range(60):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images()), marked).backward()
        optimiser.step()
    return vitscope.load(network.eval()), [*images(), *0.2 * torch.randn(16, 3, 32, 32)]


class OneAtATime(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixels):
        return self.network(pixels).view(1, CLASSES)
