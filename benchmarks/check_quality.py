"""How often the check under a picture supports or contradicts good heatmaps, noise and reversed heatmaps.

The photos are those of faithfulness.py. Smooth noise is blurred by a tenth of the image's side. A run resumes.
"""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from suites import MODELS, Suite, arguments, reporting, tuning
from torch import Tensor

import vitscope
from vitscope.attribution.smoothing import blurred
from vitscope.metrics.check import VERDICTS, Checker
from vitscope.targets.resolving import Target

HEATMAPS = "default", "negated", "noise", "smooth noise"


def heatmaps(default: Tensor, seed: int) -> list[Tensor]:
    """Smooth noise is cut from a larger field, so that it is no stronger at the edges."""
    generator, side = torch.Generator().manual_seed(seed), len(default)
    noise, field = torch.randn(side, side, generator=generator), torch.randn(1, 2 * side, 2 * side, generator=generator)
    middle = slice(side // 2, side // 2 + side)
    return [default, -default, noise, blurred(field, side / 10)[0, middle, middle]]


def outcomes(suite: Suite, count: int, folder: Path) -> Iterator[dict[str, str]]:
    """Yield each photo's outcomes by heatmap, for its predicted class."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, example in enumerate(suite.examples[:count]):
        if not (file := folder / f"{number}.json").exists():
            pixels = example.read(suite.model.preprocess).pixels
            explanation, checker = vitscope.explain(suite.model, pixels, check=False), Checker(suite.model, pixels)
            target, maps = Target(explanation.index), heatmaps(explanation.relevance, seed=number)
            file.write_text(json.dumps([checker(heatmap, target, explanation.score) for heatmap in maps]))
        yield {name: check["outcome"] for name, check in zip(HEATMAPS, json.loads(file.read_text()), strict=True)}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--half", choices=("tuning", "reporting"), default="reporting")
    parser.add_argument("--images", type=int, default=50)
    args = parser.parse_args()
    print(f"Each cell counts: {', '.join(VERDICTS)}.\n| Model | {' | '.join(HEATMAPS)} |")
    for key in args.model or MODELS:
        is_tuning = args.half == "tuning"
        suite = (tuning(key, args.data, args.out, 40) if is_tuning else reporting(key, args.data, args.out))[0]
        by_photo = list(outcomes(suite, args.images, args.out / "check" / args.half / key))
        counts = [Counter(photo[name] for photo in by_photo) for name in HEATMAPS]
        cells = (", ".join(str(count[outcome]) for outcome in VERDICTS) for count in counts)
        print(f"| {key} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
