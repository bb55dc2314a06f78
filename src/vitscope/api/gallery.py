"""`explain_to_folder`: a picture for each of many images, with flat memory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitscope.api.answer import explain_answer, save_answers
from vitscope.api.explain import explain_batch, method_for
from vitscope.api.explanation import Explanation, save_arrays, save_grid
from vitscope.api.features import FeaturesLike, load_dictionary
from vitscope.api.load import ModelLike, announce, load
from vitscope.api.passes import model_digest
from vitscope.api.targets import resolve_each
from vitscope.attribution.registry import MethodLike
from vitscope.data.dataset import batches, read_data, sample
from vitscope.data.example import Example, Input
from vitscope.data.files import make_folder
from vitscope.data.journal import Journal, digest
from vitscope.data.locks import claimed
from vitscope.data.outputs import picture_key, picture_paths
from vitscope.errors import InputError
from vitscope.models.language.model import Question
from vitscope.models.targets import Target, TargetLike, Targets
from vitscope.progress import progress_bar, say
from vitscope.team import joined_if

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
    shared: bool = False,
) -> Gallery:
    """Write one PNG for each image, with a row for each target and a column for each method.

    An image that cannot be read is named and skipped. For a single image, `out` may be the picture's own path.
    A vision-language model is asked the `question`, and gets an HTML page beside each picture.
    A run that is stopped resumes. With `shared`, the processes of torchrun share the images.
    """
    model = load(model)
    features = None if features is None else load_dictionary(features)
    asks, alone = question.is_for(model), len(examples) == 1
    rows = [(model, Target())] if asks else resolve_each(model, targets, features)
    chosen = [[method_for(reader, method, layer) for method in methods] for reader, _ in rows]
    page = asks and Path(out).suffix.lower() == ".html"
    named = [(example.name, example.source) for example in examples]
    kinds = [[method.name for method in own] for own in chosen]
    settings = digest(model_digest(model), targets, kinds, layer, save_raw, seed, question, features and features.key)

    def draw(batch: list[tuple[int, Input]]) -> Iterator[tuple[list[Explanation], dict[str, str]]]:
        if asks:
            ((position, seen),) = batch
            dialogue = question.put(model, seen)
            answers = [e for method in chosen[0] for e in explain_answer(dialogue, targets, method, progress and alone)]
            save_answers(answers, pictures[position])
            yield list(answers), {"page": str(save_answers(answers, pictures[position].with_suffix(".html")))}
            return
        positions, inputs = zip(*batch, strict=True)
        results = [
            [explain_batch(reader, inputs, Targets([target] * len(batch)), m, layer, seed, batch_size) for m in own]
            for (reader, target), own in zip(rows, chosen, strict=True)
        ]
        for i, position in enumerate(positions):
            grid = [[explanations[i] for explanations in row] for row in results]
            save_grid(grid, pictures[position])
            yield [explanation for row in grid for explanation in row], {}

    with joined_if(shared, model.device) as team, ExitStack() as stack:
        pictures = team.agree(picture_paths(named, Path(out).with_suffix(".png") if page else Path(out)))
        folder, progress = make_folder(pictures[0].parent), progress and team.leads
        if team.leads and not alone:
            stack.enter_context(claimed(folder))
        journal = Journal(None if alone else folder / f".progress-{digest(settings, pictures)}.jsonl")
        own = team.share(range(len(examples)))
        entries = {p: journal[key] for p in own if (key := picture_key(*named[p], pictures[p])) and key in journal}
        if entries and progress:
            say(f"Resumed after {len(entries)} images.")
        with progress_bar("Explaining", len(own) - len(entries), progress and not (alone and asks)) as advance:

            def skip(position: int, error: InputError, prefix: str = "") -> None:
                if alone:
                    raise error
                entries[position] = {"image": examples[position].name, "error": str(error)}
                say(f"Skipped: {prefix}{error}")
                advance(1)

            def readable() -> Iterator[tuple[int, Input]]:
                for position in [position for position in own if position not in entries]:
                    try:
                        yield position, examples[position].read(model.preprocess)
                    except InputError as error:
                        skip(position, error)

            for batch in batches(readable(), 1 if asks else batch_size):
                if progress:
                    announce(model)
                try:
                    for (position, _), (explanations, more) in zip(batch, draw(batch), strict=True):
                        example, picture = examples[position], pictures[position]
                        arrays = str(save_arrays(explanations, picture.with_suffix(".npz"))) if save_raw else None
                        entries[position] = {"image": example.name, "picture": str(picture), **more, "arrays": arrays}
                        entries[position]["explanations"] = [explanation.summary() for explanation in explanations]
                        journal.put(picture_key(*named[position], picture) or "", entries[position])
                        advance(1)
                except InputError as error:
                    if not asks:
                        raise
                    skip(batch[0][0], error, f"{examples[batch[0][0]].name}: ")  # as when its answer lacks the target
        everything = team.unshare([entries[position] for position in own])
    journal.remove()
    return Gallery([own for own in everything if "error" not in own], [own for own in everything if "error" in own])
