"""`evaluate` with its defaults on ViT-B/16, against `--dtype float32`, and the ranking that each gives."""

import tempfile
from functools import partial
from pathlib import Path

from timing import crops, in_turns, options, print_times, ratio, real_or_random

import vitscope


def main() -> None:
    parser = options(__doc__, rounds=1)
    parser.add_argument("--images", type=int, default=2)
    args = parser.parse_args()
    models = {name: real_or_random("vit", args.device, dtype) for name, dtype in (("mixed", None), ("float32",) * 2)}
    if not models["mixed"].precision.product_dtype:
        print("This device has no native bfloat16, so both settings run the same passes. Nothing is timed.")
        return
    rankings = {}

    def evaluate(name: str, photos: Path) -> None:
        result = vitscope.evaluate(models[name], photos, target="top", metrics="srg", progress=False)
        rankings[name] = {method: score.mean for method, score in result.ranking("srg").items()}

    with tempfile.TemporaryDirectory() as folder:
        photos = crops(Path(folder), args.images)
        seconds = in_turns({name: partial(evaluate, name, photos) for name in models}, args.rounds, warm_up=False)
    print_times(seconds)
    print(f"float32 over mixed: {ratio(seconds, 'float32', 'mixed')}")
    for name, ranking in rankings.items():
        print(f"SRG in {name}: {', '.join(f'{method} {mean:.3f}' for method, mean in ranking.items())}")


if __name__ == "__main__":
    main()
