"""The three activations and the diagonal control on DINOv2-S, with equal and short budgets."""

from statistics import fmean
from typing import Any

from suites import MODELS, arguments

import vitscope

VARIANTS: dict[str, dict[str, Any]] = {
    "relu-topk": {},
    "abs-topk": {"activation": "abs-topk"},
    "jumprelu": {"activation": "jumprelu"},
    "relu-topk, diagonal": {"diagonal": True},
}


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--backbone", default=MODELS["dinov2"])
    for name, default in {"features": 3072, "k": 128, "steps": 200, "limit": 1500, "scored": 500}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    model = vitscope.fit_probe(args.backbone, args.data / "imagenette/train", limit=100).model
    print("| Transcoder | Active | R² | Cosine | Dead | KL, all tokens in 7-11 |\n|---|---|---|---|---|---|")
    for name, options in VARIANTS.items():
        transcoder = vitscope.train_transcoder(
            model,
            args.data / "imagenette/train",
            args.out / "activations",
            features=args.features,
            k=args.k,
            steps=args.steps,
            limit=args.limit,
            keep_activations=name != list(VARIANTS)[-1],
            **options,
        )
        result = vitscope.evaluate_transcoder(
            transcoder, args.data / "imagenette/val", windows=["7-11"], tokens=["all"], controls=[], limit=args.scored
        )
        fit, dead = result.fit["all"].mean, fmean(row["dead"] for row in transcoder.scores.values())
        cells = f"{fit.active:.0f} | {fit.r2:.3f} | {fit.cosine:.3f} | {dead:.1%}"
        print(f"| {name} | {cells} | {result.replacements[0].kl:.4f} |", flush=True)


if __name__ == "__main__":
    main()
