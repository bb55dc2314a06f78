"""What each part of the default contributes to circuits of DINOv2-S, on 30 of Imagenette's validation photos."""

from pathlib import Path
from statistics import fmean

from suites import MODELS, arguments

import vitscope
from vitscope.circuits.scores import SCORES
from vitscope.data.dataset import read_data
from vitscope.features.collection import Features

LAST = 11


def trained(data: Path, folder: Path, **options: object) -> Features:
    if not Features.index_path(folder).exists():
        vitscope.train_features(MODELS["dinov2"], data / "imagenet-1000/labels.csv", folder, **options)
    return vitscope.load_features(folder)


def main(data: Path, out: Path) -> None:
    nested, plain = trained(data, out / "nested"), trained(data, out / "plain", layers=LAST, nested=False)
    if not (out / "probe").exists():
        vitscope.fit_probe(MODELS["dinov2"], read_data(data / "imagenette/train", limit=200), out / "probe")
    model, photos = vitscope.load(out / "probe"), read_data(data / "imagenette/val", limit=30)
    rows = {
        "The default": (nested, "edges"),
        "Not integrated": (nested, "edges-unintegrated"),
        "Nor the last block's large k": (Features({**nested, **plain}, nested.owner), "edges-unintegrated"),
    }
    print(f"| Circuit | {' | '.join(SCORES)} | the last error's share |\n{'|---' * 7}|")
    for name, (features, method) in rows.items():
        options = {"model": model, "methods": [method], "sizes": [4, 16, 64], "published": False}
        result = vitscope.evaluate_circuits(features, photos, out / "scores", **options)
        cells = [f"{curve.mean:.2f} ± {curve.standard_error:.2f}" for curve in result.methods[method].values()]
        circuits = (vitscope.circuit(features, photo.source, model=model, layers=LAST) for photo in photos)
        print(f"| {name} | {' | '.join(cells)} | {fmean(each.error_shares[LAST] for each in circuits):.2f} |")
        print(f"  Faithfulness by size: {result.methods[method]['faithfulness'].curve}", flush=True)
    result = vitscope.evaluate_circuits(
        nested, photos[::3], out / "scores", model=model, methods=["edges"], sizes=[4, 16, 64]
    )
    for score, curve in result.published["edges"].items():
        print(
            f"As Kim et al. report, on {result.images} photos, {score}: {curve.mean:.2f} ± {curve.standard_error:.2f}"
        )


if __name__ == "__main__":
    args = arguments(__doc__, models=False).parse_args()
    main(args.data, args.out / "circuits")
