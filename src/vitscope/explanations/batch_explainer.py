"""`BatchExplainer`: writes a picture, arrays and a JSON entry for each of many images, in constant memory."""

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
from vitscope.data.image_keys import quick_stamp
from vitscope.data.outputs import index_path, picture_key, picture_paths, remove_twins
from vitscope.drawing.heatmaps import save_picture
from vitscope.errors import InputError
from vitscope.explanations.config import GalleryConfig
from vitscope.explanations.explaining import PRESENTERS, Batch, Grid, explain_batch, targets_by_reader
from vitscope.explanations.explanation import save_arrays
from vitscope.explanations.gallery import Gallery, Picture, Skipped, index_page
from vitscope.metrics.predictions import KEPT, Grader, Outcome
from vitscope.models.model import Model
from vitscope.runs.files import make_folder, write_text
from vitscope.runs.keys import digest
from vitscope.runs.progress import say
from vitscope.runs.run import Run
from vitscope.runs.saving import saving
from vitscope.runs.workers import in_workers
from vitscope.sparse.dictionary import Dictionary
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

    def key(self, drawn: bool) -> str | None:
        """The key of its entry in the journal. `drawn` is False for an image that was left out.

        An image without a quick stamp must be fetched for its key, which is worth it only if it has a picture.
        """
        name, picture = self.example.name, self.picture if drawn else None
        if stamp := quick_stamp(self.example):
            return picture_key(digest(name, stamp), None, picture)
        return picture_key(name, self.example.source, picture) if drawn else None


class ExplainedJob(NamedTuple):
    job: Job
    grid: Grid
    outcome: Outcome


class BatchExplainer:
    """Writes one picture for each image, and an index page. An image that cannot be read is named and skipped.

    Args:
        model: The model to explain.
        examples: The images, from `data.dataset.gather`.
        targets: Each picture has a row for each of these.
        methods: Each picture has a column for each of these.
        features: The features or the transcoder that targets such as "L6#123" refer to.
        config: The other options.
    """

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example],
        targets: Sequence[TargetLike],
        methods: Sequence[MethodLike],
        features: Dictionary[Any] | None,
        config: GalleryConfig,
    ) -> None:
        self.model, self.examples, self.targets, self.features = model, examples, targets, features
        self.single = len(examples) == 1
        self.config = replace(config, check=self.single) if config.check is None else config
        self.presenter = PRESENTERS[model.output_kind]
        self._grader = Grader(model, examples)
        if config.only is not None:
            self._grader.check_filter(config.only)
        self._rows = targets_by_reader(model, targets, features, config.question)
        self._columns = {
            reader: [choose_method(reader, method, config.layer) for method in methods] for reader in self._rows
        }

    def write(self, out: Path, progress: bool, shared: bool) -> Gallery:
        """Write all files. `out` is a folder, or for a single image the path of its picture."""
        has_page = self.presenter.has_page or self.model.call.frames
        if has_page and out.suffix.lower() == ".html":
            out = out.with_suffix(".png")  # the page is written beside the picture
        pictures = picture_paths([(example.name, example.source) for example in self.examples], out)
        folder = make_folder(pictures[0].parent)

        # A single image has nothing to resume and takes no lock, so several commands can draw into one folder at once.
        locked, key = (None, "explain") if self.single else (folder, f"explain-{self._key()}")
        with Run(locked, key, progress, self.model.device, shared) as run:
            pictures = run.group.broadcast(pictures)
            entries = self._entries(run, pictures)
            gallery = Gallery(
                model=self.model.name,
                preprocess=str(self.model.preprocess),
                written=[Picture(**entry) for entry in entries if "picture" in entry],
                skipped=[Skipped(**entry) for entry in entries if "error" in entry],
                left_out=entries.count(LEFT_OUT),
                index=None if self.single else run.group.broadcast(str(index_path(pictures))),
            )
            if gallery.index and run.group.is_main:
                write_text(Path(gallery.index), index_page(gallery))
        return gallery

    def _key(self) -> str:
        """Changes with everything that the entries depend on, except the content of the images."""
        methods = [[method.name for method in methods] for methods in self._columns.values()]
        options = replace(self.config, batch_size=1, limit=None)  # a run may resume with another batch size
        features = None if self.features is None else self.features.key
        examples = [(example.name, example.label) for example in self.examples]
        return digest(self.model.fingerprint(), list(self._rows.values()), methods, options, features, examples)

    def _entries(self, run: Run, pictures: Sequence[Path]) -> list[Entry]:
        """An entry for each example. The run's processes share the work, and each process gets all entries."""
        jobs = run.group.share([Job(*pair) for pair in zip(self.examples, pictures, strict=True)])
        journal = run.journal(pictures)
        keys = ((job, key) for job in jobs for key in (job.key(drawn=True), job.key(drawn=False)) if key)
        entries = {job: journal[key] for job, key in keys if key in journal}
        if entries:
            run.say(f"Resumed after {len(entries)} images.")
        if self._grader.unknown:
            label, name = next(iter(self._grader.unknown)), self.model.name
            run.say(f"The label {label!r} is not a class of {name}, so its images are not marked correct or wrong.")
        rest = [job for job in jobs if job not in entries]
        bar_within = self.single and self.presenter.shows_progress
        with nullcontext(lambda _: None) if bar_within else run.bar("Explaining", len(rest)) as advance:

            def finish(job: Job, entry: Entry) -> None:
                entries[job] = entry
                if "error" not in entry and (key := job.key(drawn=entry != LEFT_OUT)):
                    journal.put(key, entry)
                advance(1)

            viewed = self._viewed(rest, finish)
            kept = viewed if self.config.only is None else self._kept(viewed, finish)
            explained = self._explained(kept, run.progress, run.progress and bar_within)
            for (job, _, _), writing in in_workers(self._write, explained, self.config.batch_size, promptly=True):
                finish(job, writing.result())
        return run.group.unshare([entries[job] for job in jobs])

    def _explained(self, viewed: Iterable[tuple[Job, View]], announces: bool, progress: bool) -> Iterator[ExplainedJob]:
        for batch in passes(viewed, self.config.batch_size):
            if announces:
                self.model.announce()
            jobs, views = zip(*batch, strict=True)
            grids, outputs = self._explain(views, progress)
            if outputs is None and self._grader.has_classes:
                outputs = self._predict(views)
            for i, (job, grid) in enumerate(zip(jobs, grids, strict=True)):
                yield ExplainedJob(job, grid, self._grader(job.example, None if outputs is None else outputs[i]))

    def _viewed(self, jobs: Sequence[Job], finish: Callable[[Job, Entry], None]) -> Iterator[tuple[Job, View]]:
        """Read the images. One of several is skipped if it is unreadable, or if its answer lacks a target."""
        reads = readers((job.example for job in jobs), self.model.preprocess, self.config.batch_size, photos=True)
        for job, read in zip(jobs, reads, strict=True):
            try:
                image = read()
                with nullcontext() if self.single else naming(job.example):
                    view = viewer_of(self.model).view(image, self.config.question)
                    for target in self._rows.get(self.model, {}).values():
                        view.locate(target)
            except InputError as error:
                if self.single:
                    raise
                say(f"Skipped: {error}")
                finish(job, {"image": job.example.name, "error": str(error)})
            else:
                yield job, view

    def _kept(
        self, viewed: Iterable[tuple[Job, View]], finish: Callable[[Job, Entry], None]
    ) -> Iterator[tuple[Job, View]]:
        """Keep only the correct predictions, or only the wrong ones."""
        for batch in passes(viewed, self.config.batch_size):
            for (job, view), outputs in zip(batch, self._predict([view for _, view in batch]), strict=True):
                if self._grader(job.example, outputs).correct == KEPT[str(self.config.only)]:
                    yield job, view
                else:
                    finish(job, LEFT_OUT)

    def _predict(self, views: Sequence[View]) -> Tensor:
        return self.model.predict(torch.stack([view.pixels for view in views]), self.config.batch_size)

    def _explain(self, model_views: Sequence[View], progress: bool) -> tuple[Sequence[Grid], Tensor | None]:
        """Each image's grid of explanations, and the model's own outputs if any target needed them."""
        grids: list[list[list[Any]]] = [[[] for _ in self.targets] for _ in model_views]
        outputs = None
        for reader, targets in self._rows.items():
            views = [
                view if reader is self.model else viewer_of(reader).view(view.image, self.config.question)
                for view in model_views
            ]
            cells = [((i, row), view) for row in targets for i, view in enumerate(views)]
            at_once = len(cells) if all(method.shares_pass for method in self._columns[reader]) else len(views)
            for items in passes(cells, at_once):
                located = Targets(view.locate(targets[row]) for (_, row), view in items)
                batch = Batch([view for _, view in items], located)
                for method in self._columns[reader]:
                    explained = explain_batch(batch, method, self.config, progress)
                    for ((i, row), _), explanation in zip(items, explained.explanations, strict=True):
                        grids[i][row].append(explanation)
                    if reader is self.model and outputs is None:
                        outputs = explained.outputs
        return grids, outputs

    def _write(self, explained: ExplainedJob) -> Entry:
        """Write one image's files, and return its entry. This runs in a worker."""
        job, grid, outcome = explained
        figure, explanations, page = self.presenter.draw(grid, outcome.caption)
        existed = job.picture.exists()
        extra_files = {}
        with saving():
            save_picture(figure, job.picture, job.example.name, job.example.source)
            if self.config.save_raw:
                extra_files["arrays"] = save_arrays(explanations, job.picture.with_suffix(".npz"))
            if page is not None:
                extra_files["page"] = job.picture.with_suffix(".html")
                write_text(extra_files["page"], page)
        if existed:
            remove_twins(job.picture, keep=extra_files.values())
        return {
            "image": job.example.name,
            "picture": str(job.picture),
            "arrays": None,
            **outcome._asdict(),
            "explanations": [dict(explanation) for explanation in explanations],
            **{kind: str(path) for kind, path in extra_files.items()},
        }
