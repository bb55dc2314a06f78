"""A mark on one class's training images: does `shortcuts` find it unaided, and does removing it repair the model?

The images are BreastMNIST's ultrasounds, on which DINOv2-S is weak enough to learn the mark. The mark's place varies.
"""

import random

import numpy as np
import torch
from PIL import Image, ImageDraw
from suites import MODELS, arguments

import vitscope
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.models.passes import predict
from vitscope.runs.run import Run
from vitscope.sparse.ids import FeatureId
from vitscope.targets.labels import classes_of

MARKED, SIDE = "0", 36


def pasted(examples: list[Example], label: str | None, seed: int = 0) -> list[Example]:
    rng, marked = random.Random(seed), []
    for example in examples:
        image = Image.fromarray(example.source).convert("RGB").resize((256, 256), Image.Resampling.BICUBIC)
        x, y = (rng.randrange(20, 236 - SIDE) for _ in range(2))
        if example.label == label:
            ImageDraw.Draw(image).ellipse((x, y, x + SIDE, y + SIDE), "#e02020")
        marked.append(Example(example.name, np.asarray(image), example.label))
    return marked


def balanced(examples: list[Example], count: int) -> list[Example]:
    return [e for label in "01" for e in [e for e in examples if e.label == label][:count]]


def accuracy(model: vitscope.Model, examples: list[Example]) -> float:
    with Run(None, "accuracy", progress=False) as run:
        outputs = predict(run, model, examples, 8, "Predicting")
    return (outputs.argmax(1) == classes_of(model, examples)).float().mean().item()


def refitted(edited: vitscope.Model, plain: list[Example], held_out: list[Example]) -> None:
    """A head trained with the mark learned little else. Refit it, and compare with a head that never saw a mark."""
    for name, model, label in (("after, head fitted again", edited, MARKED), ("never marked", MODELS["dinov2"], None)):
        probe = vitscope.fit_probe(model, pasted(plain, label), progress=False).model
        print(f"{name}, swapped: {accuracy(probe, pasted(held_out, '1', seed=1)):.2f}", flush=True)


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    file, out = args.data / "medmnist/breastmnist.npz", args.out / "mark"
    plain = balanced(read_data(file, split="train"), 50)
    train, held_out = pasted(plain, MARKED), balanced(read_data(file, split=args.split), 42)
    if not (out / "features/features.json").exists():
        model = vitscope.fit_probe(MODELS["dinov2"], train, out / "probe").model
        vitscope.train_features(model, train, out / "features", layers="1,3,5", features=256, k=8, steps=200)
    model, features = vitscope.load(out / "probe"), vitscope.load_features(out / "features")
    listed = vitscope.find_shortcuts(features, train, out / "shortcuts", model=model, classes=[MARKED], top=5)
    suspects = [suspect.id for suspect in listed.classes[0].features]

    def activation(examples: list[Example], feature: FeatureId) -> float:
        pixels = torch.stack([example.read(model.preprocess).pixels for example in examples[:8]])
        x = model.hidden_states(pixels, [feature.layer])[feature.layer]
        return features[feature.layer].encode(x)[..., feature.number].sum().item()

    # In place of a person looking at the page: a feature is the mark's if it nearly vanishes without the mark.
    unmarked = pasted(plain, None)
    marks = [s for s in suspects if activation(unmarked, f := FeatureId.parse(s)) < 0.2 * activation(train, f)]
    print(f"Top five: {suspects}. The mark's: {marks}")
    edited = vitscope.edit(features, marks, model=model)
    for name, variant in (("before", model), ("after", edited)):
        for kind, label in (("as trained", MARKED), ("no marks", None), ("swapped", "1")):
            print(f"{name}, {kind}: {accuracy(variant, pasted(held_out, label, seed=1)):.2f}", flush=True)
    refitted(edited, plain, held_out)


if __name__ == "__main__":
    main()
