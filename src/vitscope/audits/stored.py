"""Saving and opening an audit. It holds the location of each cue, but not the images."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, TypeAdapter, model_validator
from torch import Tensor

from vitscope.audits.basis import Basis, has_changed
from vitscope.audits.checks.checking import Checks
from vitscope.audits.checks.image_sets import path_of
from vitscope.audits.cue_maps import NO_MASK, Codebook, CueMaps, Layout, Pattern
from vitscope.audits.cues import Cue
from vitscope.audits.earlier import Earlier
from vitscope.audits.findings import Findings, TestData
from vitscope.audits.given_cues import GivenCue
from vitscope.audits.locator import Locator
from vitscope.audits.marks import Marks
from vitscope.audits.originals import Originals
from vitscope.audits.previews import Previews, read_previews
from vitscope.audits.regions import Regions
from vitscope.audits.subject import SubjectBy
from vitscope.audits.survey import Survey
from vitscope.audits.tasks.kinds import task_for
from vitscope.audits.tasks.several_labels import SeveralLabels
from vitscope.audits.tokens import TokenReader
from vitscope.data.copies import first_copies
from vitscope.data.dataset import read_pixels
from vitscope.data.example import Example
from vitscope.data.image_keys import ImageKey
from vitscope.data.listing import origin_of
from vitscope.data.source import Data
from vitscope.errors import InputError
from vitscope.models.model import Model
from vitscope.models.provenance import StoredModel, moved_along
from vitscope.models.recipes import images_key
from vitscope.runs.artefacts import Artefact, TensorFile
from vitscope.runs.run import Run
from vitscope.runs.stored_json import Json, Stored


class SurveyIndex(TensorFile):
    model: StoredModel
    cue_model: StoredModel | None
    data: str | None
    data_options: dict[str, str] = Field(default_factory=dict)
    test: str | None = None
    test_options: dict[str, str] = Field(default_factory=dict)
    test_paths: dict[str, str] = Field(default_factory=dict)  # by the images' names, as `paths` is
    paths: dict[str, str] = Field(default_factory=dict)
    images: list[str] = Field(min_length=1)
    labels: list[Any]
    outputs: list[int] | None = None  # of a head with several labels, those that were audited
    image_keys: list[ImageKey] | None = None
    patterns: dict[str, Pattern]
    subject: list[Pattern]
    pasted: list[Pattern] | None = None  # in format 1, every faint mark counts as pasted
    in_frame: list[Pattern] = Field(default_factory=list)
    given: list[GivenCue] = Field(default_factory=list)


class AuditIndex(Stored):
    survey: SurveyIndex
    cues: list[Cue]
    subject: str | None
    subject_by: SubjectBy
    reuses_cues: bool = False
    left_out: int = 0
    checks: Checks

    @model_validator(mode="before")
    @classmethod
    def _with_checks(cls, index: Json) -> Json:
        """The keys of the checks lie at the top level."""
        return index | {"checks": index}


class _Format1Audit(Stored):
    cues: list[Json]
    subject_by: SubjectBy


def _from_format_1(index: Json) -> Json:
    """Format 1 describes no cue, and ticks what lies outside a subject that was only guessed."""
    old = _Format1Audit.model_validate(index)

    def upgraded(cue: Json) -> Json:
        is_safe = old.subject_by != "place" or (cue.get("beside_subject") and cue.get("kind") != "scene")
        description = _FORMAT_1_KINDS.get(str(cue.get("kind")))
        return cue | {"description": description, "ticked": bool(cue.get("ticked") and is_safe)}

    return index | {"cues": list(map(upgraded, old.cues))}


_FORMAT_1_KINDS = {
    "scene": "the background",
    "region": "a recurring region",
    "mark": "a small mark",
    "artefact": "the difference from the clean image",
}
AUDIT = Artefact("audit.json", "audit", AuditIndex, (_from_format_1,))
_COLOUR_TOLERANCE = 3  # out of 255, because image libraries round differently
_PREDICTED_AGAIN = 16  # images
_MOST_FLIPPED = 0.25  # of those, because another precision can flip a close call


def save_audit(folder: Path, findings: Findings, basis: Basis, data: str | None, figures: Mapping[str, Any]) -> None:
    """`data` is the path from which the images were read. `figures` is the JSON of the `Audit`."""
    survey, test = findings.survey, findings.test
    tensors = {
        "classes": survey.targets,  # whatever the task is
        "predicted": survey.predicted,
        "confidence": survey.confidence,
        "thumbnails": survey.previews.thumbnails,
    }
    optional = {"background_classes": survey.background_classes, "head_features": survey.head_features}
    tensors |= {name: tensor for name, tensor in optional.items() if tensor is not None}
    tensors |= {f"maps.{name}": torch.from_numpy(cells) for name, cells in survey.layout.maps._asdict().items()}
    codebook = survey.codebook
    parts = {"regions": codebook.regions, "marks": codebook.marks, "subject": codebook.subject}
    for name, part in (parts | {f"worded{number}": each for number, each in codebook.learned.items()}).items():
        tensors |= {f"{name}.{key}": value for key, value in vars(part).items()} if part else {}
    source = survey.reader.source
    with AUDIT.writing(folder) as stored:
        stored.index = {
            **figures,
            "survey": {
                "model": survey.model.snapshot(whole=True).to_json(folder),
                "cue_model": source and source.snapshot().to_json(folder),
                "data": data,
                "data_options": origin_of(survey.examples[0]).options,
                "test": test.path,
                "test_options": origin_of(test.examples[0]).options if test.examples else {},
                "test_paths": {example.name: path_of(example) for example in test.examples},
                "paths": {example.name: path_of(example) for example in survey.examples},
                "images": [example.name for example in survey.examples],
                "labels": [example.label for example in survey.examples],
                "outputs": survey.task.outputs if isinstance(survey.task, SeveralLabels) else None,
                "image_keys": list(basis.image_keys),
                "patterns": survey.patterns,
                "subject": sorted(survey.layout.subject),
                "pasted": sorted(survey.layout.pasted),
                "in_frame": sorted(survey.layout.in_frame),
                "given": [{"form": cue.form, "text": cue.text} for cue in codebook.given],
                "file": stored.add_tensors("audit", tensors),
            },
        }


@dataclass(frozen=True)
class StoredAudit:
    """The contents of an audit's folder. Given the models and the images, `findings` restores the audit."""

    folder: Path
    basis: Basis  # format 1 has no keys of the images
    data: str | None
    data_options: dict[str, str]
    test: str | None
    test_options: dict[str, str]
    test_paths: dict[str, str]
    paths: dict[str, str]
    images: list[tuple[str, Any]]  # names and labels
    outputs: list[int] | None
    targets: Tensor
    predicted: Tensor
    confidence: Tensor
    thumbnails: Tensor
    background_classes: Tensor | None
    head_features: Tensor | None
    codebook: Codebook
    layout: Layout
    patterns: dict[str, Pattern]
    cues: list[Cue]
    subject: str | None
    subject_by: SubjectBy
    reuses_cues: bool
    left_out: int
    checks: Checks

    @classmethod
    def read(cls, folder: Path) -> "StoredAudit":
        stored = AUDIT.read(folder)
        index, survey = stored.index, stored.index.survey
        tensors = stored.tensors(survey)
        lists = survey.images, survey.labels, survey.image_keys or survey.images, tensors.get("predicted", ())
        if len(set(map(len, lists))) > 1:
            raise stored.mismatch(survey)

        def part(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        given = [_moved_along(cue, survey.model.saved_in, folder) for cue in survey.given]
        learned = {number: Locator(**part(f"worded{number}.")) for number, cue in enumerate(given) if cue.is_learned}
        subject = Locator(**part("subject.")) if part("subject.") else None
        codebook = Codebook(Regions(**part("regions.")), Marks(**part("marks.")), subject, given, learned)
        cells = {name: grid.numpy() for name, grid in part("maps.").items()}
        shape = cells["regions"].shape  # format 1 has no outlines, and no cues of the user's
        maps = CueMaps(**{"outlines": np.full(shape, NO_MASK, np.int8), "given": np.zeros(shape, np.uint8)} | cells)
        pasted = codebook.pasted | codebook.faint if survey.pasted is None else survey.pasted
        options = dict(survey.data_options)
        if "root" in options:
            options["root"] = moved_along(options["root"], survey.model.saved_in, folder)
        cue_model = survey.cue_model.provenance(folder) if survey.cue_model else None
        return cls(
            folder=folder,
            basis=Basis(survey.model.provenance(folder), cue_model, survey.image_keys or []),
            data=survey.data and moved_along(survey.data, survey.model.saved_in, folder),
            data_options=options,
            test=survey.test and moved_along(survey.test, survey.model.saved_in, folder),
            test_options=survey.test_options,
            test_paths=survey.test_paths,
            paths=survey.paths,
            images=list(zip(survey.images, survey.labels, strict=True)),
            outputs=survey.outputs,
            targets=tensors["classes"],
            predicted=tensors["predicted"],
            confidence=tensors["confidence"],
            thumbnails=tensors["thumbnails"],
            background_classes=tensors.get("background_classes"),
            head_features=tensors.get("head_features"),
            codebook=codebook,
            layout=Layout(maps, frozenset(survey.subject), frozenset(pasted), frozenset(survey.in_frame)),
            patterns=survey.patterns,
            cues=index.cues,
            subject=index.subject,
            subject_by=index.subject_by,
            reuses_cues=index.reuses_cues,
            left_out=index.left_out,
            checks=index.checks,
        )

    @property
    def as_earlier(self) -> Earlier:
        cues = {self.patterns[cue.id]: cue for cue in self.cues}
        return Earlier(self.codebook, self.layout, cues, self.subject, self.subject_by)

    def with_data_options(self, data: object) -> Data:
        """Return `data` with the audit's data options. A root that no longer exists has moved, and is dropped."""
        options = {name: value for name, value in self.data_options.items() if name != "root" or os.path.isdir(value)}
        return Data.of(data).with_defaults(options)

    def findings(self, run: Run, reader: TokenReader, offered: Sequence[Example], test: Sequence[Example]) -> Findings:
        """`offered` must include all the audited images, unchanged. Any other images are ignored."""
        self.basis.check_models(reader, self.folder)
        by_name = {example.name: example for example in offered}
        examples = []
        labelled = any(label is not None for _, label in self.images)
        for name, label in self.images:
            if name not in by_name:
                raise InputError(f"{self.folder} was made with {name}, which is not in the data. Run the audit again.")
            if labelled and str(by_name[name].label) != str(label):
                raise InputError(f"{name} had the label {label!r} when {self.folder} was made. Run the audit again.")
            examples.append(replace(by_name[name], label=by_name[name].label if labelled else None, doubt=None))
        previews = read_previews(run, reader.model, examples)
        self._check_thumbnails(examples, previews)
        if not self.basis.model.is_whole:
            self._check_predictions(reader.model, examples)
        task = task_for(reader.model, examples, self.outputs)
        survey = Survey(
            reader,
            task,
            Originals(examples, reader.model.preprocess),
            labelled,
            targets=self.targets,
            predicted=self.predicted,
            confidence=self.confidence,
            correct=task.is_correct(self.predicted, self.targets),
            previews=previews,
            background_classes=self.background_classes,
            head_features=self.head_features,
            copies=first_copies(previews.miniatures),
            codebook=self.codebook,
            layout=self.layout,
            patterns=self.patterns,
        )
        self.basis.check_images(survey, self.folder)
        test = self._unchanged_test(test, reader.model)
        moved = {self.paths.get(each.name): path_of(each) for each in examples}
        moved |= {self.test_paths[each.name]: path_of(each) for each in test}
        return Findings(
            survey=survey,
            cues=self.cues,
            subject=self.subject,
            subject_by=self.subject_by,
            reuses_cues=self.reuses_cues,
            left_out=self.left_out,
            checks=TypeAdapter(Checks).validate_python(_with_replaced(self.checks, moved)),
            test=TestData(test, self.test),
        )

    def _unchanged_test(self, offered: Sequence[Example], model: Model) -> Sequence[Example]:
        """Return the audit's test images, or none if any has changed."""
        test = [example for example in offered if example.name in self.test_paths]
        with suppress(InputError):
            if test and self.checks.test and images_key(test, model.preprocess) == self.checks.test.hash:
                return test
        return []

    def _check_thumbnails(self, examples: Sequence[Example], previews: Previews) -> None:
        """Older audits have no keys, and notice only a change that shows in a thumbnail."""
        changes = (previews.thumbnails - self.thumbnails).abs().flatten(1).amax(1)
        if changes.max() > _COLOUR_TOLERANCE:
            raise has_changed(f"{examples[int(changes.argmax())].name} or its preprocessing", self.folder)

    def _check_predictions(self, model: Model, examples: Sequence[Example]) -> None:
        """Older audits record neither the head nor the labels, so what they say of the images has to stand in."""
        labels = model.labels or []
        named = zip(examples, self.targets.tolist(), strict=True)
        is_relabelled = any(each.label in labels and labels[index : index + 1] != [each.label] for each, index in named)
        surest = self.confidence.argsort(descending=True)[:_PREDICTED_AGAIN]
        predicted = model.predict(read_pixels([examples[index] for index in surest], model.preprocess)).argmax(1)
        flipped = (predicted.cpu() != self.predicted[surest]).float().mean()
        if is_relabelled or flipped > _MOST_FLIPPED or self.basis.model.change != model.provenance.change:
            raise InputError(
                f"{model.name} has another head or other labels than when {self.folder} was made. Run the audit again."
            )


def _with_replaced(value: Any, texts: Mapping[str | None, str]) -> Any:
    """Return the JSON with these texts replaced, wherever they stand in it."""
    if isinstance(value, dict):
        return {key: _with_replaced(each, texts) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_replaced(each, texts) for each in value]
    return texts.get(value, value) if isinstance(value, str) else value


def _moved_along(cue: GivenCue, saved_in: str | None, folder: Path) -> GivenCue:
    is_path = cue.form in ("masks", "drawing")
    return replace(cue, text=moved_along(cue.text, saved_in, folder)) if is_path else cue
