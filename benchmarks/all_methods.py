"""Every method on DINOv2-S, with parameter randomisation; and the default's randomisation on the other models."""

from suites import MODELS, arguments, imagenette_model

import vitscope
from vitscope.data.dataset import read_data

COLUMNS = ["srg", "randomisation", "randomisation-patches"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--images", type=int, default=8)
    parser.add_argument("--rise-images", type=int, default=2, help="RISE takes 500 passes for each map")
    args = parser.parse_args()
    print(
        "| Model | Method | Images | SRG | Randomisation, pixels | Randomisation, patches |\n|---|---|---|---|---|---|"
    )
    for key in args.model or MODELS:
        model = imagenette_model(key, args.data, args.out)
        for method in [
            info.name for info in vitscope.methods(model) if not info.why_not and (info.default or key == "dinov2")
        ]:
            count = args.rise_images if method == "rise" else args.images
            examples = read_data(args.data / "imagenette/val", limit=count)
            metrics = ["srg", "randomisation"] if key == "dinov2" else ["randomisation"]
            out = args.out / f"{key}-imagenette"
            result = vitscope.evaluate(
                model, examples, method, metrics, steps=7, fill="blur", out=out, batch_size=12, progress=False
            )
            scores = result["methods"][method]["scores"]
            cells = ["{mean:.2f} ± {standard_error:.2f}".format(**scores[c]) if c in scores else "" for c in COLUMNS]
            print(f"| {key} | `{method}` | {count} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
