"""Measuring a circuit's concepts on the real model, and saying in one paragraph what they show."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from torch import Tensor

from vitscope.circuits.concepts import Concept, Removal, control_units, group_nodes, name_of, numbers_by_layer, remove
from vitscope.circuits.graph import Edge, Node
from vitscope.circuits.objective import Prediction
from vitscope.circuits.places import SINKS_EFFECT, Places
from vitscope.circuits.runner import ImageGraph
from vitscope.data.listing import counted
from vitscope.data.synsets import short

LEAST_FROM_FEATURES = 0.5  # of the target's value
SLIGHT = 0.02  # of all features' effect
ABOUT_SINKS = (
    "Attention sinks are patches that models use as working memory. Hiding their pixels here changes the value by at "
    f"most {SINKS_EFFECT:.0%} of what removing all features does."
)
_COMPARABLE = 0.5  # of the concepts' joint effect
_MOST_NAMED = 3
_WORTH_NAMING = 0.2  # of the largest effect of any concept


class Story(NamedTuple):
    """What the concepts do.

    Attributes:
        concepts: Those that speak most for the target come first.
        heatmaps: Each concept's place on the first image, as (rows, columns).
        removals: The real model without the "concepts" that raise the value. As controls, it is also run without
            as many random "others", and without as many of the "most_active_others".
    """

    concepts: list[Concept]
    heatmaps: list[Tensor]
    removals: dict[str, Removal]


def find_story(images: Sequence[ImageGraph], nodes: Sequence[Node], edges: Sequence[Edge], places: Places) -> Story:
    """`nodes` and `edges` have been measured."""
    value, groups = fmean(image.value for image in images), group_nodes(nodes, edges, places.shares)
    effects = [value - remove(images, numbers_by_layer(group)).value for group in groups]
    ranked = sorted(zip(effects, groups, strict=True), key=lambda pair: -pair[0])
    concepts, heatmaps = [], []
    for effect, group in ranked:
        place = places.of_group(group)
        concepts.append(Concept([node.id for node in group], name_of(group), place.tokens, place.words, effect))
        heatmaps.append(place.heatmap)
    removals = {}
    if supporting := [node for effect, group in ranked if effect > 0 for node in group]:
        removals["concepts"] = remove(images, numbers_by_layer(supporting))
        drawn, most_active = control_units(images[0], supporting, nodes)
        removals["others"], removals["most_active_others"] = remove(images, drawn), remove(images, most_active)
    return Story(concepts, heatmaps, removals)


def stance(concept: Concept, effect: float) -> Literal["for", "against", "slight"]:
    """Whether a concept is for the target or against it, unless it is slight beside the `effect` of all features."""
    if abs(concept.effect) <= SLIGHT * abs(effect):
        return "slight"
    return "for" if concept.effect > 0 else "against"


def errors_warning(circuit: Mapping[str, Any]) -> str | None:
    """Return what to say first, if the features change the target's value by less than half."""
    value, empty = circuit["value"], circuit["empty_value"]
    if circuit["units"] == "neurons" or abs(value - empty) >= LEAST_FROM_FEATURES * abs(value):
        return None
    return (
        f"These features miss most of this prediction: the error nodes alone, held as they are on this image, give "
        f"{empty:.3g} of its value of {value:.3g}. Before you rely on this circuit, train features on more images, "
        "until they keep the model's answers with all blocks replaced."
    )


def paragraph(circuit: Mapping[str, Any]) -> str:
    """Tell the story of a circuit, from its JSON. Before it is measured, that is only the prediction."""
    sentences, target, is_shared = [], short(circuit["target"]), len(circuit["images"]) > 1
    if (said := circuit["prediction"]) is not None:
        sentences.append(
            f"{'For the first image, the' if is_shared else 'The'} model predicts {_named(said)}, and the "
            f"runner-up is “{short(said.runner_up)}” ({_percent(said.runner_up_probability)})."
        )
    sentences.append(f"The {'mean ' * is_shared}value of “{target}” is {circuit['value']:.3g}.")
    least = _WORTH_NAMING * max((abs(each.effect) for each in circuit["concepts"]), default=0)
    numbered = [(number, each) for number, each in enumerate(circuit["concepts"], 1) if abs(each.effect) >= least]
    supporting = [(number, each) for number, each in numbered if each.effect > 0][:_MOST_NAMED]
    opposing = [(number, each) for number, each in reversed(numbered) if each.effect < 0][:_MOST_NAMED]
    for verb, named in (("drops", supporting), ("rises", opposing)):
        if named:
            sentences.append(f"It {verb} {_listed([_effect(number, each) for number, each in named])}.")
    if is_shared and supporting + opposing:
        sentences.append("The places are those in the first image.")
    if any(each.tokens == "attention sinks" for _, each in supporting + opposing):
        sentences.append(ABOUT_SINKS)
    if removals := circuit["removals"]:
        sentences += _about_removals(removals, circuit["value"], said, is_shared)
    return " ".join(sentences)


def _about_removals(
    removals: Mapping[str, Removal], value: float, said: Prediction | None, is_shared: bool
) -> list[str]:
    ours, drawn, most_active = removals["concepts"], removals["others"], removals["most_active_others"]
    sentences = [
        f"Without all the concepts that raise it ({counted(ours.features, 'node')}), {_outcome(ours, said, is_shared)}."
    ]
    if drawn.features:
        sentences += [
            f"Without {counted(drawn.features, 'other active node')}, drawn at random, "
            f"{_outcome(drawn, said, is_shared)}.",
            f"Without as many of the most active other nodes, {_outcome(most_active, said, is_shared)}.",
        ]
        if value - most_active.value > _COMPARABLE * (value - ours.value) > 0:
            sentences.append("So the concepts are only a part of what this value depends on.")
    return sentences


def _percent(probability: float) -> str:
    return "under 0.1%" if probability < 0.001 else "over 99.9%" if probability > 0.999 else f"{probability:.1%}"


def _named(prediction: Prediction) -> str:
    return f"“{short(prediction.label)}” ({_percent(prediction.probability)})"


def _effect(number: int, concept: Concept) -> str:
    about = ", ".join(filter(None, [concept.name, concept.place]))
    return f"by {abs(concept.effect):.2g} without concept {number} ({about})"


def _listed(parts: Sequence[str]) -> str:
    return ", and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _outcome(removal: Removal, before: Prediction | None, is_shared: bool) -> str:
    value = f"the value is {removal.value:.3g}"
    if removal.prediction is None or before is None:
        return value
    still = "still " * (removal.prediction.label == before.label)
    return f"{value}, and the model {still}predicts {_named(removal.prediction)}{' for the first image' * is_shared}"
