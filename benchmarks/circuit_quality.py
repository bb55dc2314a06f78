"""Train the default features on photos/, and score them and their circuits on photos that trained nothing.

- dinov2: all blocks of DINOv2-S. A probe on Imagenette's training photos is scored on its validation photos.
- last-four: the same, with features for blocks 8 to 11 alone.
- vit: all blocks of ViT-B/16, and the stories of circuit-photos/ and of 20 of Imagenette's validation photos.

Features that are already in --out are used as they are.
"""

import time
from collections import Counter
from pathlib import Path
from statistics import median

from suites import MODELS, arguments, probed

import vitscope
from vitscope.circuits.scores import SCORES
from vitscope.data.dataset import read_data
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


def print_stories(features: Features, model: vitscope.Model, data: Path) -> None:
    shares, faithfulness, first_places, changed = [], [], Counter[str](), Counter[str]()
    photos = [*read_data(data / "circuit-photos"), *read_data(data / "imagenette/val", limit=20)]
    for photo in photos:
        circuit = vitscope.circuit(features, photo.source, model=model)
        circuit.measure(progress=False)
        shares.append(circuit.empty_value / circuit.value)
        faithfulness.append(circuit.faithfulness)
        first_places[circuit.concepts[0].place] += 1
        for name, removal in circuit.removals.items():
            changed[name] += removal.prediction.label != circuit.prediction.label
        after = ", ".join(f"{removal.value:.1f} without {name}" for name, removal in circuit.removals.items())
        print(
            f"{Path(photo.name).name}: {circuit.value:.1f}, {circuit.empty_value:.1f} from errors, {after}", flush=True
        )
    print(f"The errors alone give a median of {median(map(abs, shares)):.0%} of the value.")
    print(f"The median faithfulness is {median(faithfulness):.2f}. The first concepts lie: {dict(first_places)}")
    print(f"Of {len(photos)} predictions, removing these changes: {dict(changed)}")


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--part", choices=PARTS, action="append", help="all by default")
    parser.add_argument("--photos", type=int, default=30, help="on which circuits of DINOv2-S are scored")
    parser.add_argument("--steps", type=int, help="of training, in place of the default")
    args = parser.parse_args()
    for part in args.part or PARTS:
        features = trained(part, args.data, args.out / "circuits", args.steps)
        if part == "vit":
            print_stories(features, vitscope.load(MODELS["vit"]), args.data)
        else:
            model = probed(args.data, args.out, "imagenette")
            print_agreement(features, model, args.data / "imagenette/val")
            print_circuit_scores(features, model, args.data / "imagenette/val", args.photos)


if __name__ == "__main__":
    main()
