"""The default against the published methods on four models. A run that is stopped resumes.

SRG is scored with the two fills by which the default did not choose its heatmap.
"""

from pathlib import Path
from statistics import fmean

from suites import MODELS, Suite, arguments, reporting

import vitscope
from vitscope.attribution.registry import CONTRASTIVE, DEFAULT
from vitscope.evaluation.evaluation_result import Evaluation
from vitscope.metrics.statistics import paired_p

# SRG takes eight passes for each heatmap and fill, so only the closest rivals are listed. all_methods.py scores all.
RIVALS = {
    "vit": ["libra-fullgrad+", "legrad"],
    "dinov2": ["reslrp", "legrad", "libra-fullgrad+", "chefer-lrp"],
    "siglip2": ["reslrp", "libra-fullgrad+", "legrad"],
    "swin": ["reslrp", "grad-cam"],
}
FILLS = "blur", "donor"


def print_srg(key: str, suite: Suite, methods: list[str], out: Path) -> None:
    results = [
        vitscope.evaluate(suite.model, suite.examples, methods, "srg", steps=5, fill=fill, out=out / f"{key}-{fill}")
        for fill in FILLS
    ]
    for method in methods:
        by_fill = [result.scores("srg", method) for result in results]
        means = [fmean(scores[name] for scores in by_fill) for name in by_fill[0]]
        cells = [f"{fill} {cell(result, 'srg', method)}" for fill, result in zip(FILLS, results, strict=True)]
        below = [sum(score < 0 for score in scores) for scores in (*(each.values() for each in by_fill), means)]
        print(f"| {key} | `{method}` | {' | '.join(cells)} | below chance with each, and on average: {below} |")


def print_masks(key: str, suite: Suite, methods: list[str], out: Path) -> None:
    result = vitscope.evaluate(suite.model, suite.examples, methods, suite.metrics, out=out / f"{key}-{suite.name}")
    for method in methods:
        cells = [f"{column.name} {cell(result, column.name, method)}" for column in result.columns]
        print(f"| {key} | `{method}` | {' | '.join(cells)} |")


def cell(result: Evaluation, column: str, method: str) -> str:
    """The mean and its standard error, with a paired test against the first method."""
    summary, first = result.ranking(column)[method], result.methods[0]
    p = paired_p(result.scores(column, method), result.scores(column, first))
    return f"{summary.mean:.2f} ± {summary.standard_error:.2f}" + f" (p = {p:.1g})" * (method != first)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--method", action="append", help="score only these")
    parser.add_argument("--part", choices=("srg", "masks"), default="srg", help="masks: localisation and class switch")
    args = parser.parse_args()
    for key in args.model or MODELS:
        photos, *with_masks = reporting(key, args.data, args.out)
        if args.part == "srg":
            print_srg(key, photos, args.method or [DEFAULT, CONTRASTIVE, *RIVALS[key]], args.out)
        else:
            for suite in with_masks:
                print_masks(key, suite, args.method or [DEFAULT, CONTRASTIVE], args.out)


if __name__ == "__main__":
    main()
