"""One pass over the images: the predictions, and where each cue lies. Cues are learned from a sample."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscope.audits.cue_maps import ARTEFACT, SCENE, Codebook, CueMaps, Layout, Pattern, shown_in, to_mask
from vitscope.audits.subject import guess_subject, name_cues
from vitscope.audits.swaps import Swapper
from vitscope.audits.tokens import TokenReader, Tokens
from vitscope.data.dataset import check_files, sample
from vitscope.data.example import Example
from vitscope.data.listing import some
from vitscope.errors import InputError
from vitscope.metrics.statistics import wilson
from vitscope.models.model import Model
from vitscope.models.passes import collect, collect_several
from vitscope.runs.run import Run
from vitscope.targets.labels import classes_of

LEAST_IMAGES = 20
SAMPLE = 512  # the number of images from whose tokens the cues are learned
LEAST_SHOWN = 3  # the number of images that must show a cue
FAR_UNDER_CHANCE = 0.8  # the share of chance that the 95% interval of the accuracy must reach


@dataclass(frozen=True)
class Survey:
    """What one pass over the images found, with everything that is needed to locate and swap their cues.

    Attributes:
        reader: The audited model, and the source of the tokens.
        examples: The images.
        labelled: Whether they have labels.
        classes: Each image's label, or its prediction if there are no labels.
        predicted: Each image's predicted class.
        confidence: The probability of that class.
        thumbnails: A 3×3 copy of each image, to notice later if it has changed.
        codebook: The regions and marks.
        layout: Where they lie, and which of them form the subject.
        patterns: The pattern of each cue, by its id.
    """

    reader: TokenReader
    examples: Sequence[Example]
    labelled: bool
    classes: Tensor
    predicted: Tensor
    confidence: Tensor
    thumbnails: Tensor
    codebook: Codebook
    layout: Layout
    patterns: dict[str, Pattern]

    @property
    def model(self) -> Model:
        return self.reader.model

    @property
    def correct(self) -> Tensor:
        return self.predicted == self.classes

    def swapper(self, patterns: Iterable[Pattern]) -> Swapper:
        return Swapper(self.layout, list(patterns), self.examples, self.model.preprocess)

    def find(self, ids: str | Iterable[str]) -> set[Pattern]:
        """Look up cues by their ids, given as a list or as one string such as "C3,C7"."""
        words = " ".join([ids] if isinstance(ids, str) else map(str, ids)).replace(",", " ").upper().split()
        for word in words:
            if word not in self.patterns:
                raise InputError(f"This audit has no cue {word!r}. Its cues are C0 to C{len(self.patterns) - 1}.")
        return {self.patterns[word] for word in words}

    def mask(self, example: Example, patterns: Iterable[Pattern]) -> Tensor:
        """Return where these cues lie in any image."""
        pixels = example.read(self.model.preprocess).pixels
        maps = CueMaps.of(*self.codebook.locate(self.reader.tokens(pixels[None])), [example], self.model.preprocess)
        return to_mask(replace(self.layout, maps=maps).cells(patterns)[0], pixels.shape)

    def with_subject(self, run: Run, subject: str, namer: Model) -> tuple["Survey", dict[Pattern, str]]:
        """Let an image-text model find the subject. Return the new survey, and a name for each region and mark."""
        learned = [pattern for pattern in self.patterns.values() if pattern.kind in ("region", "mark")]
        layout, names = name_cues(run, namer, subject, self.layout, learned, self.examples, self.model.preprocess)
        return replace(self, layout=layout), names

    def beside_subject(self) -> set[Pattern]:
        """Return the cues that together cover everything but the subject."""
        return set(common(self.layout, [SCENE, ARTEFACT, *self.layout.pasted])) - self.layout.subject


def common(layout: Layout, patterns: Iterable[Pattern]) -> list[Pattern]:
    """Return the patterns that at least a few images show."""
    return [pattern for pattern in patterns if shown_in(layout.areas([pattern])).sum() >= LEAST_SHOWN]


def read_thumbnails(run: Run, model: Model, examples: Sequence[Example]) -> Tensor:
    """Return each image's colours on a 3×3 grid. This reads every file, so a bad one stops a long run early."""

    def shrink(pixels: Tensor) -> Tensor:
        return (255 * F.adaptive_avg_pool2d(model.preprocess.to_rgb(pixels), 3)).round().short()

    if annotated := [example for example in examples if example.regions or example.clean is not None]:
        check_files(annotated, model.preprocess, masks=True, progress=False, twins=True)
    return collect(run, model, examples, 8, "Checking the files", shrink)


def take_survey(run: Run, reader: TokenReader, examples: Sequence[Example], batch_size: int, seed: int) -> Survey:
    """Predict the images, and find the regions and marks. Those get their ids later, once they are ranked."""
    if len(examples) < LEAST_IMAGES:
        raise InputError(
            f"An audit needs at least {LEAST_IMAGES} images, but there are {len(examples)}. A few hundred are better."
        )
    model, labelled = reader.model, any(example.label is not None for example in examples)
    key: Any = reader.source and reader.source.fingerprint(), seed
    given = classes_of(model, examples) if labelled else None
    if given is not None:
        _check_classes(given, model, "Every image has the label")
    thumbnails = read_thumbnails(run, model, examples)

    def read(pixels: Tensor) -> list[Tensor]:
        outputs, tokens = reader.with_outputs(pixels)
        if not outputs.isfinite().all():
            raise InputError(f"{model.name} returned NaN or infinity in {model.dtype}. Try --dtype float32.")
        confidence, predicted = (outputs if model.link == "identity" else outputs.softmax(1)).max(1)
        return [predicted, confidence, *tokens]

    def locate(predicted: Tensor, confidence: Tensor, *tokens: Tensor) -> list[Tensor]:
        return [predicted, confidence, *codebook.locate(Tokens(*tokens))]

    first = sample(list(range(len(examples))), SAMPLE, seed)
    rest = sorted(set(range(len(examples))) - set(first))
    rows = collect_several(run, model, [examples[i] for i in first], batch_size, "Reading the images", read, key)
    run.say("Finding cues")
    regions = min(max(len(examples) // 12, 10), 24)
    fitted = run.group.broadcast(Codebook.fit(Tokens(*rows[2:]), regions, seed) if run.group.is_main else None)
    assert fitted is not None
    codebook = fitted
    parts = [locate(*chunk) for chunk in zip(*(tensor.split(16) for tensor in rows), strict=True)]
    del rows
    if rest:
        others = [examples[index] for index in rest]
        key = key, codebook.regions.centres.tolist()
        parts.append(collect_several(run, model, others, batch_size, "Locating cues", lambda x: locate(*read(x)), key))
    order = torch.tensor(first + rest).argsort()
    predicted, confidence, region_maps, mark_maps = (torch.cat(tensors)[order] for tensors in zip(*parts, strict=True))

    classes = predicted.clone() if given is None else given
    _check_classes(classes, model, "There are no labels, and the model always predicts")
    _check_class_order(model, classes, predicted)
    if (correct := int((predicted == classes).sum())) < LEAST_IMAGES // 2:
        raise InputError(
            f"{model.name} predicts only {correct} of {len(examples)} images correctly, which is too few to test. "
            "Check its labels and preprocessing, or give more images."
        )
    layout = Layout(CueMaps.of(region_maps, mark_maps, examples, model.preprocess), frozenset(), codebook.pasted)
    learned = common(layout, codebook.patterns)
    patterns = {str(pattern): pattern for pattern in learned}
    layout = guess_subject(layout, learned)
    return Survey(reader, examples, labelled, classes, predicted, confidence, thumbnails, codebook, layout, patterns)


def _check_classes(classes: Tensor, model: Model, cause: str) -> None:
    if len(classes.unique()) < 2:
        label = (model.labels or [])[int(classes[0])]
        raise InputError(f"{cause} {label!r}. Cues are swapped between classes, so add images of another class.")


def _check_class_order(model: Model, classes: Tensor, predicted: Tensor) -> None:
    """Raise if the model is far worse than guessing, or takes most images of two classes for each other."""
    count, correct, names = len(classes), int((predicted == classes).sum()), model.labels or []
    true, said = Counter(classes.tolist()), Counter(predicted.tolist())
    chance = sum(true[index] * said[index] for index in true) / count**2
    pairs = Counter(zip(classes.tolist(), predicted.tolist(), strict=True))
    mostly = {pair for pair, images in pairs.items() if wilson(images, true[pair[0]])[0] > 0.7}
    if wilson(correct, count)[1] < FAR_UNDER_CHANCE * chance:
        cause = f"is right on only {correct} of {count} images, where guessing would get {chance:.0%}"
    elif exchanged := sorted((a, b) for a, b in mostly if a < b and (b, a) in mostly):
        cause = "takes most images of {!r} for {!r}, and the reverse".format(*(names[each] for each in exchanged[0]))
    else:
        return
    raise InputError(
        f"{model.name} {cause}. Is its class order {some(names)}? If not, give the order with --labels. "
        "If it is, audit the model's own predictions with --label-column none."
    )
