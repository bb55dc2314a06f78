"""A study: each condition trained for each data set and seed, and scored from its exported graph.

Each model has a folder in OUT/runs/, and its scores stay in a journal, so a larger study reuses what is done.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from vitscope.compact.export import export
from vitscope.compact.fitting import fit, score
from vitscope.compact.model import PREPROCESS, CompactModel
from vitscope.compact.recipe import Recipe
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.scores import Scores
from vitscope.compact.splits import Splits, images_of, read_splits
from vitscope.compact.stored import COMPACT, Compact
from vitscope.compact.training import TrainingSettings
from vitscope.compact.verification import ExportComparison, compare
from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.models.model import Model
from vitscope.runs.files import write_bytes
from vitscope.runs.journal import Journal
from vitscope.runs.keys import digest
from vitscope.runs.records import Record, optional
from vitscope.runs.run import Run

POST_HOC = ("gated-reslrp", "grad-rollout", "rollout", "input-x-grad", "random")
MAP_METRICS = ("deletion", "insertion", "sufficiency", "saco", "stability", "randomisation")

# From a model, images, a method and a seed to the mean of each column of MAP_METRICS.
MapScorer = Callable[[Model, list[Example], str, int], dict[str, float]]


@dataclass(frozen=True)
class StudySettings:
    """As `study_compact` describes them."""

    seeds: list[int]
    conditions: list[str]
    recipe: Recipe
    shots: int
    limit: int | None
    maps: int
    methods: list[str]
    device: torch.device

    def methods_for(self, condition: str) -> list[str]:
        """The evidence where there is any, and the post-hoc methods on the last condition."""
        if not self.maps:
            return []
        evidence = [] if condition == "baseline" else ["evidence"]
        return evidence + (self.methods if condition == self.conditions[-1] else [])


@dataclass(frozen=True, eq=False, kw_only=True)
class StudyRun(Record):
    """One model of a study.

    data, seed, condition:  which one it is.
    metric, score:          the score that counts for this data, and its value.
    accuracy, balanced_accuracy, macro_f1, confusion:  on the test images, from the exported graph if there is one.
    export:                 that graph against the trained network.
    entropy:                of the evidence in the last epoch, where 1 is a flat map.
    conflicts:              the share of batches in which RASO met a conflict.
    maps:                   for each method, the mean of each heatmap score.
    """

    data: str
    seed: int
    condition: str
    metric: str
    score: float
    accuracy: float
    balanced_accuracy: float
    macro_f1: float
    confusion: list[list[int]]
    export: ExportComparison | None = optional()
    entropy: float | None = optional()
    conflicts: float | None = optional()
    maps: dict[str, dict[str, float]]


def run_study(run: Run, sets: Mapping[str, Any], settings: StudySettings, scorer: MapScorer) -> list[StudyRun]:
    """Processes share the pairs of a data set and a seed, and each returns all the runs."""
    assert run.folder
    journal, rows = _lasting_journal(run), []
    share = run.group.share(list(product(sets, settings.seeds)))
    with run.bar("Runs", len(share) * len(settings.conditions)) as advance:
        for name, seed in share:
            splits = read_splits(sets[name], settings.shots, seed, settings.limit)._replace(validation=[])
            data_key = _data_key(splits)
            for condition in settings.conditions:
                key = digest(data_key, settings.recipe.key.encode(), condition, seed)
                folder = run.folder / "runs" / f"{name}-{condition}-{seed}-{key[:6]}"
                trial = _Trial(folder, splits, TrainingSettings(settings.recipe, condition, seed, settings.device))
                scores = journal.get(key, trial.test_scores)
                maps = {
                    method: journal.get(
                        f"{key} {method} {settings.maps}", partial(trial.map_scores, scorer, method, settings.maps)
                    )
                    for method in settings.methods_for(condition)
                }
                rows.append({"data": name, "seed": seed, "condition": condition, **scores, "maps": maps})
                advance(1)
    runs = [_typed(row) for part in run.group.gather(rows) for row in part]
    return sorted(runs, key=lambda r: (list(sets).index(r.data), r.seed, settings.conditions.index(r.condition)))


@dataclass
class _Trial:
    """One model of the study. It is trained or read only if a score is asked for. Scores are plain JSON."""

    folder: Path
    splits: Splits
    training: TrainingSettings

    @cached_property
    def compact(self) -> Compact:
        if not COMPACT.is_in(self.folder):
            with Run(self.folder, "compact-train", progress=False) as run:
                run.save(fit(run, self.splits, self.training))
        compact = Compact.read(self.folder)
        compact.network.to(self.training.device)
        return compact

    def test_scores(self) -> dict[str, Any]:
        compact, test, metric = self.compact, self.splits.test, self.splits.classes.metric
        history = compact.details["history"]
        row: dict[str, Any] = {}
        if compact.network.explains:
            write_bytes(self.folder / "model.onnx", export(compact))
            deployed = OnnxModel(self.folder / "model.onnx", torch.get_num_threads())
            with Run(None, "compact-verify", progress=False) as run:
                row["export"] = dict(compare(run, compact, deployed, test))
            scores = row["export"].pop("deployed")
            row["entropy"] = history[-1]["entropy"]
        else:
            scores = score(compact, test)
        if "conflicts" in history[-1]:
            row["conflicts"] = sum(epoch["conflicts"] for epoch in history) / len(history)
        return {"metric": metric, "score": scores[metric], **scores, **row}

    def map_scores(self, scorer: MapScorer, method: str, count: int) -> dict[str, float]:
        """For the predicted class."""
        model = CompactModel.of(self.compact.network, PREPROCESS, "compact", self.splits.classes.labels)
        examples = [replace(example, label=None) for example in sample(self.splits.test, count, self.training.seed)]
        return scorer(model, examples, method, self.training.seed)


def _lasting_journal(run: Run) -> Journal:
    if run.group.is_main and run.folder and (run.folder / "runs").is_dir():  # else that file is another command's
        run.adopt("progress.jsonl", run.journal("compact-study", lasting=True).path)
    run.group.barrier()
    return run.journal("compact-study", lasting=True)


def _data_key(splits: Splits) -> str:
    """The models' folders are named after it, so it must never change."""
    thumbnails = torch.from_numpy(images_of(splits.train + sample(splits.test, 16, 0))[..., ::8, ::8])
    return digest(thumbnails, [(example.name, example.label) for example in splits.train + splits.test])


def _typed(row: dict[str, Any]) -> StudyRun:
    if exported := row.get("export"):
        row = row | {"export": ExportComparison(**exported | {"trained": Scores(**exported["trained"])})}
    return StudyRun(**row)
