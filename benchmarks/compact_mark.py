"""A lesion-like mark alone decides the label. Does a compact model's evidence peak on it?

Half the images, whatever their own label, get a round spot with a soft edge at a random place: a bright nodule on the
chest X-rays, and a bright calcification on the ultrasounds, whose real lesions are dark. It is drawn at the data's own
28×28 pixels, so it is as blurred as all around it, and is 4 to 6 of them across.
"""

from itertools import product
from pathlib import Path

import numpy as np
from suites import arguments

import vitscope
from vitscope.compact.conventions import GRID
from vitscope.compact.splits import images_of
from vitscope.data.dataset import read_data, sample
from vitscope.data.example import Example

SHOTS, TESTED, SEEDS = 50, 200, (3, 5)
OPACITY = 0.8


def with_marks(examples: list[Example], seed: int) -> tuple[list[Example], np.ndarray]:
    """Every second image is marked. The masks, (images, 14, 14), hold the patches that each mark reaches into."""
    generator, marked, masks = np.random.default_rng(seed), [], []
    for number, example in enumerate(examples):
        image, has_mark = example.source.astype(float), number % 2 == 1
        centre, radius = generator.uniform(4, len(image) - 5, (2, 1, 1)), generator.uniform(2, 3)
        distance = np.hypot(*(np.indices(image.shape) - centre))
        cover = np.clip(radius + 0.5 - distance, 0, 1) * has_mark
        image += OPACITY * cover * (255 - image)
        marked.append(Example(example.name, image.round().astype(np.uint8), "marked" if has_mark else "clear"))
        masks.append(cover.reshape(GRID, -1, GRID, len(image) // GRID).max((1, 3)) >= 0.5)
    return marked, np.stack(masks)


def peak_hits(evidence: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """For each marked image, whether the patch with the most evidence for "marked" is one of the mark's."""
    evidence, masks = evidence.reshape(len(masks), -1), masks.reshape(len(masks), -1)
    return masks[np.arange(len(masks)), evidence.argmax(1)][masks.any(1)]


def main(data: Path) -> None:
    print("| Images | Seed | Accuracy | Marked test images | The peak is on the mark |\n|---|---|---|---|---|")
    for name, seed in product(("breastmnist", "pneumoniamnist"), SEEDS):
        path = data / f"medmnist/{name}.npz"
        train, _ = with_marks(sample(read_data(path, split="train"), 2 * SHOTS + 2, seed), seed)
        test, masks = with_marks(sample(read_data(path, split="test"), TESTED, seed), seed + 1)
        compact = vitscope.train_compact(train, shots=SHOTS, seed=seed, progress=False)
        logits, evidence = map(np.concatenate, zip(*(compact(images_of([each])) for each in test), strict=True))
        accuracy, hits = ((logits[:, 0] > 0) == compact.classes.indices(test)).mean(), peak_hits(evidence, masks)
        print(f"| {name} | {seed} | {accuracy:.2f} | {len(hits)} | {hits.mean():.2f} |", flush=True)


if __name__ == "__main__":
    args = arguments(__doc__, models=False).parse_args()
    main(args.data)
