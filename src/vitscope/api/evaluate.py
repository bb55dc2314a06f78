"""`evaluate`: which heatmap can be trusted on this model? `diagnose`: what do its residual additions do to LRP?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vitscope.api.dictionaries import FeaturesLike, load_dictionary
from vitscope.api.models import ModelLike, load
from vitscope.data.dataset import read_data
from vitscope.data.example import Example
from vitscope.errors import InputError
from vitscope.evaluation import diagnosis, harness
from vitscope.evaluation.diagnosis_result import Diagnosis
from vitscope.evaluation.evaluation_result import Evaluation, check_replaceable
from vitscope.evaluation.explainers import choose_explainers
from vitscope.runs.run import Out, Run
from vitscope.sparse.targets import resolve_any
from vitscope.targets.resolving import TargetLike, resolve
from vitscope.targets.viewers import viewer_of
from vitscope.vlm.question import Question


def evaluate(
    model: ModelLike,
    data: Any,
    methods: Any = None,
    metrics: str | Sequence[str] | None = None,
    *,
    target: TargetLike = None,
    steps: int = 10,
    out: Out = None,
    limit: int | None = None,
    batch_size: int = 8,
    seed: int = 0,
    progress: bool = True,
    prompt: str | None = None,
    answer: str | None = None,
    tiles: bool = True,
    checkpoint: bool | None = None,
    features: FeaturesLike | None = None,
    shared: bool = False,
) -> Evaluation:
    """Score attribution methods on a model and its data.

    model:       anything that `load` takes.
    data:        images, with or without labels, masks and clean twins.
    methods:     names, `LRP` recipes or your own functions, as a list or as a dict by the names to show. A function
                 takes (model, pixels (3, H, W), class index) and returns a map of the pixels or of the patches.
    metrics:     names, or "all". By default SRG, with localisation and class switch where there are masks for them,
                 and ground truth where images have a clean twin.
    target:      by default each image's label, or its top class if it has none. "top" ignores the labels, and so does
                 an image whose clean twin is used, since the question there is what turned the prediction.
    steps:       the number of occlusion steps.
    out:         a folder for the CSV, the JSON and the report. A second run of the same model skips what is done.
    limit:       use a random sample of this many images.
    batch_size:  images for each pass through the model.
    seed:        for that sample, and for methods and metrics that draw at random.
    progress:    whether to show progress.
    prompt:      for a vision-language model. The target is then the whole answer or words from it.
    answer:      as in `explain`. A {} in it stands for each image's labels, which become the targets.
    tiles, checkpoint: as in `explain`.
    features:    makes a target such as "L6#123" a feature. Its curves are shares of their largest value on each image.
    shared:      under torchrun, share the images among the processes. All must call it, and each gets the whole result.
    """
    if steps < 2:
        raise InputError(f"steps is {steps}. Give 2 or more.")
    if out is not None:
        check_replaceable(Path(out).expanduser())
    examples = list(read_data(data, limit, seed, progress=progress))
    metric_names = harness.choose_metrics(metrics, examples)
    model, question = load(model), Question(prompt, answer, tiles, checkpoint=checkpoint)
    viewer_of(model).check_question(question)
    dictionary = None if features is None else load_dictionary(features)
    model, (resolved,) = resolve_any(model, [viewer_of(model).parse_target(target)], dictionary)
    explainers = choose_explainers(model, methods, seed, batch_size)
    settings = harness.Settings(metric_names, None if target is None else resolved, question, steps, batch_size, seed)
    harness.check_examples(model, examples, settings)
    with Run(out, "evaluate", progress, model.device, shared) as run:
        scored = harness.score_methods(run, model, examples, explainers, settings)
        result = Evaluation(model, examples, metric_names, [explainer.name for explainer in explainers], steps, scored)
        run.save(result)
    return result


def diagnose(
    model: ModelLike | Sequence[ModelLike],
    data: Any,
    *,
    target: TargetLike = None,
    sweep: bool = False,
    channels: bool = False,
    ablate: bool = False,
    steps: int = 10,
    out: Out = None,
    limit: int | None = None,
    batch_size: int = 4,
    seed: int = 0,
    progress: bool = True,
    prompt: str | None = None,
    answer: str | None = None,
) -> Diagnosis:
    """Measure cancellation C, and amplification A under AttnLRP and under ResLRP.

    model:       anything that `load` takes, or a list of them to compare.
    data:        images. The map is of the first.
    target:      one for all images. By default the top class.
    out:         a folder for the JSON and the figures. A run that is stopped resumes.
    limit:       use a random sample of this many images.
    batch_size:  images for each pass through the model.
    seed:        for that sample, and for the experiments.
    progress:    whether to show progress.

    These run the experiments of the ResLRP paper, each scored by SRG:

    sweep:       the residual γ from 0 to 10.
    channels:    the γ rule on chosen channels only. Half the images rank the channels, and the rest are scored.
    ablate:      ResLRP without its residual, attention or norm rule.
    steps:       the number of occlusion steps.

    A vision-language model sees each photo as one tile. Its vision tower and its language model are reported side by
    side.

    prompt, answer: as in `evaluate`. Among several models, they are for those that take them.
    """
    models: Sequence[Any] = model if isinstance(model, list | tuple) else [model]
    asked, result = Question(prompt, answer, tiles=False), Diagnosis()
    with Run(out, "diagnose", progress) as run:
        examples = list(read_data(data, limit, seed, progress=progress))
        split = diagnosis.split_for_channels(examples, seed) if channels else diagnosis.Split(examples, [])
        for number, given in enumerate(models, start=1):
            loaded = load(given)
            question = viewer_of(loaded).supported_question(asked) if len(models) > 1 else asked
            viewer_of(loaded).check_question(question)
            loaded, (resolved,) = resolve(loaded, [viewer_of(loaded).parse_target(target)])
            measured = diagnosis.measure_model(run, loaded, split, diagnosis.Settings(resolved, question, batch_size))

            experiments: dict[str, tuple[Mapping[str, Any], list[Example]]] = {}
            if sweep:
                experiments["sweep"] = diagnosis.SWEEP, examples
            if channels:
                experiments["channels"] = diagnosis.channel_methods(measured.ranking), split.scoring
            if ablate:
                experiments["ablate"] = diagnosis.ABLATIONS, examples
            for name, (methods, images) in experiments.items():
                measured.stacks[0].experiments[name] = evaluate(
                    loaded,
                    images,
                    methods,
                    "srg",
                    target=resolved,
                    steps=steps,
                    out=run.folder and run.folder / f"{name}-{number}",
                    batch_size=batch_size,
                    seed=seed,
                    progress=progress,
                    prompt=question.prompt,
                    answer=question.answer,
                    tiles=False,
                ).summary()
            result.models += measured.stacks
            result.maps.append(measured.map)
        run.save(result)
    return result
