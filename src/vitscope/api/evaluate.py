"""`evaluate`: which heatmap can be trusted on this model? `diagnose`: what do its residual additions do to LRP?"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitscope.api.dictionaries import FeaturesLike, load_dictionary
from vitscope.api.models import ModelLike, load
from vitscope.data.aliases import DataLike
from vitscope.data.dataset import read_data
from vitscope.evaluation.config import DiagnoseConfig, EvaluateConfig
from vitscope.evaluation.diagnosis import diagnose_models
from vitscope.evaluation.diagnosis_result import Diagnosis
from vitscope.evaluation.evaluation_result import Evaluation
from vitscope.evaluation.experiments import split_images
from vitscope.evaluation.explainers import MethodsLike
from vitscope.evaluation.harness import ScoringPlan, choose_metrics, evaluate_methods
from vitscope.models.model import Model
from vitscope.runs.ownership import OUTPUTS, check_outputs
from vitscope.runs.run import Out, Run
from vitscope.sparse.targets import resolve_any
from vitscope.targets.resolving import Target, TargetLike, resolve
from vitscope.targets.viewers import viewer_of


def evaluate(
    model: ModelLike,
    data: DataLike,
    methods: MethodsLike = None,
    metrics: str | Sequence[str] | None = None,
    *,
    target: TargetLike = None,
    steps: int = EvaluateConfig.steps,
    fill: str | None = EvaluateConfig.fill,
    out: Out = None,
    limit: int | None = EvaluateConfig.limit,
    batch_size: int = EvaluateConfig.batch_size,
    seed: int = EvaluateConfig.seed,
    progress: bool = True,
    prompt: str | None = EvaluateConfig.prompt,
    answer: str | None = EvaluateConfig.answer,
    tiles: bool = EvaluateConfig.tiles,
    checkpoint: bool | None = EvaluateConfig.checkpoint,
    features: FeaturesLike | None = None,
    shared: bool = False,
) -> Evaluation:
    """Score heatmap methods on a model and its images, and rank them.

    Args:
        model: Anything that `load` takes.
        data: Images. Labels, masks and a clean version of each image are optional.
        methods: Names, `LRP` recipes or your own functions, as a list, or as a dict whose keys are the names to show.
            A function takes (model, pixels of shape (3, H, W), class index), and returns a heatmap of the pixels or of
            the patches. By default a few usual methods are scored, and "all" scores every one that applies.
        metrics: Names of metrics, or "all". The default is SRG, with localisation and class switch if the data has the
            masks for them, and ground truth if images have a clean version.
        target: One target for all images. By default it is each image's label, or its top class if it has no label.
            "top" ignores the labels. An image that is compared with its clean version also gets its top class by
            default, since the question there is what flipped the prediction.
        steps: The number of steps in which the occlusion metrics hide the whole image.
        fill: What replaces the hidden patches: the "mean" colour, a "blur" of the image, or a "donor" image from the
            data. The default is "blur" if `measured-reslrp` is among the methods, and otherwise "mean".
        out: A folder for scores.csv, summary.json and report.html. A second run with the same model and folder skips
            what is already scored.
        limit: Use a random sample of this many images.
        batch_size: The number of images in each pass through the model.
        seed: The seed for that sample, and for methods and metrics that draw at random.
        progress: Whether to show progress.
        prompt: What to ask a vision-language model. The target is then the whole answer, or words from it.
        answer: Score this answer instead of one that the model generates. A {} in it is replaced by each image's
            labels, which then become the targets.
        tiles: As in `explain`.
        checkpoint: As in `explain`.
        features: A folder of features, so that the target can be a feature such as "L6#123". The occlusion curves of
            each image are then divided by their largest value.
        shared: Under torchrun, share the images among the processes. Every process must make this call, and each gets
            the complete result.

    Returns:
        Every score of every image, with each method's mean, standard error and rank, and a verdict.

    Example:
        ```python
        result = vitscope.evaluate("google/vit-base-patch16-224", "photos/", ["reslrp", "random"], limit=4)
        print(result.ranking("srg")["reslrp"].mean)
        print(result.verdict().sentence)
        ```
    """
    config = EvaluateConfig(
        steps=steps,
        fill=fill,
        limit=limit,
        batch_size=batch_size,
        seed=seed,
        prompt=prompt,
        answer=answer,
        tiles=tiles,
        checkpoint=checkpoint,
    )
    if out is not None:
        check_outputs(Path(out).expanduser(), OUTPUTS["evaluate"], data)
    examples = list(read_data(data, config.limit, config.seed, progress=progress))
    metric_names = choose_metrics(metrics, examples)
    loaded = load(model)
    viewer = viewer_of(loaded)
    viewer.check_question(config.question)
    dictionary = None if features is None else load_dictionary(features)
    reader, (resolved,) = resolve_any(loaded, [viewer.parse_target(target)], dictionary)
    plan = ScoringPlan(metric_names, None if target is None else resolved, config)
    return evaluate_methods(reader, examples, methods, plan, out, progress, shared)


def diagnose(
    model: ModelLike | Sequence[ModelLike],
    data: DataLike,
    *,
    target: TargetLike = None,
    sweep: bool = DiagnoseConfig.sweep,
    channels: bool = DiagnoseConfig.channels,
    ablate: bool = DiagnoseConfig.ablate,
    steps: int = DiagnoseConfig.steps,
    out: Out = None,
    limit: int | None = DiagnoseConfig.limit,
    batch_size: int = DiagnoseConfig.batch_size,
    seed: int = DiagnoseConfig.seed,
    progress: bool = True,
    prompt: str | None = DiagnoseConfig.prompt,
    answer: str | None = DiagnoseConfig.answer,
) -> Diagnosis:
    """Measure the cancellation C at each residual addition, and the amplification A of relevance that it causes.

    A is measured under AttnLRP and under ResLRP. `sweep`, `channels` and `ablate` run the experiments of the ResLRP
    paper, each scored by SRG. A vision-language model sees each photo as one tile, and its vision tower and its
    language model are reported side by side.

    Args:
        model: Anything that `load` takes, or a list of models to compare.
        data: Images. The map of cancellation shows the first one.
        target: One target for all images. By default it is each image's top class.
        sweep: Score ResLRP with residual γ values from 0 to 10.
        channels: Score the γ rule on chosen channels only. Half the images rank the channels, and the rest are scored.
        ablate: Score ResLRP without its residual rule, its attention rule and its norm rule, in turn.
        steps: The number of occlusion steps in the experiments.
        out: A folder for the JSON and the figures. A run that is stopped resumes.
        limit: Use a random sample of this many images.
        batch_size: The number of images in each pass through the model.
        seed: The seed for that sample, and for the experiments.
        progress: Whether to show progress.
        prompt: As in `evaluate`. In a list of models, it goes only to the vision-language models.
        answer: As in `evaluate`. It goes to the same models as `prompt`.

    Returns:
        C and A at every addition of each model, their means and correlations, and the tables of the experiments.

    Example:
        ```python
        diagnosis = vitscope.diagnose("google/vit-base-patch16-224", "photos/", limit=4)
        means = diagnosis.models[0]
        print(means.C, means.A, means.A_gamma)
        ```
    """
    config = DiagnoseConfig(
        sweep=sweep,
        channels=channels,
        ablate=ablate,
        steps=steps,
        limit=limit,
        batch_size=batch_size,
        seed=seed,
        prompt=prompt,
        answer=answer,
    )
    models: Sequence[Any] = model if isinstance(model, list | tuple) else [model]

    def prepared(given: ModelLike) -> tuple[Model, Target, DiagnoseConfig]:
        loaded = load(given)
        viewer = viewer_of(loaded)
        question = viewer.supported_question(config.question) if len(models) > 1 else config.question
        viewer.check_question(question)
        reader, (resolved,) = resolve(loaded, [viewer.parse_target(target)])
        return reader, resolved, replace(config, prompt=question.prompt, answer=question.answer)

    with Run(out, "diagnose", progress, reads=data) as run:
        examples = list(read_data(data, config.limit, config.seed, progress=progress))
        split = split_images(examples, config)
        result = diagnose_models(run, map(prepared, models), examples, split)  # each model is loaded in its turn
        run.save(result)
    return result
