"""Train the default features on photos/, and score them and their circuits on photos that trained nothing.

- dinov2: all blocks of DINOv2-S. A probe on Imagenette's training photos is scored on its validation photos.
- last-four: the same, with features for blocks 8 to 11 alone.
- vit: all blocks of ViT-B/16, and the stories of circuit-photos/ and of 20 of Imagenette's validation photos.

Features that are already in --out are used as they are.
"""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from suites import MODELS, arguments, probed

import vitscope
from vitscope.circuits.circuit_result import Circuit
from vitscope.circuits.scores import SCORES
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.features.autoencoder_scores import scores_with_all_replaced
from vitscope.features.collection import Features
from vitscope.runs.run import Run
from vitscope.sparse.activations import Activations

PARTS = {"dinov2": ("dinov2", None), "last-four": ("dinov2", "8-11"), "vit": ("vit", None)}


def trained(part: str, data: Path, out: Path, steps: int | None) -> Features:
    key, layers = PARTS[part]
    if not Features.index_path(out / part).exists():
        started = time.perf_counter()
        vitscope.train_features(MODELS[key], data / "photos", out / part, layers=layers, steps=steps)
        print(f"Trained in {(time.perf_counter() - started) / 60:.1f} minutes.")
    features = vitscope.load_features(out / part)
    print(f"The features were trained for {features.details['steps']} steps.")
    print("| Block | k | FVU | PCA's FVU | Dead |\n|---|---|---|---|---|")
    for layer, scores in features.scores.items():
        cells = " | ".join(f"{scores[name]:.3f}" for name in ("fvu", "pca_fvu", "dead"))
        print(f"| {layer} | {features[layer].k} | {cells} |")
    print(f"With all replaced, on held-out photos: {features.details['all_replaced']}", flush=True)
    return features


def print_agreement(features: Features, model: vitscope.Model, photos: Path) -> None:
    activations = Activations(model, read_data(photos), list(features.on(model)))
    with Run(None, "agreement") as run:
        scores = scores_with_all_replaced(run, features, activations, range(len(activations.examples)))
    print(f"With all replaced, on {photos}: {scores}", flush=True)


def print_circuit_scores(features: Features, model: vitscope.Model, photos: Path, count: int) -> None:
    options = {"methods": ["edges"], "sizes": [4, 16, 64], "published": False, "limit": count}
    curves = vitscope.evaluate_circuits(features, photos, model=model, **options).methods["edges"]
    for score in SCORES:
        by_size = ", ".join(f"{value:.2f}" for value in curves[score].curve)
        print(f"| {score} | {curves[score].mean:.2f} ± {curves[score].standard_error:.2f} | {by_size} |", flush=True)


def story_figures(circuit: Circuit) -> dict[str, Any]:
    first = circuit.concepts[0]
    return {
        "errors": abs(circuit.empty_value / circuit.value),
        "faithfulness": circuit.faithfulness,
        "first": (first.tokens, first.place.endswith("across the image")),
        "changed": [
            name for name, each in circuit.removals.items() if each.prediction.label != circuit.prediction.label
        ],
        "drops": {name: 1 - each.value / circuit.value for name, each in circuit.removals.items()},
    }


def story_photos(data: Path) -> list[Example]:
    return [*read_data(data / "circuit-photos"), *read_data(data / "imagenette/val", limit=20)]


def print_stories(stories: Sequence[dict[str, Any]]) -> None:
    errors = [story["errors"] for story in stories]
    print(f"The errors alone give a median of {median(errors):.0%} of the value, and at most {max(errors):.0%}.")
    print(f"The median faithfulness is {median(story['faithfulness'] for story in stories):.2f}.")
    print("First concepts, by their tokens and whether they are widespread:", Counter(s["first"] for s in stories))
    for name in stories[0]["drops"]:
        changed, drop = sum(name in s["changed"] for s in stories), median(s["drops"][name] for s in stories)
        print(f"Removing the {name} changes {changed} of {len(stories)} predictions. The median drop is {drop:.0%}.")
    comparable = sum(s["drops"]["most_active_others"] > s["drops"]["concepts"] / 2 for s in stories)
    print(f"In {comparable}, the most active others take away over half as much as the concepts.")


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--part", choices=PARTS, action="append", help="all by default")
    parser.add_argument("--photos", type=int, default=30, help="on which circuits of DINOv2-S are scored")
    parser.add_argument("--steps", type=int, help="of training, in place of the default")
    args = parser.parse_args()
    for part in args.part or PARTS:
        features = trained(part, args.data, args.out / "circuits", args.steps)
        if part == "vit":
            model, photos = vitscope.load(MODELS["vit"]), story_photos(args.data)
            print_stories([story_figures(vitscope.circuit(features, photo.source, model=model)) for photo in photos])
        else:
            model = probed(args.data, args.out, "imagenette")
            print_agreement(features, model, args.data / "imagenette/val")
            print_circuit_scores(features, model, args.data / "imagenette/val", args.photos)


if __name__ == "__main__":
    main()
