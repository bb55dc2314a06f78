"""`Workbench`: the state that all requests share. Each browser tab keeps its own view in its URL."""

import os
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from vitscope.api.audit import load_audit
from vitscope.api.audit_data import source_path, with_columns_of
from vitscope.api.audit_models import load_audited
from vitscope.api.dictionaries import FeaturesLike, load_dictionary, model_for
from vitscope.api.models import ModelLike, load
from vitscope.api.outliner import Outliner
from vitscope.app.config import ServeConfig
from vitscope.app.drawings import Drawings
from vitscope.app.images import Images
from vitscope.app.jobs import JobQueue, Reply
from vitscope.app.memory import Memory, Saved
from vitscope.app.predictions import ImageList, Predictions
from vitscope.app.work import Work
from vitscope.audits.audit_page import audit_key
from vitscope.audits.audit_result import Audit
from vitscope.audits.stored_repair import repaired_model
from vitscope.circuits.edits import read_edit
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.data.image_keys import images_stamp, quick_stamp
from vitscope.data.images import SAMPLE
from vitscope.data.source import Data
from vitscope.data.synsets import short
from vitscope.drawing.commands import model_flags
from vitscope.drawing.pages import short_path
from vitscope.errors import InputError
from vitscope.explanations.explanation import Explanation
from vitscope.features.atlas import label_in_words
from vitscope.models.model import Model
from vitscope.models.recipes import model_key
from vitscope.runs.keys import digest, stamp
from vitscope.runs.shell import command_line
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.examples import TopExamples

MAIN = "0"  # the key of the model that the server was started with
AUDITED = "audited"  # starts the key of an audit's model, if that is another one
SAMPLE_PHOTOS = SAMPLE.parent


@dataclass(frozen=True)
class NoQuestion:
    """The body of a request that has no parameters."""


@dataclass
class Workbench:
    """What `vitscope.serve` was given, what has been saved, and caches.

    Attributes:
        given_models: The models that the server was started with, by key.
        saved_models: Those of the saved edits and repairs, by the names of their folders.
        data: The data set to browse and to audit.
        browsed: Its images, or a sample of `limit` of them.
        audits: The audits that have been opened, by name.
        given_audit: The name of the one that the server was started with, if any.
        given_folder: Its folder, unless it was passed as an object.
        explanations: The latest few explanations.
        examples: By layer, the features' top examples that were found in the data.
        findings: What the Repair view shows of each audit, by its name.
        lists: The lists under Images other than that of the data.
    """

    given_models: dict[str, Model]
    data: Data
    browsed: Sequence[Example]
    limit: int | None
    out: Path
    seed: int
    features: Dictionary | None
    test: DataLike | None
    saved_models: dict[str, Model] = field(default_factory=dict)
    audits: dict[str, Audit] = field(default_factory=dict)
    given_audit: str | None = None
    given_folder: Path | None = None
    explanations: OrderedDict[Any, Explanation] = field(default_factory=OrderedDict)
    examples: dict[int, TopExamples] = field(default_factory=dict)
    findings: dict[str, Reply] = field(default_factory=dict)
    lists: dict[str, ImageList] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.can_audit = self.has_data and self._is_auditable()
        others = [lambda: self.to_audit if self.can_audit else [], lambda: self.test_images, self._of_given_audit]
        self.images = Images(self.browsed, others, self.out, self.given_models[MAIN].preprocess)
        self.predictions = Predictions(self.given_models[MAIN], self.images, self.browsed)
        self.queue = JobQueue()
        self.work, self.memory = Work(self.queue), Memory(self.out)
        self.drawings = Drawings(self.out, self.data_key)

    @classmethod
    def open(
        cls,
        models: Sequence[ModelLike],
        data: DataLike | None,
        out: str | os.PathLike[str],
        features: FeaturesLike | None,
        audit: Audit | str | os.PathLike[str] | None,
        test: DataLike | None,
        config: ServeConfig,
        progress: bool,
    ) -> "Workbench":
        """Load what `vitscope.serve` was given, and what `out` holds. The first of `models` is the main one."""
        if test is not None and audit is None:
            if data is None:
                raise InputError("--test is for an audit and its repair. Give the images to audit too, or --audit.")
            test = with_columns_of(test, data)
        folder = Path(os.path.abspath(os.path.expanduser(out)))
        source = Data.of(SAMPLE_PHOTOS if data is None else data)
        examples = read_data(source, config.limit, config.seed, progress=progress)
        dictionary = None if features is None else load_dictionary(features)
        main = load(models[0]) if dictionary is None else model_for(dictionary, models[0])
        by_key = _by_key(main, [load(other) for other in models[1:]])
        for each in by_key.values():
            if each.call.frames:
                raise InputError(f"{each.name} takes volumes or video, which serve cannot show. Use explain instead.")
        if progress:
            main.announce()
        if test is not None:
            read_data(test, 1, split="test")  # so that bad test data fail here, and not at the first repair
        bench = cls(by_key, source, examples, config.limit, folder, config.seed, dictionary, test)
        if audit is not None:
            bench._take_audit(audit, progress)
        bench._remember()
        return bench

    def _take_audit(self, audit: Audit | str | os.PathLike[str], progress: bool) -> None:
        if not isinstance(audit, Audit):
            self.given_folder = Path(audit).expanduser().absolute()
            audit = load_audit(self.given_folder, progress=progress)
        self.given_audit = f"audit-{audit_identity(audit)[:8]}"
        self.audits[self.given_audit] = audit

    def _remember(self) -> None:
        """Open what was saved for these models. An edit or a repair shares the weights of its base."""
        self.memory.read(lambda saved: saved.model in self.bases)
        for name, saved in list(self.memory.items()):
            base, folder = self.bases[saved.model], self.out / name
            try:
                if saved.kind == "edit":
                    self.add_model(name, read_edit(folder)[1](base))
                elif saved.kind == "repair" and saved.reply["outcome"] != "failed":
                    self.add_model(name, repaired_model(folder, base))
            except InputError as error:
                warnings.warn(f"The workbench leaves out {name}. {error}", stacklevel=4)
                self.memory.leave_out(name)

    @property
    def models(self) -> dict[str, Model]:
        saved = self.saved_models.copy()  # another thread may add one
        return self.given_models | {name: model for name, model in saved.items() if name in self.memory}

    def model(self, key: str) -> Model:
        if (model := self.given_models.get(key) or self.models.get(key)) is None:
            raise InputError("The server has no such model. Choose another, or save the edit or the repair again.")
        return model

    def add_model(self, name: str, model: Model) -> None:
        """Add the model of a saved edit or repair, and the model that it is based on."""
        saved = self.memory[name]
        self.given_models.setdefault(self.key_of_base(saved), self.bases[saved.model])
        is_loadable = bool(self.bases[saved.model].provenance.arguments)
        provenance = model.provenance.stored_in(self.out / name) if is_loadable else model.provenance
        self.saved_models[name] = model.derive(name=name, provenance=provenance)

    def title_of(self, key: str) -> str:
        return self.memory[key].title if key in self.memory else short_path(self.model(key).name)

    def key_of_base(self, saved: Saved) -> str:
        return MAIN if saved.model == self.model_key else f"{AUDITED}-{saved.model[:6]}"

    def label_of(self, example: Example) -> str | None:
        return None if example.label is None else short(label_in_words(self.given_models[MAIN], example))

    @property
    def revision(self) -> str:
        """It changes whenever a page has to ask again for what it shows."""
        titles = [(name, saved.title) for name, saved in self.memory.items()]
        return digest(titles, list(self.models), list(self.examples))

    @cached_property
    def model_key(self) -> str:
        return model_key(self.given_models[MAIN])

    @cached_property
    def bases(self) -> dict[str, Model]:
        """The models for which something can be saved, by their `model_key`."""
        others = [self.auditable] if self.can_audit else []
        others += [self.audits[self.given_audit]._findings.survey.model] if self.given_audit else []
        main = self.given_models[MAIN]
        return {model_key(model): model for model in others if model is not main} | {self.model_key: main}

    @cached_property
    def data_key(self) -> str:
        """It ignores how the data are read. Data in memory have no path, and are known by their first image."""
        return digest(source_path(self.data) or self.images.key(read_data(self.data)[0]))[:8]

    @property
    def has_data(self) -> bool:
        return self.data.source is not SAMPLE_PHOTOS

    @cached_property
    def auditable(self) -> Model:
        """The main model as an audit takes it. It raises for a model that cannot be audited."""
        main = self.given_models[MAIN]
        return load_audited(main, self.to_audit if main.num_outputs == 1 else [])  # no other model needs the labels

    def _is_auditable(self) -> bool:
        try:
            return self.auditable is not None
        except InputError:
            return False

    @cached_property
    def to_audit(self) -> Sequence[Example]:
        """If the data have splits, an audit takes another one than that which is browsed."""
        return read_data(self.data, split="train")

    @cached_property
    def test_images(self) -> Sequence[Example]:
        return [] if self.test is None else read_data(self.test, split="test")

    @cached_property
    def outliner(self) -> Outliner:
        return Outliner(self.given_models[MAIN], self.to_audit)

    def list_again(self) -> None:
        """Forget the lists of images, since the user may have corrected the data."""
        for cached in "to_audit", "test_images", "outliner", "_read_stamps":
            vars(self).pop(cached, None)

    def _of_given_audit(self) -> Sequence[Example]:
        if self.given_audit is None:
            return []
        findings = self.audits[self.given_audit]._findings
        return [*findings.survey.examples, *findings.test.examples]

    def stamp(self, examples: Sequence[Example]) -> str:
        """Return a key that changes with any of the images, or with its label, its group or its other files."""

        def files_of(example: Example) -> list[object]:
            files = [*(region.path for region in example.regions), example.clean]
            return [(file, stamp(file)) for file in files if isinstance(file, Path) and file.is_file()]

        described = [(str(example.label), example.group, files_of(example)) for example in examples]
        stamps = list(map(quick_stamp, examples))
        with self.images.reading:
            if id(examples) not in self._read_stamps:
                unstamped = [example for example, known in zip(examples, stamps, strict=True) if known is None]
                self._read_stamps[id(examples)] = images_stamp(unstamped, self.images.preprocess)
            return digest(described, stamps, self._read_stamps[id(examples)])

    @cached_property
    def _read_stamps(self) -> dict[int, str]:
        """For each list of images, the stamp of those that must be read for it. That is done once for a listing."""
        return {}

    def command(self, *words: str | int | Path) -> str:
        """Return a command line, with the server's seed."""
        return command_line("vitscope", *words, *(["--seed", self.seed] if self.seed else []))

    def features_flags(self) -> list[str]:
        folder = self.features.folder if self.features else None
        return ["--features", os.path.abspath(folder) if folder else "DIR"]


def _by_key(main: Model, others: Sequence[Model]) -> dict[str, Model]:
    """The key of another model comes from its name, so that a link keeps its meaning if the models are reordered."""
    by_key = {MAIN: main}
    for model in others:
        key = digest(model.name, model_flags(model))[:6]
        while key in by_key:
            key = digest(key)[:6]
        by_key[key] = model
    return by_key


def audit_identity(audit: Audit) -> str:
    findings = audit._findings
    return digest(audit_key(findings), audit.cues, model_key(findings.survey.model))
