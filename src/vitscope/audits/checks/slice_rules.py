"""The rules that may pick out a weak slice. None of them sees which test images the model gets wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.checks.facts import Bins, Fact
from vitscope.audits.checks.image_sets import ImageSet
from vitscope.audits.cue_maps import SCENE, Pattern, typical_area
from vitscope.audits.cues import Cue
from vitscope.audits.regions import spherical_k_means
from vitscope.audits.survey import Survey
from vitscope.audits.telltale import predicts_class, suggested_for_others
from vitscope.drawing.pages import short_path

SliceKind = Literal["cue", "property", "embedding", "class"]

MOST_CUES = 6
TAIL = 0.2  # the share of the audited images that counts as low in a number, and as high
SAMPLE = 5000  # the number of audited images from which a rule is learned
IMAGES_IN_A_CLUSTER, MOST_CLUSTERS = 50, 24
UNFAMILIAR = 0.05  # the share of the audited images that lie as far from their nearest cluster


@dataclass(frozen=True, eq=False)
class Rule:
    """A way to pick out test images.

    Attributes:
        words: They follow "images", as in "that are darker".
        holds: Whether it picks each test image.
        cue: The id of the cue that it is about, if any.
    """

    words: str
    holds: np.ndarray
    cue: str | None = None


class Presence(NamedTuple):
    """Whether each image has a cue. To have the background is to have one that suggests the image's own class."""

    cue: Cue
    audited: np.ndarray
    test: np.ndarray


def presences(survey: Survey, cues: Sequence[Cue], audited: ImageSet, test: ImageSet) -> list[Presence]:
    """Return the background if it predicts the class, and the first few other cues outside the subject that do."""
    found = []
    for cue in cues:
        pattern = survey.patterns[cue.id]
        if pattern == SCENE:
            found += _background(survey, cue, audited, test)
        elif cue.goes_with and not cue.part_of_subject and _can_be_located(survey, pattern):
            least = typical_area(audited.layout.areas([pattern])) / 4
            found.append(Presence(cue, audited.layout.shows(pattern), test.layout.areas([pattern]) > least))
    return sorted(found, key=lambda each: each.cue.kind == "region")[:MOST_CUES]


def _can_be_located(survey: Survey, pattern: Pattern) -> bool:
    """A user's masks and clean versions may exist only for the audited images."""
    is_placed = pattern.kind == "given" and not survey.codebook.given[pattern.number].is_learned
    return pattern.kind != "artefact" and not is_placed


def _background(survey: Survey, cue: Cue, audited: ImageSet, test: ImageSet) -> list[Presence]:
    assert survey.background_classes is not None
    distinct, classes = survey.distinct, survey.classes
    if not predicts_class(survey.background_classes[distinct], classes[distinct]):
        return []
    fitted = np.random.default_rng(0).permutation(np.flatnonzero(distinct))[:SAMPLE]
    suggested = suggested_for_others(
        audited.descriptors.backgrounds[fitted], classes[fitted], test.descriptors.backgrounds
    )
    return [Presence(cue, (survey.background_classes == classes).numpy(), suggested.numpy() == test.classes)]


def cue_rules(present: Sequence[Presence]) -> Iterator[Rule]:
    for cue, _, shows in present:
        if cue.kind == "scene":
            yield Rule("whose background is typical of another class", ~shows, cue.id)
        else:
            yield Rule(f"that show {cue.description}", shows, cue.id)
            yield Rule(f"that lack {cue.description}", ~shows, cue.id)


def property_rules(audited: ImageSet, test: ImageSet) -> Iterator[Rule]:
    """The test images may have other values than the audited ones, or other columns. Those say nothing of mistakes."""
    for name, fact in test.facts.items():
        for words, holds in _parts(audited.facts.get(name, fact), fact):
            yield Rule(f"whose {name} is {words}", holds)


def _parts(known: Fact, fact: Fact) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each common value, and the low and the high numbers."""
    texts = np.array(fact.texts)
    for value in dict.fromkeys([*Bins.fit(known).common, *Bins.fit(fact).common]):
        yield short_path(value), texts == value
    if known.numbers is not None and fact.numbers is not None:
        order = known.numbers.argsort()[: np.isfinite(known.numbers).sum()]
        low, high = order[int(TAIL * len(order))], order[-1 - int(TAIL * len(order))]
        yield f"under {known.texts[low]}", fact.numbers < known.numbers[low]
        yield f"over {known.texts[high]}", fact.numbers > known.numbers[high]


def embedding_rules(audited: ImageSet, test: ImageSet) -> Iterator[Rule]:
    """The clusters come from half of the sampled images, so that the other half shows how far new images lie."""
    generator, known = torch.Generator().manual_seed(0), audited.descriptors.embeddings
    sampled = directions(known[torch.randperm(len(known), generator=generator)[:SAMPLE]], known)
    count = min(max(len(sampled) // IMAGES_IN_A_CLUSTER, 2), MOST_CLUSTERS)
    centres = spherical_k_means(sampled[::2], count, generator)
    usual = (sampled[1::2] @ centres.T).amax(1).quantile(UNFAMILIAR)
    similarity, nearest = (directions(test.descriptors.embeddings, known) @ centres.T).max(1)
    yield Rule("that are unlike the audited ones", (similarity < usual).numpy())
    for cluster in range(count):
        yield Rule(f"in cluster {cluster + 1} of similar images", (nearest == cluster).numpy())


def directions(embeddings: Tensor, known: Tensor) -> Tensor:
    """Return unit vectors, after standardising each entry as in the `known` embeddings."""
    deviation, mean = torch.std_mean(known[:: len(known) // SAMPLE + 1].float(), dim=0)
    return F.normalize((embeddings.float() - mean) / deviation.clamp_min(1e-3))
