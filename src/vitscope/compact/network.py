"""ZACH-ViT and qZACH-ViT (Angelakis, arXiv 2607.15421). There is no position embedding, class token or final norm.

h_0 = ReLU(W_p·patch)        a = h + MHA(LN(h))        h' = P(a) + ReLU(W·LN(a))

ZACH-ViT applies a three-layer head to the mean patch. qZACH-ViT has a head on each patch after each block, and
logit = 0.25·mean(e¹) + 0.75·mean(e²). The form of those two heads is our reconstruction.

A narrow network is our own variant. It has 7-bit weights, and its patch embedding reads the image's bytes directly.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscope.compact.conventions import PATCH
from vitscope.compact.quantise import LARGEST_NARROW_WEIGHT, Projection, Quantiser, straight_through

HEADS = 8
EPSILON = 1e-6
STAGE_WEIGHTS = 0.25, 0.75


class Conditioning(NamedTuple):
    """Our fixed input normalisation, which is applied to each colour channel of each patch.

    pixel → detail·(pixel − patch mean) + level·(patch mean − image mean)
    """

    detail: float
    level: float

    def __call__(self, patches: Tensor, image_mean: Tensor | None = None) -> Tensor:
        colours = patches.unflatten(2, (3, -1))
        means = colours.mean(3, keepdim=True)
        overall = means.mean((1, 2), keepdim=True) if image_mean is None else image_mean[..., None]
        offset = means * (self.level - self.detail) - overall * self.level
        return (colours * self.detail + offset).flatten(2)

    def folded_into(self, weight: Tensor) -> Tensor:
        """Return W' such that W'·(pixels − image mean) equals weight·(conditioned patches)."""
        colours = weight.unflatten(1, (3, -1))
        return (colours * self.detail + colours.mean(2, keepdim=True) * (self.level - self.detail)).flatten(1)


class Dropout(nn.Module):
    """Draws from the network's own generator, so training resumes exactly and the global generator is untouched."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.generator: torch.Generator | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return x
        return x * torch.empty_like(x).bernoulli_(1 - self.rate, generator=self.generator).div_(1 - self.rate)


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.quantiser, self.projection = Quantiser(), Projection(inputs, outputs)

    def forward(self, x: Tensor, quantised: bool) -> Tensor:
        y: Tensor = self.projection(self.quantiser(x, quantised))
        return y


class ConditionedProjection(Projection):
    """A projection with the conditioning folded into its weight, so that both are quantised together."""

    def __init__(self, inputs: int, outputs: int, conditioning: Conditioning) -> None:
        super().__init__(inputs, outputs)
        self.conditioning = conditioning

    def float_weight(self) -> Tensor:
        return self.conditioning.folded_into(self.weight)


class ByteEmbedding(nn.Module):
    """Embeds patches from which the image's mean is subtracted. Pixels are bytes already, so no range is learned.

    The input holds each patch's bytes, followed by the image's mean. The mean is subtracted after the matrix product,
    as in the ONNX graph. So the integer sums are exact, and few later values round differently in the graph.
    """

    def __init__(self, inputs: int, outputs: int, conditioning: Conditioning) -> None:
        super().__init__()
        self.projection = ConditionedProjection(inputs, outputs, conditioning)

    def forward(self, x: Tensor, quantised: bool) -> Tensor:
        pixels, mean, projection = x[..., :-1], x[..., -1:], self.projection
        if not quantised:
            return F.linear(pixels / 255 - mean, projection.float_weight(), projection.bias)
        weight, scales = projection.integer_weight()
        return F.linear(pixels, weight) * (scales / 255) + projection.bias - mean * (weight * scales[:, None]).sum(1)


class SelfAttention(nn.Module):
    def __init__(self, width: int, inner: int, dropout: float) -> None:
        super().__init__()
        self.quantiser, self.drop = Quantiser(), Dropout(dropout)
        self.query, self.key, self.value = (Projection(width, inner) for _ in range(3))
        self.out = Dense(inner, width)

    def forward(self, x: Tensor, quantised: bool) -> Tensor:
        shared = self.quantiser(x, quantised)
        projections = self.query, self.key, self.value
        q, k, v = (project(shared).unflatten(2, (HEADS, -1)).transpose(1, 2) for project in projections)
        if self.training and self.drop.rate:
            mixed = self.drop((q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1)) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v)
        y: Tensor = self.out(mixed.transpose(1, 2).flatten(2), quantised)
        return y


class Block(nn.Module):
    def __init__(self, width: int, out: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.norm = nn.LayerNorm(width, EPSILON), nn.LayerNorm(width, EPSILON)
        self.attention, self.drop = SelfAttention(width, out, dropout), Dropout(dropout)
        self.dense, self.activation = Dense(width, out), nn.ReLU()
        self.shortcut = Dense(width, out) if out != width else None

    def forward(self, h: Tensor, quantised: bool) -> Tensor:
        a = h + self.drop(self.attention(self.attention_norm(h), quantised))
        update: Tensor = self.drop(self.activation(self.dense(self.norm(a), quantised)))
        return (self.shortcut(a, quantised) if self.shortcut else a) + update


class ZachViT(nn.Module):
    """Maps (N, 3, 224, 224) pixels in [0, 1] to (N, outputs) logits.

    Args:
        outputs: The number of logits. Two classes share one logit, which is positive for the second class.
        explains: True for qZACH-ViT, which is quantised and has evidence. False for ZACH-ViT, the FP32 baseline.
        dropout: The dropout rate in training.
        conditioning: The input normalisation. With None, the pixels are used as they are.
        seed: The seed for the initial weights.
        narrow: Use 7-bit weights, and embed the image's bytes directly.
    """

    def __init__(
        self,
        outputs: int,
        explains: bool = True,
        dropout: float = 0.1,
        conditioning: Conditioning | None = None,
        seed: int = 0,
        narrow: bool = False,
    ) -> None:
        super().__init__()
        self.outputs, self.explains, self.conditioning, self.narrow = outputs, explains, conditioning, narrow
        self.patch_embedding: Dense | ByteEmbedding
        if narrow:
            assert conditioning, "a narrow network subtracts the image's mean, which needs conditioning"
            self.patch_embedding = ByteEmbedding(3 * PATCH**2, 128, conditioning)
        else:
            self.patch_embedding = Dense(3 * PATCH**2, 128)
        self.blocks = nn.ModuleList([Block(128, 128, dropout), Block(128, 64, dropout)])
        self.head, self.drop = nn.ModuleList([Dense(64, 128), Dense(128, 64), Dense(64, outputs)]), Dropout(dropout)
        self.early_head = Dense(128, outputs) if explains else None
        generator = torch.Generator().manual_seed(seed)
        for module in self.modules():
            if isinstance(module, Projection):
                module.reset_parameters(generator)
                if narrow:
                    module.largest_integer = LARGEST_NARROW_WEIGHT

    def forward(self, image: Tensor) -> Tensor:
        return fused(self.stages(self.patches(image), self.explains)).sum(1)

    def evidence(self, image: Tensor) -> Tensor:
        """Return the evidence as (N, outputs, 14, 14). Its sum over the patches is the logits."""
        return fused(self.stages(self.patches(image), True)).mT.unflatten(2, (-1, image.shape[3] // PATCH))

    def patches(self, image: Tensor) -> Tensor:
        """Return the input of the patch embedding, as (N, patches, values)."""
        return self.conditioned(cut_into_patches(image))

    def conditioned(self, patches: Tensor, image_mean: Tensor | None = None) -> Tensor:
        """Normalise the patches. If they are only a sample of each image, give the images' means as (N, 1, 1)."""
        if not self.narrow:
            return self.conditioning(patches, image_mean) if self.conditioning else patches
        as_bytes = straight_through((patches.detach() * 255).round_().clamp_(0, 255), patches * 255)
        mean = patches.mean((1, 2), keepdim=True) if image_mean is None else image_mean
        return torch.cat([as_bytes, mean.expand(-1, patches.shape[1], -1)], dim=2)

    def stages(self, patches: Tensor, quantised: bool) -> list[Tensor]:
        """Return e¹ and e², each (N, patches, outputs). ZACH-ViT returns only its logits, as (N, 1, outputs)."""
        first = self.blocks[0](self.patch_embedding(patches, quantised).relu(), quantised)
        second = self.blocks[1](first, quantised)
        if self.early_head is None:
            return [self.late_head(second.mean(1, keepdim=True), quantised)]
        return [self.early_head(first, quantised), self.late_head(second, quantised)]

    def late_head(self, x: Tensor, quantised: bool) -> Tensor:
        for layer in self.head[:-1]:
            x = self.drop(layer(x, quantised).relu())
        y: Tensor = self.head[-1](x, quantised)
        return y

    def set_dropout_generator(self, generator: torch.Generator | None) -> None:
        for module in self.modules():
            if isinstance(module, Dropout):
                module.generator = generator


def cut_into_patches(image: Tensor) -> Tensor:
    """Return (N, patches, 768). The patches are in reading order, each flattened from (colour, row, column)."""
    grid = image.unflatten(3, (-1, PATCH)).unflatten(2, (-1, PATCH))
    return grid.permute(0, 2, 4, 1, 3, 5).reshape(len(image), -1, 3 * PATCH**2)


def fused(stages: list[Tensor]) -> Tensor:
    """Combine the stages into each patch's part of each logit, as (N, patches, outputs)."""
    if len(stages) == 1:
        return stages[0]
    first, second = (stage * (weight / stage.shape[1]) for stage, weight in zip(stages, STAGE_WEIGHTS, strict=True))
    return first + second
