"""The default against the published methods on four models. A run that is stopped resumes."""

from suites import MODELS, arguments, reporting

import vitscope
from vitscope.metrics.statistics import paired_p

DEFAULT, GATED = "contrastive-reslrp", "gated-reslrp"
# SRG takes twelve passes for each heatmap, so only the closest rivals are listed. all_methods.py scores every method.
RIVALS = {
    "vit": ["reslrp", "legrad", "libra-fullgrad+"],
    "dinov2": ["reslrp", "legrad", "libra-fullgrad+", "chefer-lrp"],
    "siglip2": ["reslrp", "libra-fullgrad+"],
    "swin": ["reslrp", "grad-cam"],
}
COLUMNS = ["srg", "localisation", "average-precision", "class-switch"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--method", action="append", default=[], help="one more to score by SRG")
    args = parser.parse_args()
    print("| Model | Method | SRG | Localisation | Average precision | Class switch |\n|---|---|---|---|---|---|")
    for key in args.model or MODELS:
        results, everyone = {}, [DEFAULT, GATED, *args.method, *RIVALS[key]]
        for suite in reporting(key, args.data, args.out):
            methods, out = everyone if "srg" in suite.metrics else [DEFAULT, GATED], args.out / f"{key}-{suite.name}"
            result = vitscope.evaluate(
                suite.model, suite.examples, methods, suite.metrics, steps=7, out=out, batch_size=4
            )
            results |= {column.name: result for column in result.columns}
        for method in everyone:
            cells = [cell(results[column], column, method) for column in COLUMNS]
            print(f"| {key} | `{method}` | {' | '.join(cells)} |", flush=True)


def cell(result, column: str, method: str) -> str:
    """The mean and its standard error, with a paired test against the default."""
    if (summary := result.ranking(column).get(method)) is None:
        return ""
    mean = f"**{summary.mean:.2f}**" if summary.rank == 1 else f"{summary.mean:.2f}"
    p = paired_p(result.scores(column, method), result.scores(column, DEFAULT))
    return f"{mean} ± {summary.standard_error:.2f}" + f" (p = {p:.1g})" * (method != DEFAULT)


if __name__ == "__main__":
    main()
