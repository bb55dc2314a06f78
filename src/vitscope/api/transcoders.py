"""Cross-layer transcoders: training one, scoring it, inspecting an image with it, and replacing MLPs by it."""

from collections.abc import Sequence
from typing import Any

from vitscope.api.dictionaries import TranscoderLike, load_transcoder, model_for
from vitscope.api.models import ModelLike, load
from vitscope.data.aliases import DataLike, ImageLike
from vitscope.data.dataset import check_files, read_data
from vitscope.data.example import prepare
from vitscope.errors import InputError
from vitscope.loading.model_folders import check_model_folder
from vitscope.models.layers import Layers
from vitscope.models.model import Model
from vitscope.models.recipes import images_key, model_key, settings_of
from vitscope.models.requirements import require_token_access
from vitscope.runs.run import Out, Run
from vitscope.transcoders.config import InspectionConfig, TranscoderEvaluationConfig, TranscoderTrainingConfig
from vitscope.transcoders.evaluation import Evaluator
from vitscope.transcoders.evaluation_result import TranscoderEvaluation
from vitscope.transcoders.inspection import inspect_image
from vitscope.transcoders.inspection_result import TranscoderInspection
from vitscope.transcoders.stored import REPLACEMENT, save_replacement
from vitscope.transcoders.training_pipeline import train_layers, with_default_size
from vitscope.transcoders.transcoder import Transcoder


def train_transcoder(
    model: ModelLike,
    data: DataLike,
    out: Out = None,
    *,
    activation: str = TranscoderTrainingConfig.activation,
    features: int | None = TranscoderTrainingConfig.features,
    k: int | None = TranscoderTrainingConfig.k,
    steps: int | None = TranscoderTrainingConfig.steps,
    class_weight: int = TranscoderTrainingConfig.class_weight,
    diagonal: bool = TranscoderTrainingConfig.diagonal,
    from_neurons: bool = TranscoderTrainingConfig.from_neurons,
    stream: bool = TranscoderTrainingConfig.stream,
    keep_activations: bool = TranscoderTrainingConfig.keep_activations,
    batch_size: int = TranscoderTrainingConfig.batch_size,
    limit: int | None = TranscoderTrainingConfig.limit,
    seed: int = TranscoderTrainingConfig.seed,
    progress: bool = True,
    shared: bool | None = None,
    overwrite: bool = False,
) -> Transcoder:
    """Train a cross-layer transcoder: sparse features that predict the outputs of all of a model's MLPs.

    Args:
        model: Anything that `load` takes.
        data: Images. They need no labels. A tenth of them are held out.
        out: A folder that `load_transcoder` then opens. A run that is stopped resumes from it.
        activation: The features' activation function: "relu-topk", "abs-topk" or "jumprelu".
        features: The number of features in each block. By default, eight times the width.
        k: The number of active features on each token, or for JumpReLU their mean number. By default, a third of the
            width, up to 128.
        steps: The number of training steps, of 1,024 tokens each. By default, 1.5 passes over the data.
        class_weight: Train on the class token this many times as often as on a patch.
        diagonal: Train a control without cross-layer decoders, in which a block's features predict only its own MLP.
        from_neurons: Initialise up to half of the features from the MLP's own neurons, which fits much sooner.
        stream: Store no activations, and run the model again on each pass over the images. The result is the same.
        keep_activations: Leave the stored activations in `out`, so that another run there can reuse them.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample, the split of the images, the first weights and the order of the tokens.
        progress: Whether to show progress.
        shared: Whether the processes of torchrun share the work, in which case all of them must make this call. By
            default they do, unless your script has set up a process group of its own.
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The transcoder, with each block's held-out scores in `.scores`.

    Example:
        ```python
        transcoder = vitscope.train_transcoder("my-vit", "photos/", "transcoder/", steps=300)
        print(transcoder.scores[0]["r2"])
        ```
    """
    config = TranscoderTrainingConfig(
        activation=activation,
        features=features,
        k=k,
        steps=steps,
        class_weight=class_weight,
        diagonal=diagonal,
        from_neurons=from_neurons,
        stream=stream,
        keep_activations=keep_activations,
        batch_size=batch_size,
        limit=limit,
        seed=seed,
    )
    loaded = require_token_access(load(model))
    config = with_default_size(config, loaded)
    with Run(out, "transcoder-train", progress, loaded.device, shared, overwrite=overwrite) as run:
        if run.folder:
            Transcoder.check_replaceable(run.folder)
        examples = read_data(data, config.limit, config.seed, split="train", progress=progress)
        if run.folder:
            data_key = images_key(examples, loaded.preprocess)
            run.will_store(Transcoder.ARTEFACT, base_model=model_key(loaded), data=data_key, **settings_of(config))
        transcoder = train_layers(run, loaded, examples, config)
        run.save(transcoder)
    return transcoder


def evaluate_transcoder(
    transcoder: TranscoderLike,
    data: DataLike,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    windows: Sequence[Layers] | None = TranscoderEvaluationConfig.windows,
    tokens: Sequence[str] | None = TranscoderEvaluationConfig.tokens,
    controls: Sequence[str] = TranscoderEvaluationConfig.controls,
    diagonal: TranscoderLike | None = None,
    batch_size: int = TranscoderEvaluationConfig.batch_size,
    limit: int | None = TranscoderEvaluationConfig.limit,
    seed: int = TranscoderEvaluationConfig.seed,
    progress: bool = True,
) -> TranscoderEvaluation:
    """Measure how well a transcoder can replace the MLPs, and which blocks contribute to each MLP's output.

    Args:
        transcoder: The result of `train_transcoder`, or its folder.
        data: Images. If they have labels, the accuracy is reported too.
        out: A folder for report.html and results.json. A run that is stopped resumes from it.
        model: Another head on the same backbone, such as a probe, or CLIP or SigLIP with labels.
        windows: The ranges of blocks to replace, such as ["7-11"]. By default, the last five blocks, and all blocks.
        tokens: The tokens on which to replace them: some of "class", "patches" and "all". By default, each of these
            that the model has.
        controls: What to compare with. "mean" replaces each MLP by its mean output, and "diagonal" uses no
            cross-layer decoders.
        diagonal: For the diagonal control, a transcoder that was trained with `diagonal=True`. Without one, the
            control fixes the cross-layer decoders of `transcoder` at their mean outputs.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images.
        seed: The seed for that sample, and for the ablations of random source blocks.
        progress: Whether to show progress.

    Returns:
        The fit of each block, the scores of each replacement, the contribution matrices, and the ablations.

    Example:
        ```python
        transcoder = vitscope.train_transcoder("my-vit", "photos/", steps=300)
        report = vitscope.evaluate_transcoder(transcoder, "test.csv", "report/", tokens=["all"])
        print(report.fit["all"].mean.r2, report.replacements[0].agreement)
        ```
    """
    config = TranscoderEvaluationConfig(
        windows=_as_list(windows),
        tokens=_as_list(tokens),
        controls=_as_list(controls),
        batch_size=batch_size,
        limit=limit,
        seed=seed,
    )
    if diagonal is not None and "diagonal" not in config.controls:
        raise InputError("--diagonal is only for the diagonal control. Add diagonal to --controls, or drop --diagonal.")
    with Run(out, "transcoder-evaluate", progress) as run:
        examples = read_data(data, config.limit, config.seed, progress=progress)
        transcoder = load_transcoder(transcoder)
        loaded = model_for(transcoder, model)
        trained_control = None if diagonal is None else load_transcoder(diagonal).on(loaded)
        evaluator = Evaluator(loaded, transcoder, trained_control, config)
        if progress:
            loaded.announce()
        check_files(examples, loaded.preprocess, masks=False, progress=progress)
        result = evaluator.evaluate(run, examples)
        run.save(result)
    return result


def inspect_transcoder(
    transcoder: TranscoderLike,
    image: ImageLike,
    out: Out = None,
    *,
    data: DataLike | None = None,
    model: ModelLike | None = None,
    tokens: str = InspectionConfig.tokens,
    top: int = InspectionConfig.top,
    neighbours: int = InspectionConfig.neighbours,
    batch_size: int = InspectionConfig.batch_size,
    limit: int | None = InspectionConfig.limit,
    seed: int = InspectionConfig.seed,
    progress: bool = True,
) -> TranscoderInspection:
    """Split one image's final representation among blocks and features, and find images with similar activations.

    The final representation h is the last block's output, averaged over the tokens that the head reads. A part's
    share of it is ⟨part, h⟩/‖h‖², so the shares of all parts sum to 1.

    Args:
        transcoder: The result of `train_transcoder`, or its folder.
        image: One image, in any form that `explain` takes.
        out: A folder for image.html and image.json. A run that is stopped resumes from it.
        data: Images to search for the most similar ones, by the cosine of each block's centred activations.
        model: Another head on the same backbone. By default, the model that the transcoder was trained on.
        tokens: The tokens over which those activations are averaged: "class", "patches" or "all".
        top: The number of features to list.
        neighbours: The number of most similar images to list for each block.
        batch_size: The number of images in each pass through the model.
        limit: Use a random sample of this many images of `data`.
        seed: The seed for that sample.
        progress: Whether to show progress.

    Returns:
        The share of each block and of the top features, and each block's most similar images.
    """
    config = InspectionConfig(
        tokens=tokens, top=top, neighbours=neighbours, batch_size=batch_size, limit=limit, seed=seed
    )
    with Run(out, "transcoder-inspect", progress) as run:
        examples = [] if data is None else read_data(data, config.limit, config.seed, progress=progress)
        transcoder = load_transcoder(transcoder)
        loaded = model_for(transcoder, model)
        pixels = prepare(image, loaded.preprocess).pixels
        result = inspect_image(run, transcoder, loaded, pixels, examples, config)
        run.save(result)
    return result


def replace_mlps(
    transcoder: TranscoderLike,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    layers: Layers = None,
    tokens: str = "all",
    overwrite: bool = False,
) -> Model:
    """Make a model in which the transcoder replaces some of the MLPs.

    Args:
        transcoder: The result of `train_transcoder`, or its folder.
        out: A small folder that `load` and --model then open. It refers to the transcoder's folder and to the model.
        model: Another head on the same backbone. By default, the model that the transcoder was trained on.
        layers: The consecutive blocks to replace, such as "7-11". By default, all.
        tokens: The tokens on which the MLPs are replaced: "class", "patches" or "all".
        overwrite: Whether to replace a different model that is already in `out`.

    Returns:
        The replacement model. The original model is not changed.
    """
    with Run(out, "transcoder-replace", overwrite=overwrite) as run:
        transcoder = load_transcoder(transcoder)
        loaded = model_for(transcoder, model)
        replacement = transcoder.replacement(loaded, layers, tokens)
        if run.folder is None:
            return replacement
        if not transcoder.folder:
            raise InputError(
                "A saved replacement model refers to its transcoder, which is not saved. Call transcoder.save() first."
            )
        check_model_folder(run.folder, REPLACEMENT, loaded)
        run.will_store(
            REPLACEMENT,
            base_model=model_key(loaded),
            transcoder=transcoder.key,
            window=replacement.window,
            tokens=tokens,
        )
        with run.saving():
            save_replacement(run.folder, loaded, transcoder, replacement.window, tokens)
        return load(run.folder, device=loaded.device, dtype=loaded.dtype)


def _as_list(given: Any) -> list[Any]:
    """For an argument that takes several values, but may be given a single one."""
    return [given] if isinstance(given, str | range) else list(given or ())
