"""The default against the published methods on three models. A run that is stopped resumes."""

from suites import MODELS, arguments, reporting

import vitscope

METHODS = ["gated-reslrp", "reslrp", "attnlrp", "cp-lrp", "legrad", "libra-fullgrad+", "chefer-lrp", "random"]
COLUMNS = ["srg", "localisation", "average-precision", "class-switch"]


def main() -> None:
    args = arguments(__doc__).parse_args()
    print("| Model | Method | SRG | Localisation | Average precision | Class switch | Cost |")
    print("|---|---|---|---|---|---|---|")
    for key in args.model or MODELS:
        rankings, chance = {}, {}
        for suite in reporting(key, args.data, args.out):
            out = args.out / f"{key}-{suite.name}"
            result = vitscope.evaluate(
                suite.model, suite.examples, METHODS, suite.metrics, steps=7, out=out, batch_size=12
            )
            rankings |= {column.name: result.ranking(column.name) for column in result.columns}
            chance |= {column.name: result.chance(column) for column in result.columns}
        for method in METHODS:
            summaries = [rankings[column][method] for column in COLUMNS]
            cells = [
                f"{'**' * (s.rank == 1)}{s.mean:.2f}{'**' * (s.rank == 1)} ± {s.standard_error:.2f}" for s in summaries
            ]
            cost = result.seconds(method) / result.seconds("random")  # which is one forward pass
            print(f"| {key} | `{method}` | {' | '.join(cells)} | {cost:.1f} |")
        best = [next(iter(rankings[column].values())) for column in COLUMNS]
        print(f"| {key} | chance | {' | '.join(f'{chance[column]:.2f}' for column in COLUMNS)} | |")
        tests = [f"{summary.images} images, p = {summary.p_value or 1:.1g}" for summary in best]
        print(f"| {key} | first against second | {' | '.join(tests)} | |", flush=True)


if __name__ == "__main__":
    main()
