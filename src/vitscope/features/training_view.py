"""The table that `features train` and `features import` print."""

from vitscope.drawing.tables import number
from vitscope.features.collection import Features
from vitscope.runs.results import Table

_HEADINGS = {
    "fvu": "FVU",
    "dead": "dead",
    "output_cosine": "output cosine",
    "agreement": "agreement",
    "accuracy": "accuracy",
}


def training_view(features: Features) -> list[Table | str]:
    """Each block's size and scores."""
    first = features.scores.get(next(iter(features)), {})
    shown = [name for name in _HEADINGS if name in first]
    rows = []
    for layer, coder in features.items():
        scores = [number(features.scores[layer][name]) for name in shown]
        rows.append([str(layer), str(coder.features), str(coder.k or "any"), *scores])
    table = Table(["block", "features", "k", *(_HEADINGS[name] for name in shown)], rows)
    if "output_cosine" not in first:
        return [table]
    note = (
        "The scores are on held-out images. For the columns after 'dead', that block's output was replaced by its "
        "reconstruction."
    )
    if "accuracy" in first:
        note += f" The unchanged model's accuracy on those images is {first['original_accuracy']:.3f}."
    return [table, note]
