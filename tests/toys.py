"""Models whose right explanation is known."""

import timm
import torch
from torch import nn

import vitscope


class Reader(nn.Module):
    """Computes `function(pixels)`. A ViT that adds nothing to the result gives it a patch grid."""

    def __init__(self, function, size, patch):
        super().__init__()
        self.function = function
        self.vit = timm.models.VisionTransformer(size, patch, embed_dim=8, depth=1, num_heads=1, num_classes=1)

    def forward(self, x):
        return self.function(x) + 0 * self.vit(x)


def reader(function, size=32, patch=8, **options):
    return vitscope.load(Reader(function, size, patch), resize="squash", **options)


def one_patch_reader():
    """Class 0 is the mean of patch (1, 2), class 1 that of patch (3, 0). The occlusion colour is 0 to it."""

    def logits(x):
        return torch.stack([x[:, :, 8:16, 16:24].mean((1, 2, 3)), x[:, :, 24:32, 0:8].mean((1, 2, 3))], dim=1)

    return reader(logits, mean=(0.485, 0.456, 0.406), std=0.25)


def spot(row, column):
    relevance = torch.zeros(32, 32)
    relevance[8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = 1
    return relevance
