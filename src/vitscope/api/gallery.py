"""`explain_to_folder`: a picture for each of many images, with flat memory."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitscope.api.answer import explain_answer, save_answers
from vitscope.api.explain import explain_batch, method_for
from vitscope.api.explanation import Explanation, save_arrays, save_grid
from vitscope.api.features import FeaturesLike, load_dictionary
from vitscope.api.load import ModelLike, announce, load
from vitscope.api.targets import resolve_each
from vitscope.attribution.registry import MethodLike
from vitscope.data.dataset import batches, read_data, sample
from vitscope.data.example import Example, Input
from vitscope.data.files import make_folder
from vitscope.data.outputs import picture_paths
from vitscope.errors import InputError
from vitscope.models.language.model import Question
from vitscope.models.targets import Target, TargetLike, Targets
from vitscope.progress import progress_bar, say

NO_QUESTION = Question()


@dataclass
class Gallery:
    written: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)


def gather(sources: Sequence[str | Path], limit: int | None = None, seed: int = 0) -> list[Example]:
    """The images in any mix of files, URLs and DATA. Among several, a missing file is left to be skipped."""
    examples = []
    for source in sources:
        missing = len(sources) > 1 and not os.path.exists(source)
        examples += [Example(str(source), source)] if missing else read_data(source)
    return sample(examples, limit, seed)


def explain_to_folder(
    model: ModelLike,
    examples: Sequence[Example],
    out: str | os.PathLike[str],
    targets: Sequence[TargetLike] = (None,),
    methods: Sequence[MethodLike] = (None,),
    *,
    layer: int | None = None,
    save_raw: bool = False,
    batch_size: int = 8,
    seed: int = 0,
    progress: bool = True,
    question: Question = NO_QUESTION,
    features: FeaturesLike | None = None,
) -> Gallery:
    """Write one PNG for each image, with a row for each target and a column for each method.

    An image that cannot be read is named and skipped. For a single image, `out` may be the picture's own path.
    A vision-language model is asked the `question`, and gets an HTML page beside each picture.
    """
    model = load(model)
    features = None if features is None else load_dictionary(features)
    asks = question.is_for(model)
    rows = [(model, Target())] if asks else resolve_each(model, targets, features)
    chosen = [[method_for(reader, method, layer) for method in methods] for reader, _ in rows]
    page = asks and Path(out).suffix.lower() == ".html"
    pictures = picture_paths(
        [(e.name, e.source) for e in examples], Path(out).with_suffix(".png") if page else Path(out)
    )
    make_folder(pictures[0].parent)
    gallery = Gallery()

    with progress_bar("Explaining", len(examples), progress and (len(examples) > 1 or not asks)) as advance:

        def skip(example: Example, error: InputError, message: str) -> None:
            if len(examples) == 1:
                raise error
            gallery.skipped.append({"image": example.name, "error": str(error)})
            say(f"Skipped: {message}")
            advance(1)

        def readable() -> Iterator[tuple[int, Input]]:
            for position, example in enumerate(examples):
                try:
                    yield position, example.read(model.preprocess)
                except InputError as error:
                    skip(example, error, str(error))

        def record(position: int, explanations: Sequence[Explanation], **more: str) -> None:
            picture = pictures[position]
            arrays = str(save_arrays(explanations, picture.with_suffix(".npz"))) if save_raw else None
            entry = {"image": examples[position].name, "picture": str(picture), **more, "arrays": arrays}
            gallery.written.append(entry | {"explanations": [explanation.summary() for explanation in explanations]})
            advance(1)

        for batch in batches(readable(), 1 if asks else batch_size):
            if progress:
                announce(model)
            if asks:
                ((position, seen),) = batch
                try:
                    dialogue, alone = question.put(model, seen), progress and len(examples) == 1
                    answers = [e for method in chosen[0] for e in explain_answer(dialogue, targets, method, alone)]
                except InputError as error:  # as when this photo's answer lacks the target
                    skip(examples[position], error, f"{examples[position].name}: {error}")
                    continue
                save_answers(answers, pictures[position])
                record(position, answers, page=str(save_answers(answers, pictures[position].with_suffix(".html"))))
                continue
            positions, inputs = zip(*batch, strict=True)
            results = [
                [
                    explain_batch(reader, inputs, Targets([target] * len(batch)), method, layer, seed, batch_size)
                    for method in own
                ]
                for (reader, target), own in zip(rows, chosen, strict=True)
            ]
            for i, position in enumerate(positions):
                grid = [[explanations[i] for explanations in row] for row in results]
                save_grid(grid, pictures[position])
                record(position, [explanation for row in grid for explanation in row])
    return gallery
