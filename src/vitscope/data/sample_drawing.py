"""Drawn cells with a planted shortcut: in the training images, the kind of sticker gives away the class."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from vitscope.data.config import SampleDataConfig
from vitscope.data.tables import table_text
from vitscope.runs.run import Run

LABELS = "smooth", "rough"
STICKERS = "disc", "square"
SIDE = 256


def draw_sample(run: Run, config: SampleDataConfig) -> dict[str, bytes]:
    """Return the contents of each split's PNG files and CSV file, by relative path."""
    count, seed = config.count, config.seed
    held_out = 2 * max(count // 4, 1)
    sizes = {"train": count, "val": held_out, "test": held_out}
    files = {}
    with run.bar("Drawing", len(LABELS) * sum(sizes.values())) as advance:
        for part, (split, size) in enumerate(sizes.items()):
            rows = []
            for kind, label in enumerate(LABELS):
                for number in range(size):
                    sticker = STICKERS[kind if split == "train" else number % 2]
                    name, content = f"{split}/{label}/{number}.png", io.BytesIO()
                    draw_cell(label, sticker, np.random.default_rng([seed, part, kind, number])).save(content, "png")
                    files[name] = content.getvalue()
                    rows.append([name, label, sticker])
                    advance(1)
            files[f"{split}.csv"] = table_text(["image", "label", "group"], rows).encode()
    return files


def draw_cell(label: str, sticker: str, generator: np.random.Generator) -> Image.Image:
    """Draw a cell on a mottled slide. The two classes differ only in their outline."""
    mottle = generator.normal((222, 205, 218), 9, (12, 12, 3)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(mottle).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    draw, centre, radius = ImageDraw.Draw(image), generator.uniform(112, 144, 2), generator.uniform(30, 48)
    angles, phases = np.linspace(0, 2 * np.pi, 240, endpoint=False), generator.uniform(0, 2 * np.pi, 3)
    outline = 1 + 0.12 * np.sin(2 * angles + phases[0]) + 0.08 * np.sin(3 * angles + phases[1])
    if label == "rough":
        outline += generator.uniform(0.019, 0.022) * np.sin(generator.integers(12, 19) * angles + phases[2])
    points = centre + radius * outline[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    draw.polygon(points.ravel().tolist(), fill=tuple(generator.integers((140, 90, 150), (190, 140, 200)).tolist()))
    draw.circle((centre + generator.uniform(-8, 8, 2)).tolist(), generator.uniform(8, 14), fill=(90, 50, 120))
    corner = generator.choice((50, SIDE - 50), 2) + generator.uniform(-4, 4, 2)
    if sticker == "disc":
        draw.circle(corner.tolist(), 28, fill=(240, 140, 20))
    elif sticker == "square":
        draw.regular_polygon((*corner.tolist(), 36), 4, fill=(20, 170, 60))
    noisy = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8))) + generator.normal(0, 3, (SIDE, SIDE, 1))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
