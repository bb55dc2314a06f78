"""A study: train each condition for each data set and seed, and score each model from its exported file.

Each model has a folder in OUT/runs/, and its scores stay in a journal, so that a larger study reuses finished runs.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from vitscope.compact import study_statistics
from vitscope.compact.config import StudyConfig
from vitscope.compact.export import export
from vitscope.compact.leaks import without_leaks
from vitscope.compact.model import PREPROCESS, CompactModel
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.scores import Scores
from vitscope.compact.splits import Splits, images_of, read_splits
from vitscope.compact.stored import COMPACT, Compact
from vitscope.compact.study_result import Study, StudyRun
from vitscope.compact.trainer import TrainingJob
from vitscope.compact.training_pipeline import score, train
from vitscope.compact.verification import compare
from vitscope.compact.verification_result import ExportComparison
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.models.model import Model
from vitscope.runs.files import write_bytes
from vitscope.runs.keys import digest
from vitscope.runs.run import Run

MAP_METRICS = ("deletion", "insertion", "sufficiency", "saco", "stability", "randomisation")

# Takes a model, images, a heatmap method and a seed, and returns the mean of each score of MAP_METRICS. The caller
# supplies it, because this package may not import `evaluation`.
MapScorer = Callable[[Model, list[Example], str, int], dict[str, float]]


def run_study(
    run: Run, sets: Mapping[str, DataLike], config: StudyConfig, device: torch.device, scorer: MapScorer
) -> Study:
    runs = _all_runs(run, sets, config, device, scorer)
    return Study(
        scores=study_statistics.scores_by_set(runs),
        differences=study_statistics.differences_by_set(runs),
        export=study_statistics.pooled_exports(runs),
        maps=study_statistics.heatmap_scores(runs),
        entropy=study_statistics.condition_means(runs, "entropy"),
        conflicts=study_statistics.condition_means(runs, "conflicts"),
        shots=config.shots,
        seeds=config.distinct_seeds,
        recipe=asdict(config.recipe),
        paper=config.paper,
        map_images=config.maps,
        runs=runs,
    )


def _all_runs(
    run: Run, sets: Mapping[str, DataLike], config: StudyConfig, device: torch.device, scorer: MapScorer
) -> list[StudyRun]:
    """The processes divide the (data set, seed) pairs among them, and each process returns all the runs."""
    assert run.folder
    recipe, conditions = config.recipe, config.ordered_conditions
    journal, rows = run.journal("compact-study", lasting=True), []
    share = run.group.share(list(product(sets, config.distinct_seeds)))
    with run.bar("Runs", len(share) * len(conditions)) as advance:
        for name, seed in share:
            drawn = read_splits(sets[name], config.shots, seed, config.limit)._replace(validation=[])
            splits, data_key = without_leaks(drawn), _data_key(drawn)
            for condition in conditions:
                key = digest(data_key, recipe.key.encode(), condition, seed)
                folder = run.folder / "runs" / f"{name}-{condition}-{seed}-{key[:6]}"
                trial = _Trial(folder, splits, TrainingJob(recipe, condition, seed, device))
                key += f" without {splits.leaks}" if splits.leaks else ""  # the model is the same, but not its scores
                scores = journal.get(key, trial.test_scores)
                maps = {}
                for method in config.methods_for(condition):
                    compute = partial(trial.map_scores, scorer, method, config.maps)
                    maps[method] = journal.get(f"{key} {method} {config.maps}", compute)
                leaks = {"leaks": splits.leaks, "alike": list(splits.alike)}
                rows.append({"data": name, "seed": seed, "condition": condition, **leaks, **scores, "maps": maps})
                advance(1)
    runs = [_study_run(row) for part in run.group.gather(rows) for row in part]
    return sorted(runs, key=lambda each: (list(sets).index(each.data), each.seed, conditions.index(each.condition)))


@dataclass
class _Trial:
    """One model of the study. It is only trained or read when a score is needed. Scores are JSON, for the journal."""

    folder: Path
    splits: Splits
    job: TrainingJob

    @cached_property
    def compact(self) -> Compact:
        if not COMPACT.is_in(self.folder):
            with Run(self.folder, "compact-train", progress=False) as run:
                run.save(train(run, self.splits, self.job))
        compact = Compact.read(self.folder)
        compact.network.to(self.job.device)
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
        """Score the heatmaps of the predicted class, on `count` test images."""
        model = CompactModel.of(self.compact.network, PREPROCESS, "compact", self.splits.classes.labels)
        examples = [replace(example, label=None) for example in sample(self.splits.test, count, self.job.seed)]
        return scorer(model, examples, method, self.job.seed)


def _data_key(splits: Splits) -> str:
    """The models' folders are named after this key, so it must never change."""
    thumbnails = torch.from_numpy(images_of(splits.train + sample(splits.test, 16, 0))[..., ::8, ::8])
    return digest(thumbnails, [(example.name, example.label) for example in splits.train + splits.test])


def _study_run(row: dict[str, Any]) -> StudyRun:
    if exported := row.get("export"):
        row = row | {"export": ExportComparison(**exported | {"trained": Scores(**exported["trained"])})}
    return StudyRun(**row)
