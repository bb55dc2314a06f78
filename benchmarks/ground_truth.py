"""Does a heatmap show the cue that a model is known to cheat with? A run that is stopped resumes."""

from statistics import fmean, median

from cheats import CHEATS
from suites import arguments

import vitscope

METHODS = ["measured-reslrp", "contrastive-reslrp", "gated-reslrp", "reslrp-gamma", "reslrp"]
MISSED = 1.5  # a cue whose density is lower does not stand out


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("--model", choices=CHEATS, action="append", help="all by default")
    parser.add_argument("--method", action="append", help=f"by default {', '.join(METHODS)}")
    parser.add_argument("--flipped", type=int, default=34, help="pairs on which the cue flips the prediction")
    parser.add_argument("--split", choices=("tuning", "reporting"), default="reporting")
    args = parser.parse_args()
    print("| Model | Method | Median density | Missed | Correlation | Median density when ignored |")
    print("|---|---|---|---|---|---|")
    for name in args.model or CHEATS:
        model = CHEATS[name].model(args.data, args.out / f"cheats/{name}.safetensors")
        pairs = CHEATS[name].pairs(model, args.data, args.split, args.flipped)
        defined = {info.name for info in vitscope.methods(model) if not info.why_not}
        methods = [method for method in args.method or METHODS if method in defined]
        result = vitscope.evaluate(model, pairs, methods, "ground-truth", out=args.out / f"cheats/{name}-{args.split}")
        for method in methods:
            flipped, terms, ignored = (list(result.scores(c.name, method).values()) for c in result.columns)
            missed = f"{sum(density < MISSED for density in flipped)} of {len(flipped)}"
            dark = f"{median(ignored):.1f} ({len(ignored)} pairs)" if ignored else ""
            print(
                f"| {name} | `{method}` | {median(flipped):.1f} | {missed} | {fmean(terms):.2f} | {dark} |", flush=True
            )


if __name__ == "__main__":
    main()
