"""Networks of no registered family, written like research code. Most compute the same function as `vit()`."""

import timm
import torch
import torch.nn.functional as F
import zoo
from torch import nn

import vitscope


def vit(**options):
    return zoo.shaken(timm.models.VisionTransformer(**zoo.TIMM | {"depth": 5} | options)).eval()


def pixels(*shape, seed=1):
    return torch.randn(shape or (3, 32, 32), generator=torch.Generator().manual_seed(seed))


class Net(nn.Module):
    """A user's own module: `run(self, x)` over the named parts."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, value in parts.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def _by_matmul(q, k, v):
    return (q @ k.transpose(-2, -1) * 8**-0.5).softmax(-1) @ v


def _by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) * 8**-0.5).softmax(-1), v)


SPELLINGS = {"matmul": _by_matmul, "einsum": _by_einsum, "fused": F.scaled_dot_product_attention}


def attention(block, spelling="matmul"):
    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        return self.out(SPELLINGS[spelling](q, k, v).transpose(1, 2).flatten(2))

    return Net(attend, qkv=block.attn.qkv, out=block.attn.proj)


def around(source, run_blocks, arrange=lambda tokens: tokens, class_token=0, **parts):
    """The stem and the head of `source`. `arrange` reorders the tokens."""

    def run(self, x):
        tokens = (
            torch.cat([self.cls.expand(x.shape[0], -1, -1), self.cut(x).flatten(2).transpose(-2, -1)], 1) + self.pos
        )
        return self.fc(self.final(run_blocks(self, arrange(tokens)))[:, class_token])

    stem = {"cut": source.patch_embed.proj, "cls": source.cls_token, "pos": source.pos_embed}
    return Net(run, **stem, **parts, final=source.norm, fc=source.head)


def research(spelling="matmul", source=None, **options):
    def block(self, x):
        x = x + self.mix(self.norm1(x))
        return x + self.ffn(self.norm2(x))

    source = source or vit()
    blocks = [Net(block, norm1=b.norm1, mix=attention(b, spelling), norm2=b.norm2, ffn=b.mlp) for b in source.blocks]
    return around(source, lambda self, x: self.stack(x), stack=nn.Sequential(*blocks), **options)


def _branches(source):
    return [(nn.Sequential(b.norm1, attention(b)), nn.Sequential(b.norm2, b.mlp)) for b in source.blocks]


def bare_pairs():
    """As in vit-pytorch: the additions are in the loop."""

    def loop(self, x):
        for attend, mlp in self.layers:
            x = attend(x) + x
            x = mlp(x) + x
        return x

    return around(source := vit(), loop, layers=nn.ModuleList(map(nn.ModuleList, _branches(source))))


def wrapped_residuals():
    def residual(branch):
        return Net(lambda self, x: self.fn(x).add_(x), fn=branch)

    source = vit()
    layers = [residual(branch) for pair in _branches(source) for branch in pair]
    return around(source, lambda self, x: self.layers(x), layers=nn.Sequential(*layers))


def encoder(batch_first=True):
    """torch's own layers."""
    source = vit()
    options = {"batch_first": batch_first, "norm_first": True, "activation": "gelu", "layer_norm_eps": 1e-6}
    stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 128, **options), 5, enable_nested_tensor=False)
    for layer, b in zip(stack.layers, source.blocks, strict=True):
        layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = b.attn.qkv.weight, b.attn.qkv.bias
        layer.self_attn.out_proj, layer.linear1, layer.linear2 = b.attn.proj, b.mlp.fc1, b.mlp.fc2
        layer.norm1, layer.norm2 = b.norm1, b.norm2

    def run(self, x):
        return self.stack(x) if batch_first else self.stack(x.transpose(0, 1)).transpose(0, 1)

    return around(source, run, stack=stack)


def linear_patches():
    model, convolution = research(), vit().patch_embed.proj
    embed = nn.Linear(192, 32)
    embed.weight.data, embed.bias = convolution.weight.data.flatten(1), convolution.bias
    model.cut = Net(
        lambda self, x: self.embed(F.unfold(x, 8, stride=8).transpose(-2, -1)).transpose(-2, -1), embed=embed
    )
    return model


def volume(frames_first=False):
    """Its 16 tokens are 2×2×4 tubelets of a (1, 8, 16, 32) volume, or any other shape with as many."""
    model = research()
    convolution = zoo.shaken(nn.Conv3d(1, 32, (4, 8, 8), (4, 8, 8)))
    model.cut = Net(lambda self, x: self.conv(x.transpose(1, 2) if frames_first else x), conv=convolution)
    return model


def check(module, x=None, target=1, method=None, own=None, source=None, with_check=True, **options):
    """A finite, non-zero map of the input's shape; the model's own score; the model as it was."""
    x = pixels() if x is None else x
    with torch.no_grad():
        outputs = (own or module)(x[None])
    expected = float(target(outputs) if callable(target) else outputs.flatten()[target])
    before = zoo.state(module)
    model = vitscope.load(module if source is None else source, **options)
    e = vitscope.explain(model, x, target, method, check=with_check)
    assert zoo.state(module) == before
    assert e.relevance.shape == x.shape[1:] and e.relevance.isfinite().all() and e.relevance.abs().max() > 0
    assert abs(e.score - expected) <= 1e-3 * max(1, abs(expected))
    return e
