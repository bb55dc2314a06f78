"""The effects of replacing or removing parts of a model, as table cells."""

from typing import Any

EFFECTS = {"accuracy": "accuracy", "agreement": "agreement", "kl": "KL", "output_cosine": "output cosine"}


def effect_cells(row: dict[str, Any]) -> list[str]:
    """What a change did to a model's outputs, in the order of EFFECTS."""
    forms = {"accuracy": ".1%", "agreement": ".1%", "kl": ".4f", "output_cosine": ".3f"}
    return [format(row[name], form) for name, form in forms.items() if name in row]
