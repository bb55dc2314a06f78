"""Cancellation and amplification by depth on three models, and the channel experiment on DINOv2-S."""

from statistics import fmean

from suites import MODELS, arguments, imagenette_model

import vitscope
from vitscope.data.dataset import read_data


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--channel-images", type=int, default=24, help="half rank the channels, half are scored")
    args = parser.parse_args()
    models = {key: imagenette_model(key, args.data, args.out) for key in args.model or ("vit", "dinov2", "siglip2")}
    models = {key: model.derive(name=MODELS[key]) for key, model in models.items()}
    examples = read_data(args.data / "imagenette/val", limit=args.images)
    diagnosis = vitscope.diagnose(list(models.values()), examples, out=args.out / "cancellation")
    print("| Model | | Blocks 0-2 | 3-5 | 6-8 | 9-11 | Mean of all |\n|---|---|---|---|---|---|---|")
    for key, model in zip(models, diagnosis["models"], strict=True):
        for name in ("C", "A", "A_gamma"):
            quarters = [fmean(row[name] for row in model["additions"][start : start + 6]) for start in range(0, 24, 6)]
            print(f"| {key} | {name} | {' | '.join(f'{value:.2f}' for value in (*quarters, model[name]))} |")
    print(
        "Correlation of C with A:",
        diagnosis["correlation"],
        [model["correlation"] for model in diagnosis["models"]],
        flush=True,
    )

    if "dinov2" in models:
        examples = read_data(args.data / "imagenette/val", limit=args.channel_images)
        out = args.out / "channels"
        result = vitscope.diagnose(models["dinov2"], examples, channels=True, steps=7, out=out, batch_size=6)
        for name, row in result.models[0]["experiments"]["channels"]["methods"].items():
            print("| {} | {mean:.2f} ± {standard_error:.2f} |".format(name, **row["scores"]["srg"]))


if __name__ == "__main__":
    main()
