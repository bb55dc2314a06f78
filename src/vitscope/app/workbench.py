"""`Workbench`: all that the server keeps in memory. Each browser tab keeps its own view in its URL."""

import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from vitscope.api.audit import load_audit
from vitscope.api.dictionaries import FeaturesLike, load_dictionary, model_for
from vitscope.api.explain import methods
from vitscope.api.models import ModelLike, load
from vitscope.app.config import ServeConfig
from vitscope.app.images import Images
from vitscope.app.jobs import Reply
from vitscope.app.predictions import Predictions
from vitscope.attribution.measured import can_measure
from vitscope.attribution.registry import CONTRASTIVE, DEFAULT
from vitscope.audits.audit_result import Audit
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.data.images import MAX_DOWNLOAD, SAMPLE
from vitscope.data.source import Data
from vitscope.data.synsets import short
from vitscope.drawing.pages import short_path
from vitscope.errors import InputError
from vitscope.explanations.explanation import Explanation
from vitscope.features.collection import Features
from vitscope.metrics.hiding import ranks_classes
from vitscope.models.model import Model
from vitscope.models.recipes import model_key
from vitscope.runs.shell import command_line
from vitscope.sparse.dictionary import Dictionary
from vitscope.sparse.examples import TopExamples
from vitscope.sparse.ids import FeatureId

MAIN = "0"  # the key of the model that the server was started with
IMAGES = ".images"  # a hidden folder, so that uploads are not read as data if --out is inside the data folder


@dataclass(frozen=True)
class NoQuestion:
    """The body of a request that has no parameters."""


@dataclass
class Workbench:
    """The state that all requests share.

    Attributes:
        models: The models, by key. Saved edits and repairs are added to them.
        data: The data set that `images` were read from.
        limit: The size of the sample that was read, if any.
        explanations: A cache of the latest few explanations.
        examples: By layer, the features' top examples that were found in the data.
        finished: The reply to each long job that has been saved, by the name of its folder.
        reports: The HTML page in each of those folders, by the same name.
    """

    models: dict[str, Model]
    images: Images
    data: Data
    limit: int | None
    out: Path
    seed: int
    features: Dictionary | None
    audit: Audit | None
    audit_folder: Path | None
    test: DataLike | None
    explanations: OrderedDict[Any, Explanation] = field(default_factory=OrderedDict)
    examples: dict[int, TopExamples] = field(default_factory=dict)
    finished: dict[str, Reply] = field(default_factory=dict)
    reports: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.predictions = Predictions(self.models[MAIN], self.images)

    @cached_property
    def model_key(self) -> str:
        """It is part of the name of a saved edit, so that another model's edit gets another folder."""
        return model_key(self.models[MAIN])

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
        """Load what `vitscope.serve` was given. The first of `models` is the main one."""
        if test is not None and audit is None:
            raise InputError("--test is only used to score the repair of an audit. Give --audit too, or leave it out.")
        folder = Path(os.path.abspath(os.path.expanduser(out)))
        source = Data.of(SAMPLE.parent if data is None else data)
        examples = read_data(source, config.limit, config.seed, progress=progress)
        dictionary = None if features is None else load_dictionary(features)
        main, *others = models
        loaded = [load(main) if dictionary is None else model_for(dictionary, main), *map(load, others)]
        for each in loaded:
            if each.call.frames:
                raise InputError(f"{each.name} takes volumes or video, which serve cannot show. Use explain instead.")
        if progress:
            loaded[0].announce()
        audit_folder = None
        if audit is not None and not isinstance(audit, Audit):
            audit_folder = Path(audit).expanduser().absolute()
            audit = load_audit(audit_folder, progress=progress)
        if test is not None:
            read_data(test, 1, split="test")  # so that bad test data fail here, and not at the first repair
        by_key = {str(place): each for place, each in enumerate(loaded)}
        images = Images(examples, folder / IMAGES, loaded[0].preprocess)
        return cls(by_key, images, source, config.limit, folder, config.seed, dictionary, audit, audit_folder, test)

    def model(self, key: str) -> Model:
        if key not in self.models:
            raise InputError("The server has no such model. Choose another, or save the edit or the repair again.")
        return self.models[key]

    def describe(self) -> Reply:
        """Return what the page needs to know to lay itself out."""
        return {
            "models": [_describe(key, model) for key, model in list(self.models.items())],
            "labels": sorted([name, label] for label, name in self.predictions.names.items()),
            "layers": list(self.features or ()),
            "has_one_grid": not self.models[MAIN].structure.family.windowed,
            "feature_methods": self._feature_methods(),
            "max_upload": MAX_DOWNLOAD,
            "can_edit": isinstance(self.features, Features),
            "has_audit": self.audit is not None,
        }

    def _feature_methods(self) -> list[str]:
        if self.features is None:
            return []
        return _methods_of(self.features.as_model(self.models[MAIN], [FeatureId(min(self.features), 0)]))

    def command(self, *words: str | int | Path) -> str:
        """Return a command line, with the server's seed."""
        return command_line("vitscope", *words, *(["--seed", self.seed] if self.seed else []))

    def features_flags(self) -> list[str]:
        folder = self.features.folder if self.features else None
        return ["--features", os.path.abspath(folder) if folder else "DIR"]


def _methods_of(model: Model) -> list[str]:
    return [method.name for method in methods(model) if method.why_not is None]


def _describe(key: str, model: Model) -> Reply:
    usable = _methods_of(model)
    return {
        "key": key,
        "name": short_path(model.name),
        "methods": usable,
        "default_method": DEFAULT,
        "first_candidate": CONTRASTIVE if CONTRASTIVE in usable and can_measure(model) else None,
        "labels": [short(label) for label in model.labels or ()],
        "has_classes": ranks_classes(model),
        "needs_prompt": model.output_kind == "answer",
        "needs_text": model.text is not None and model.labels is None,
    }
