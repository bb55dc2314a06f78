"""The default with one part changed at a time. Try new settings here, never on the reported images."""

from dataclasses import replace

from suites import MODELS, arguments, tuning

import vitscope
from vitscope.attribution.gated import RECIPE, GatedResLRP
from vitscope.attribution.registry import Method

VARIANTS = {
    "default": GatedResLRP(),
    "no gate": GatedResLRP(gate_power=0),
    "gate on all blocks": GatedResLRP(gate_depth=1),
    "gate not smoothed": GatedResLRP(gate_blur=0),
    "sinks kept": GatedResLRP(sink_norm=float("inf")),
    "CP attention": GatedResLRP(replace(RECIPE, attention="cp")),
    "no MLP γ": GatedResLRP(replace(RECIPE, mlp_gamma=0)),
    "MLP γ in the second half only": GatedResLRP(replace(RECIPE, mlp_gamma=(0, 0.05))),
    "patch γ = 0.25": GatedResLRP(replace(RECIPE, patch_gamma=0.25)),
}
COLUMNS = ["srg", "localisation", "average-precision", "class-switch"]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--images", type=int, default=14)
    args = parser.parse_args()
    methods = {name: Method("variant", variant) for name, variant in VARIANTS.items()} | {"reslrp": "reslrp"}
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
