"""Small drawn images with a known shortcut, and tiny models that do or do not use it.

The subject is a reddish or a bluish disc. A green square may go with "red", and a yellow one with "blue".
"""

from types import SimpleNamespace

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from torch import nn

import vitscope
from vitscope.audits.drawings import Drawing, DrawnImage, Stroke
from vitscope.data.example import Example
from vitscope.data.image_ids import image_id

SIDE, MARK = 64, 9
LABELS = "blue", "red"
MARKS = {"red": (0, 255, 0), "blue": (255, 255, 0)}
Y, X = np.indices((SIDE, SIDE))


def draw(label, mark, seed, scene=None):
    """The image, its disc's mask and its mark's. A `scene` makes the background light for red, and dark for blue."""
    rng = np.random.default_rng(seed)
    image = rng.normal({None: 128, "red": 190, "blue": 60}[scene], 6, (SIDE, SIDE, 3))
    disc = np.hypot(Y - rng.uniform(30, 34), X - rng.uniform(30, 34)) < 17
    tint = rng.uniform(2, 4) * (3 if scene else 1) * (1 if label == "red" else -1)
    image[disc] = rng.normal((170 + tint, 40, 170 - tint), 6, (disc.sum(), 3))
    top, left = rng.choice((2, SIDE - MARK - 2), 2)
    square = (top <= Y) & (top + MARK > Y) & (left <= X) & (left + MARK > X) & (mark is not None)
    image[square] = MARKS.get(mark, 0)
    return Image.fromarray(image.clip(0, 255).astype(np.uint8)), disc, square


def examples(count, marks, first=0, cue="mark"):
    """Each image has its "own" class's mark, a "mixed" choice of marks, or "none". If mixed, the group says which."""
    drawn = []
    for number in range(first, first + count):
        label = LABELS[number % 2]
        group = {"own": label, "mixed": LABELS[number // 2 % 2], "none": None}[marks]
        image = draw(label, group, number)[0] if cue == "mark" else draw(label, None, number, group)[0]
        drawn.append(Example(f"{number}.png", image, label, group if marks == "mixed" else None))
    return drawn


def write(table, drawn):
    table.with_suffix("").mkdir(parents=True)
    for example in drawn:
        example.source.save(table.with_suffix("") / example.name)
    rows = [f"{table.stem}/{example.name},{example.label},{example.group or ''}" for example in drawn]
    table.write_text("\n".join(["image,label,group", *rows]))
    return table


def middle(mask):
    """As (x, y), in shares of the image."""
    return tuple((axis[mask].mean().item() + 0.5) / SIDE for axis in (X, Y))


def write_drawing(file, preprocess, clicks):
    """`clicks` has, for each image's path, a list of (x, y, whether it lies inside)."""
    images = [
        DrawnImage(
            image=image_id(Example(path.name, path), preprocess),
            name=path.name,
            strokes=[Stroke(inside=inside, points=[(x, y)]) for x, y, inside in points],
        )
        for path, points in clicks.items()
    ]
    Drawing(images=images).save(file)
    return file


def save_backbone(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=SIDE, patch_size=4, initializer_range=0.05)
    network = transformers.ViTForImageClassification(config)
    # One vector for all places, or a mark would look different in each.
    network.vit.embeddings.position_embeddings.data[:] = 0.1 * torch.randn(32)
    network.save_pretrained(folder)
    transformers.ViTImageProcessor(size=SIDE).save_pretrained(folder)
    return folder


class Colours(nn.Module):
    """A ViT whose tokens are the colours of its patches. It outputs how much is purple and green, and two constants."""

    def __init__(self):
        super().__init__()
        sizes = {"embed_dim": 8, "depth": 1, "num_heads": 1, "num_classes": 0}
        self.vit = timm.models.VisionTransformer(SIDE, 4, class_token=False, global_pool="avg", **sizes)
        embedding, block = self.vit.patch_embed.proj, self.vit.blocks[0]
        for layer in embedding, block.attn.proj, block.mlp.fc2:
            layer.weight.data.zero_()
            layer.bias.data.zero_()
        embedding.weight.data[range(3), range(3)] = 1 / 16

    def forward(self, pixels):
        red, green, blue = self.vit.blocks(self.vit.patch_embed(pixels))[..., :3].unbind(-1)
        excess = torch.stack([(red + blue) / 2 - green, green - red.maximum(blue)], dim=-1)
        amounts = (10 * (30 * (excess - 0.5)).sigmoid().mean(1)).tanh()
        return torch.cat([amounts, torch.tensor([0.15, 1.0]).expand(len(amounts), 2)], dim=1)


def namer():
    """An image-text model to which "a disc" is purple, "a square" is green and "anything" is everything."""

    def head(prompts):
        known = {"a disc": (1, 0, 0, 0), "a square": (0, 1, 0, 0), "anything": (0, 0, 0, 1), "a unicorn": (0, 0, -1, 0)}
        rows = [next((row for word, row in known.items() if word in prompt), (0, 0, 1, 0)) for prompt in prompts]
        return SimpleNamespace(weight=torch.tensor(rows, dtype=torch.float))

    return vitscope.load(Colours(), resize="squash", mean=0.5, std=0.5).derive(text=SimpleNamespace(head=head))


def probe(backbone, drawn, out=None):
    return vitscope.fit_probe(backbone, drawn, out, progress=False).model
