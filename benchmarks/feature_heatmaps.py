"""SRG of a feature's heatmaps. Each image is scored on the feature that is strongest on its patches."""

from pathlib import Path

from suites import arguments

import vitscope
from vitscope.api.dictionaries import with_model
from vitscope.data.dataset import read_data
from vitscope.metrics.statistics import summarise

METHODS = ["gated-reslrp", "reslrp", "attnlrp", "activation-map"]
LAYERS = 3, 6, 9


def main() -> None:
    parser = arguments(__doc__, models=False)
    parser.add_argument("features", type=Path)
    args = parser.parse_args()
    features, model = with_model(args.features, None)
    scores: dict[str, dict[str, float]] = {method: {} for method in METHODS}
    for number, example in enumerate(read_data(args.data / "imagenette/val", limit=30)):
        layer = LAYERS[number % len(LAYERS)]
        x = model.hidden_states(example.read(model.preprocess).pixels[None], [layer])[layer][0]
        baseline = features[layer].baseline
        assert baseline is not None
        above = (features[layer].encode(x) - baseline.codes)[model.num_prefix_tokens :]
        target = f"L{layer}#{above.sum(0).argmax()}"
        result = vitscope.evaluate(
            model, [example], METHODS, "srg", target=target, features=features, steps=5, progress=False
        )
        for method in METHODS:
            scores[method] |= result.scores("srg", method)
    for method, summary in summarise(scores, True).items():
        print(f"| `{method}` | {summary.mean:.3f} ± {summary.standard_error:.3f} | {summary.p_value:.1g} |")


if __name__ == "__main__":
    main()
