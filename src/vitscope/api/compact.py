"""A tiny classifier that shows its evidence: train it, export it as INT8, verify the file, and compare recipes."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import vitscope
from vitscope.api.models import ModelLike, load
from vitscope.attribution.registry import CONTRASTIVE, DEFAULT, method_named
from vitscope.compact.config import CompactExportConfig, CompactTrainingConfig, StudyConfig, VerificationConfig
from vitscope.compact.distillation import prepare_distillation
from vitscope.compact.export import export
from vitscope.compact.held_out import held_out
from vitscope.compact.model import PREPROCESS
from vitscope.compact.runtime import OnnxModel
from vitscope.compact.splits import read_splits
from vitscope.compact.stored import COMPACT, Compact, CompactLike, load_compact
from vitscope.compact.study import MAP_METRICS, run_study
from vitscope.compact.study_result import Study
from vitscope.compact.trainer import TrainingJob
from vitscope.compact.training_pipeline import train_and_test
from vitscope.compact.training_report import write_training_report
from vitscope.compact.verification import verify
from vitscope.compact.verification_result import Verification
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import sample
from vitscope.data.example import Example
from vitscope.data.listing import check_no_doubts
from vitscope.data.source import Data
from vitscope.errors import InputError
from vitscope.extras import require
from vitscope.loading.model_folders import check_model_folder
from vitscope.loading.placement import pick_device
from vitscope.models.model import Model
from vitscope.models.recipes import images_key, model_key, settings_of
from vitscope.runs.files import write_bytes
from vitscope.runs.ownership import check_outputs
from vitscope.runs.run import Out, Run
from vitscope.runs.saving import another_model


def train_compact(
    data: DataLike,
    out: Out = None,
    *,
    shots: int = CompactTrainingConfig.shots,
    condition: str = CompactTrainingConfig.condition,
    epochs: int | None = CompactTrainingConfig.epochs,
    paper: bool = CompactTrainingConfig.paper,
    batch_size: int | None = CompactTrainingConfig.batch_size,
    limit: int | None = CompactTrainingConfig.limit,
    seed: int = CompactTrainingConfig.seed,
    device: str | torch.device | None = None,
    progress: bool = True,
    teacher: ModelLike | None = None,
    unlabelled: DataLike | None = None,
    overwrite: bool = False,
) -> Compact:
    """Train qZACH-ViT, a tiny classifier that shows its evidence, on a few images per class.

    The last epoch's weights are kept. Validation and test images are not used for training or tuning.

    Args:
        data: Labelled images. If the data has no test split, the images that are not drawn for training are the test
            set.
        out: A folder for the model, metrics.json, curves.png and confusion.png. A run that is stopped resumes.
        shots: The number of training images per class.
        condition: "baseline" trains ZACH-ViT in FP32. The others train qZACH-ViT: "adam" without the attribution loss,
            "sum" with that loss added, and "raso" with that loss added through RASO.
        epochs: By default 50, or 23 with `paper`. The default is lower if a teacher labels over 500 images.
        paper: Use the paper's training protocol instead of our defaults.
        batch_size: The number of images in each training step. By default 16.
        limit: Score on a random sample of this many test images.
        seed: The seed for the choice of images and for the weights.
        device: By default the fastest available.
        progress: Whether to show progress.
        teacher: A classifier to distil, as anything that `load` takes. It also labels the data's other training
            images, so the data then needs no labels.
        unlabelled: More images for the teacher to label.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The trained model. Its test scores are in `.details["test"]`.

    Example:
        ```python
        compact = vitscope.train_compact("photos/", "tiny/", shots=4, epochs=10)
        print(compact.classes.labels, compact.details["test"]["accuracy"])
        ```
    """
    config = CompactTrainingConfig(
        shots=shots, condition=condition, epochs=epochs, paper=paper, batch_size=batch_size, limit=limit, seed=seed
    )
    if unlabelled is not None and teacher is None:
        raise InputError("--unlabelled images need a model to label them. Give --teacher too.")
    with Run(out, "compact-train", progress, overwrite=overwrite) as run:
        if run.folder:
            check_model_folder(run.folder, COMPACT)
        run.will_store(COMPACT, batch_size=config.batch_size, distilling=teacher is not None, **settings_of(config))
        if teacher is None:
            splits = read_splits(data, config.shots, config.seed, config.limit, progress)
            recipe, teacher_details = config.recipe, None
        else:
            model = load(teacher, device=device)
            run.will_store(COMPACT, teacher=model_key(model))
            splits, recipe, teacher_details = prepare_distillation(run, model, data, unlabelled, config)
        if run.folder:
            run.will_store(COMPACT, data=images_key(splits.train, PREPROCESS))
        compact = train_and_test(run, splits, TrainingJob(recipe, config.condition, config.seed, pick_device(device)))
        if teacher_details:
            compact.details["teacher"] = teacher_details
        if run.folder:
            with run.saving():
                compact.save(run.folder)
                write_training_report(compact, run.folder)
            if (graph := run.folder / "model.onnx").is_file() and not _is_export_of(compact, graph):
                warnings.warn(
                    f"{graph} was exported before this training run. Export the model again, with --overwrite.",
                    stacklevel=2,
                )
    return compact


def export_compact(
    compact: CompactLike,
    out: str | os.PathLike[str],
    *,
    signed: bool = CompactExportConfig.signed,
    adaptive: bool = CompactExportConfig.adaptive,
    overwrite: bool = False,
) -> Path:
    """Write a compact model as an INT8 ONNX file.

    By default, the matrix products are u8 × s8 for 7-bit weights, and u8 × u8 for the 8-bit weights of `paper=True`.
    `signed` and `adaptive` change those types, and give the same integer results.

    Args:
        compact: The result of `train_compact`, or its folder.
        out: A .onnx file, or a folder in which to write model.onnx.
        signed: Use s8 × s8 products, as the paper does. They are slower.
        adaptive: For 8-bit weights. When the file is loaded, it chooses the faster u8 × s8 if the processor computes
            that exactly.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The path of the file.

    Example:
        ```python
        compact = vitscope.train_compact("photos/", shots=4, epochs=10)
        vitscope.export_compact(compact, "tiny.onnx")
        ```
    """
    config = CompactExportConfig(signed=signed, adaptive=adaptive)
    path = Path(out).expanduser()
    if path.suffix.lower() != ".onnx":
        path /= "model.onnx"
    compact = load_compact(compact)
    check_outputs(path.parent, [path.name])
    if not overwrite and path.exists() and path.stat().st_size and not _is_export_of(compact, path):
        raise another_model(path)
    write_bytes(path, export(compact, config.arithmetic))
    return path


def _is_export_of(compact: Compact, graph: Path) -> bool:
    return compact.key.encode() in graph.read_bytes()  # in its metadata


def verify_compact(
    compact: CompactLike,
    graph: str | os.PathLike[str],
    data: DataLike,
    out: Out = None,
    *,
    limits: Mapping[str, float] | None = VerificationConfig.limits,
    batch_size: int = VerificationConfig.batch_size,
    limit: int | None = VerificationConfig.limit,
    seed: int = VerificationConfig.seed,
    progress: bool = True,
) -> Verification:
    """Check that an exported file gives the trained model's predictions and evidence, and is smaller and faster.

    Args:
        compact: The result of `train_compact`, or its folder.
        graph: That model's file from `export_compact`.
        data: The images to compare on: the data's test or validation split, or else all but the model's training
            images. If they have labels, the classification scores are compared too.
        out: A folder for verify.json. A run that is stopped resumes.
        limits: Other lower limits for some checks, as in `{"agreement": 0.99}`. A signed file is known to be slow, so
            its speed has no limit by default.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample.
        progress: Whether to show progress.

    Returns:
        The measurements, and in `.failed` the names of the checks that are below their limits.

    Example:
        ```python
        compact = vitscope.train_compact("photos/", shots=4, epochs=10)
        graph = vitscope.export_compact(compact, "tiny.onnx")
        result = vitscope.verify_compact(compact, graph, "photos/")
        print(result.agreement, result.failed)
        ```
    """
    config = VerificationConfig(limits=limits, batch_size=batch_size, limit=limit, seed=seed)
    compact, deployed = load_compact(compact), OnnxModel(Path(graph).expanduser())
    if deployed.metadata.key != compact.key:
        raise InputError(
            f"{graph} was exported from another model. Export this model again, or give the other model's folder."
        )
    examples = sample(held_out(data, compact.details.get("trained_on", []), progress), config.limit, config.seed)
    check_no_doubts(examples)
    with Run(out, "compact-verify", progress) as run:
        result = verify(run, compact, deployed, examples, config)
        run.save(result)
    return result


def study_compact(
    data: str | os.PathLike[str] | Data | Sequence[str | os.PathLike[str] | Data] | Mapping[str, DataLike],
    out: str | os.PathLike[str],
    *,
    seeds: Sequence[int] = StudyConfig.seeds,
    conditions: Sequence[str] = StudyConfig.conditions,
    shots: int = StudyConfig.shots,
    epochs: int | None = StudyConfig.epochs,
    paper: bool = StudyConfig.paper,
    maps: int = StudyConfig.maps,
    methods: Sequence[str] = StudyConfig.methods,
    batch_size: int | None = StudyConfig.batch_size,
    limit: int | None = StudyConfig.limit,
    device: str | torch.device | None = None,
    progress: bool = True,
    shared: bool | None = None,
) -> Study:
    """Train, export and score each condition for each seed, and compare the conditions with paired tests.

    Args:
        data: The path of a data set, a list of such paths, or a mapping from names to data of any kind.
        out: A folder for report.html, study.json, runs.csv and the models. A study that is stopped resumes, and one
            with more seeds or conditions reuses the finished runs.
        seeds: Each seed chooses the training images and the initial weights for one run of every condition.
        conditions: Any of "baseline", "adam", "sum" and "raso". See `train_compact`.
        shots: The number of training images per class.
        epochs: By default 50, or 23 with `paper`.
        paper: Use the paper's training protocol instead of our defaults.
        maps: The number of test images per run on which the evidence is scored as a heatmap. 0 skips that.
        methods: Post-hoc heatmap methods to compare with the evidence, on the models of the last condition.
        batch_size: The number of images in each training step. By default 16.
        limit: Score on a random sample of this many test images.
        device: By default the fastest available.
        progress: Whether to show progress.
        shared: Whether the processes of torchrun divide the runs among them. All of them must then make this call. By
            default they do, unless your script has set up a process group of its own.

    Returns:
        The scores of each condition, their paired differences, and every run.

    Example:
        ```python
        study = vitscope.study_compact(
            "photos/", "study/", seeds=[3, 5], conditions=["baseline", "raso"], shots=4, epochs=2, maps=0
        )
        print(study.scores["photos"], study.differences["photos"])
        ```
    """
    sets = _named_sets(data)
    if not sets:
        raise InputError("A study has no data. Give at least one data set.")
    config = StudyConfig(
        seeds=seeds,
        conditions=conditions,
        shots=shots,
        epochs=epochs,
        paper=paper,
        maps=maps,
        methods=[_study_method(name) for name in methods],
        batch_size=batch_size,
        limit=limit,
    )
    device = pick_device(device)
    for module in ("onnx", "onnxruntime"):
        require(module, "onnx", "A study")
    for data_set in sets.values():  # bad data stops the study at its start
        read_splits(data_set, config.shots, 0, progress=progress)
    with Run(out, "compact-study", progress, device, shared) as run:
        result = run_study(run, sets, config, device, _score_maps)
        run.save(result)
    return result


def _named_sets(data: Any) -> dict[str, DataLike]:
    """Name each data set after its file or folder, unless the caller has named it."""
    if isinstance(data, Mapping):
        return dict(data)
    given = [data] if isinstance(data, str | os.PathLike | Data) else list(data)
    sets: dict[str, DataLike] = {Path(Data.of(each).source).expanduser().resolve().stem: each for each in given}
    if len(sets) < len(given):
        raise InputError("Two data sets have the same name. Rename one, or give each only once.")
    return sets


def _study_method(name: str) -> str:
    if (known := method_named(name).name) == DEFAULT:
        raise InputError(f"{known} chooses its heatmap by the fill that a study uses. Use {CONTRASTIVE} instead.")
    return known


def _score_maps(model: Model, examples: list[Example], method: str, seed: int) -> dict[str, float]:
    summary = vitscope.evaluate(model, examples, method, MAP_METRICS, fill="mean", seed=seed, progress=False).summary()
    return {name: score["mean"] for name, score in summary["methods"][method]["scores"].items()}
