"""`contrastive-reslrp` with one part changed at a time. Try new settings here, never on the reported images.

`ground_truth.py --split tuning` does the same for the models that cheat.
"""

from dataclasses import replace

from suites import MODELS, arguments, tuning

import vitscope
from vitscope.attribution.contrastive import RECIPE, ContrastiveResLRP
from vitscope.attribution.registry import Method

VARIANTS = {
    "contrastive": ContrastiveResLRP(),
    "no contrast": ContrastiveResLRP(contrast=0),
    "full contrast": ContrastiveResLRP(contrast=1),
    "sinks kept": ContrastiveResLRP(sink_norm=float("inf")),
    "no blur": ContrastiveResLRP(blur=0),
    "not shrunk": ContrastiveResLRP(knee=0),
    "AttnLRP attention": ContrastiveResLRP(replace(RECIPE, attention="attnlrp")),
    "linear γ = 0.15": ContrastiveResLRP(replace(RECIPE, mlp_gamma=0.15, attention_gamma=0.15)),
    "patch γ = 0.25": ContrastiveResLRP(replace(RECIPE, patch_gamma=0.25)),
}
COLUMNS = ["srg", "localisation", "average-precision", "class-switch"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--images", type=int, default=14)
    args = parser.parse_args()
    methods = {name: Method("variant", variant) for name, variant in VARIANTS.items()} | {"gated": "gated-reslrp"}
    print(f"| Model | Variant | {' | '.join(COLUMNS)} |\n|---|---|---|---|---|---|")
    for key in args.model or MODELS:
        rankings = {}
        for suite in tuning(key, args.data, args.out, args.images):
            out = args.out / f"tuning-{key}-{suite.name}"
            result = vitscope.evaluate(suite.model, suite.examples, methods, suite.metrics, steps=4, out=out)
            rankings |= {column.name: result.ranking(column.name) for column in result.columns}
        for name in methods:
            print(f"| {key} | {name} | {' | '.join(f'{rankings[column][name].mean:.2f}' for column in COLUMNS)} |")


if __name__ == "__main__":
    main()
