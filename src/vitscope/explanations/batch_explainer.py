"""`BatchExplainer`: a picture for each of many images, with its arrays and its JSON entry. Memory stays flat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscope.attribution.registry import MethodLike, choose_method
from vitscope.data.dataset import readers
from vitscope.data.example import Example
from vitscope.data.outputs import picture_key, remove_twins
from vitscope.drawing.heatmaps import save_picture
from vitscope.errors import InputError
from vitscope.explanations.explaining import PRESENTERS, Batch, Grid, Settings, explain_batch, readers_of
from vitscope.explanations.explanation import save_arrays
from vitscope.metrics.predictions import KEPT, Grader, Outcome
from vitscope.models.model import Model
from vitscope.runs.files import write_text
from vitscope.runs.keys import digest
from vitscope.runs.progress import say
from vitscope.runs.run import Run
from vitscope.runs.workers import in_workers
from vitscope.targets.resolving import TargetLike, Targets
from vitscope.targets.viewers import viewer_of
from vitscope.targets.views import View, naming, passes

LEFT_OUT = {"left_out": True}
Entry = dict[str, Any]  # the JSON of a `Picture`, of a `Skipped`, or `LEFT_OUT`


@dataclass(frozen=True, eq=False)
class Job:
    """An image, and where its picture goes."""

    example: Example
    picture: Path

    def key(self, drawn: bool) -> str:
        """What its entry is remembered by, with a picture or without one."""
        return picture_key(self.example.name, self.example.source, self.picture if drawn else None) or ""


class Explained(NamedTuple):
    job: Job
    grid: Grid
    outcome: Outcome


@dataclass
class BatchExplainer:
    """Each picture has a row for each target and a column for each method. See `explain_to_folder` for the fields."""

    model: Model
    examples: Sequence[Example]
    targets: Sequence[TargetLike]
    methods: Sequence[MethodLike]
    settings: Settings
    save_raw: bool
    only: str | None

    def __post_init__(self) -> None:
        self.alone = len(self.examples) == 1
        self.presenter = PRESENTERS[self.model.output_kind]
        self._grader = Grader(self.model, self.examples)
        if self.only is not None:
            self._grader.check_filter(self.only)
        self._rows = readers_of(self.model, self.targets, self.settings)
        self._columns = {
            reader: [choose_method(reader, method, self.settings.layer) for method in self.methods]
            for reader in self._rows
        }

    def key(self) -> str:
        """Changes with anything that the entries depend on, but for the images' content."""
        names = [[method.name for method in methods] for methods in self._columns.values()]
        features = self.settings.features and self.settings.features.key
        settings = replace(self.settings, features=None, batch_size=0), features, self.save_raw, self.only
        examples = [(example.name, example.label) for example in self.examples]
        return digest(self.model.fingerprint(), list(self._rows.values()), names, settings, examples)

    def paint_all(self, run: Run, pictures: Sequence[Path]) -> list[Entry]:
        """An entry for each example. The run's processes share them, and each gets all entries."""
        jobs = run.group.share([Job(*pair) for pair in zip(self.examples, pictures, strict=True)])
        journal = run.journal(pictures)
        entries = {job: journal[key] for job in jobs for key in (job.key(True), job.key(False)) if key in journal}
        if entries:
            run.say(f"Resumed after {len(entries)} images.")
        if self._grader.unknown:
            label, name = next(iter(self._grader.unknown)), self.model.name
            run.say(f"The label {label!r} is not a class of {name}, so its images are not marked right or wrong.")
        rest = [job for job in jobs if job not in entries]
        bar_within = self.alone and self.presenter.shows_progress
        with nullcontext(lambda _: None) if bar_within else run.bar("Explaining", len(rest)) as advance:

            def finish(job: Job, entry: Entry) -> None:
                entries[job] = entry
                if "error" not in entry:
                    journal.put(job.key(drawn=entry != LEFT_OUT), entry)
                advance(1)

            viewed = self._viewed(rest, finish)
            kept = viewed if self.only is None else self._kept(viewed, finish)
            explained = self._explained(kept, run.progress, run.progress and bar_within)
            for (job, _, _), writing in in_workers(self._write, explained, self.settings.batch_size, promptly=True):
                finish(job, writing.result())
        return run.group.unshare([entries[job] for job in jobs])

    def _explained(self, viewed: Iterable[tuple[Job, View]], announces: bool, progress: bool) -> Iterator[Explained]:
        for batch in passes(viewed, self.settings.batch_size):
            if announces:
                self.model.announce()
            jobs, views = zip(*batch, strict=True)
            grids, outputs = self._explain(views, progress)
            if outputs is None and self._grader.has_classes:
                outputs = self._predict(views)
            for i, (job, grid) in enumerate(zip(jobs, grids, strict=True)):
                yield Explained(job, grid, self._grader(job.example, None if outputs is None else outputs[i]))

    def _viewed(self, jobs: Sequence[Job], finish: Callable[[Job, Entry], None]) -> Iterator[tuple[Job, View]]:
        """Among several images, one is skipped if it cannot be read, or if the answer about it lacks a target."""
        reads = readers((job.example for job in jobs), self.model.preprocess, self.settings.batch_size)
        for job, read in zip(jobs, reads, strict=True):
            try:
                image = read()
                with nullcontext() if self.alone else naming(job.example):
                    view = viewer_of(self.model).view(image, self.settings.question)
                    for target in self._rows.get(self.model, {}).values():
                        view.locate(target)
            except InputError as error:
                if self.alone:
                    raise
                say(f"Skipped: {error}")
                finish(job, {"image": job.example.name, "error": str(error)})
            else:
                yield job, view

    def _kept(
        self, viewed: Iterable[tuple[Job, View]], finish: Callable[[Job, Entry], None]
    ) -> Iterator[tuple[Job, View]]:
        for batch in passes(viewed, self.settings.batch_size):
            for (job, view), outputs in zip(batch, self._predict([view for _, view in batch]), strict=True):
                if self._grader(job.example, outputs).correct == KEPT[str(self.only)]:
                    yield job, view
                else:
                    finish(job, LEFT_OUT)

    def _predict(self, views: Sequence[View]) -> Tensor:
        return self.model.predict(torch.stack([view.pixels for view in views]), self.settings.batch_size)

    def _explain(self, model_views: Sequence[View], progress: bool) -> tuple[Sequence[Grid], Tensor | None]:
        """Each image's grid, and the model's outputs if a target was read from them."""
        grids: list[list[list[Any]]] = [[[] for _ in self.targets] for _ in model_views]
        outputs = None
        for reader, targets in self._rows.items():
            views = [
                view if reader is self.model else viewer_of(reader).view(view.image, self.settings.question)
                for view in model_views
            ]
            checkers = self.settings.checkers(views)
            cells = [((i, row), view) for row in targets for i, view in enumerate(views)]
            at_once = len(cells) if all(method.shares_pass for method in self._columns[reader]) else len(views)
            for items in passes(cells, at_once):
                located = Targets(view.locate(targets[row]) for (_, row), view in items)
                batch = Batch([view for _, view in items], located, checkers)
                for method in self._columns[reader]:
                    explained = explain_batch(batch, method, self.settings, progress)
                    for ((i, row), _), explanation in zip(items, explained.explanations, strict=True):
                        grids[i][row].append(explanation)
                    if reader is self.model and outputs is None:
                        outputs = explained.outputs
        return grids, outputs

    def _write(self, explained: Explained) -> Entry:
        """An image's files and its entry. It runs in a worker."""
        job, grid, outcome = explained
        figure, explanations, page = self.presenter.draw(grid, outcome.caption)
        replaces = job.picture.exists()
        save_picture(figure, job.picture, job.example.name, job.example.source)
        twins = {}
        if self.save_raw:
            twins["arrays"] = save_arrays(explanations, job.picture.with_suffix(".npz"))
        if page is not None:
            twins["page"] = job.picture.with_suffix(".html")
            write_text(twins["page"], page)
        if replaces:
            remove_twins(job.picture, keep=twins.values())
        return {
            "image": job.example.name,
            "picture": str(job.picture),
            "arrays": None,
            **outcome._asdict(),
            "explanations": [explanation.summary() for explanation in explanations],
            **{kind: str(path) for kind, path in twins.items()},
        }
