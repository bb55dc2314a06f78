"""A tiny classifier that shows its evidence: train it, export it as INT8, verify the file, and study the recipe."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

import vitscope
from vitscope.api.model_folders import check_model_folder
from vitscope.api.models import ModelLike, load
from vitscope.attribution.registry import method_named
from vitscope.compact.distilling import plan_lesson
from vitscope.compact.export import export
from vitscope.compact.fitting import fit_and_test
from vitscope.compact.held_out import held_out
from vitscope.compact.recipe import CONDITIONS, SEEDS, check_condition, choose_recipe, shortened_for
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.splits import read_splits
from vitscope.compact.stored import COMPACT, Compact, CompactLike, load_compact
from vitscope.compact.study import MAP_METRICS, POST_HOC, StudySettings, run_study
from vitscope.compact.study_result import Study
from vitscope.compact.summary import summarise
from vitscope.compact.training import TrainingSettings
from vitscope.compact.training_result import write_training_report
from vitscope.compact.verification import LIMITS, compare, failed_checks, limits_for, measure_speed
from vitscope.compact.verification_result import Verification
from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.data.source import Data
from vitscope.errors import InputError, check_choice, check_counts
from vitscope.extras import require
from vitscope.loading.placement import pick_device
from vitscope.models.model import Model
from vitscope.runs.files import write_bytes
from vitscope.runs.run import Out, Run


def train_compact(
    data: Any,
    out: Out = None,
    *,
    shots: int = 50,
    condition: str = "raso",
    epochs: int | None = None,
    paper: bool = False,
    batch_size: int | None = None,
    limit: int | None = None,
    seed: int = SEEDS[0],
    device: str | torch.device | None = None,
    progress: bool = True,
    teacher: ModelLike | None = None,
    unlabelled: Any = None,
) -> Compact:
    """Train qZACH-ViT on a few images of each class.

    The last epoch's weights are kept; nothing is chosen on validation or test images.

    data:        labelled images. Without a test part of its own, the images left after the shots make one.
    out:         a folder for the model, metrics.json, curves.png and confusion.png. A run that is stopped resumes.
    shots:       training images for each class.
    condition:   "baseline" is ZACH-ViT in FP32. "adam", "sum" and "raso" are qZACH-ViT with no attribution loss,
                 with it added, and with it through RASO.
    epochs:      by default 50, or 23 with `paper`; fewer if a teacher labels over 500 images.
    paper:       use the published protocol, and not our defaults.
    batch_size:  images for each step; by default 16.
    limit:       score on a random sample of this many test images.
    seed:        for the choice of images, and for the weights.
    device:      by default the fastest present.
    progress:    whether to show progress.
    teacher:     a classifier to distil; anything that `load` takes. It also labels the data's other training images, so
                 the data then needs no labels.
    unlabelled:  further images for the teacher to label.
    """
    if unlabelled is not None and teacher is None:
        raise InputError("--unlabelled images need a model to label them. Give --teacher too.")
    with Run(out, "compact-train", progress) as run:
        check_condition(condition)
        recipe, lesson = choose_recipe(paper, epochs, batch_size), None
        if run.folder:
            check_model_folder(run.folder, COMPACT)
        if teacher is not None:
            lesson = plan_lesson(run, load(teacher, device=device), data, unlabelled, shots, seed, limit)
            recipe = recipe if epochs else shortened_for(recipe, len(lesson.splits.train))
        splits = lesson.splits if lesson else read_splits(data, shots, seed, limit, progress)
        compact = fit_and_test(run, splits, TrainingSettings(recipe, condition, seed, pick_device(device)))
        if lesson:
            compact.details["teacher"] = lesson.details
        run.save(compact)
        if run.folder:
            write_training_report(compact, run.folder)
            if (graph := run.folder / "model.onnx").exists():
                warnings.warn(f"{graph} is from before this run. Export it again.", stacklevel=2)
    return compact


def export_compact(
    compact: CompactLike, out: str | os.PathLike[str], *, signed: bool = False, adaptive: bool = False
) -> Path:
    """Write the INT8 graph, and return its path. Each form gives the same integers.

    compact:   the result of `train_compact`, or its folder.
    out:       a .onnx file, or a folder to write model.onnx in.
    signed:    the paper's s8 × s8. By default it is u8 × s8 for 7-bit weights, and u8 × u8 for 8-bit ones.
    adaptive:  for 8-bit weights: as the file loads, it takes the faster u8 × s8 if the processor computes that exactly.
    """
    if signed and adaptive:
        raise InputError("--signed and --adaptive are two forms of the file. Give one of them.")
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":
        path /= "model.onnx"
    write_bytes(path, export(load_compact(compact), "s8" if signed else "adaptive" if adaptive else None))
    return path


def verify_compact(
    compact: CompactLike,
    graph: str | os.PathLike[str],
    data: Any,
    out: Out = None,
    *,
    limits: Mapping[str, float] | None = None,
    batch_size: int = 4,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Verification:
    """Check that an exported file decides and explains as the trained network does. `failed` lists what falls short.

    compact:     the result of `train_compact`, or its folder.
    graph:       its file from `export_compact`.
    data:        its test part is used, or else all of it but the model's training images. Labels add the scores.
    out:         a folder for verify.json. A run that is stopped resumes.
    limits:      the least that some checks may be, as in {"agreement": 0.99}. The signed form is known to be slow,
                 so its speed has no limit by default.
    batch_size:  images for each pass.
    limit:       use a random sample of this many images.
    seed:        for that sample.
    progress:    whether to show progress.
    """
    check_counts(batch_size=batch_size)
    for name in limits or ():
        check_choice("check", name, LIMITS)
    compact, deployed = load_compact(compact), OnnxModel(Path(graph).expanduser())
    if deployed.metadata["key"] != compact.key:
        raise InputError(f"{graph} was exported from another model. Export this one, or give that one's folder.")
    examples = sample(held_out(data, compact.details.get("trained_on", []), progress), limit, seed)
    with Run(out, "compact-verify", progress) as run:
        comparison = compare(run, compact, deployed, examples, batch_size)
        measures = {**comparison, **measure_speed(compact, deployed, examples[0])}
        least = limits_for(deployed, limits or {})
        result = Verification(**measures, limits=least, failed=failed_checks(measures, least))
        run.save(result)
    return result


def study_compact(
    data: Any,
    out: str | os.PathLike[str],
    *,
    seeds: Sequence[int] = SEEDS,
    conditions: Sequence[str] = tuple(CONDITIONS),
    shots: int = 50,
    epochs: int | None = None,
    paper: bool = False,
    maps: int = 16,
    methods: Sequence[str] = POST_HOC,
    batch_size: int | None = None,
    limit: int | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    shared: bool | None = None,
) -> Study:
    """Train, export and score each condition for each seed, and compare the conditions in pairs.

    data:        a path or a list of them, or a mapping from names to any data.
    out:         a folder for report.html, study.json, runs.csv and the models. A study that is stopped resumes, and
                 one with more seeds or conditions reuses the runs that are done.
    seeds:       each chooses the training images and the weights of one run of every condition.
    conditions:  some of "baseline", "adam", "sum" and "raso".
    shots, epochs, paper, batch_size, limit, device:  as in `train_compact`.
    maps:        test images on which each run's evidence is scored as a heatmap; 0 for none.
    methods:     post-hoc methods to score beside it, on the models of the last condition.
    progress:    whether to show progress.
    shared:      whether the processes of torchrun share the runs; all of them must then make this call. By default
                 they do, unless your script has set up a process group of its own.
    """
    sets = _named_sets(data)
    for condition in conditions:
        check_condition(condition)
    if not (sets and seeds and conditions) or maps < 0:
        raise InputError("A study needs data, a seed and a condition, and 0 maps or more. Give them.")
    settings = StudySettings(
        seeds=list(dict.fromkeys(seeds)),
        conditions=[name for name in CONDITIONS if name in conditions],
        recipe=choose_recipe(paper, epochs, batch_size),
        shots=shots,
        limit=limit,
        maps=maps,
        methods=[method_named(name).name for name in methods],
        device=pick_device(device),
    )
    for module in ("onnx", "onnxruntime"):
        require(module, "onnx", "A study")
    for data_set in sets.values():  # bad data stops the study at its start
        read_splits(data_set, shots, 0, progress=progress)
    with Run(out, "compact-study", progress, settings.device, shared) as run:
        runs = run_study(run, sets, settings, _score_maps)
        result = Study(
            **summarise(runs),
            shots=shots,
            seeds=settings.seeds,
            recipe=asdict(settings.recipe),
            paper=paper,
            map_images=maps,
            runs=runs,
        )
        run.save(result)
    return result


def _named_sets(data: Any) -> dict[str, Any]:
    if isinstance(data, Mapping):
        return dict(data)
    given = [data] if isinstance(data, str | os.PathLike | Data) else list(data)
    sets = {Path(Data.of(each).source).expanduser().resolve().stem: each for each in given}
    if len(sets) < len(given):
        raise InputError("Two data sets have the same name. Rename one, or give each once.")
    return sets


def _score_maps(model: Model, examples: list[Example], method: str, seed: int) -> dict[str, float]:
    summary = vitscope.evaluate(model, examples, method, MAP_METRICS, seed=seed, progress=False).summary()
    return {name: score["mean"] for name, score in summary["methods"][method]["scores"].items()}
