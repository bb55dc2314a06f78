"""Cross-layer transcoders: training one, scoring it, reading one image through it, and running a model on it."""

from collections.abc import Sequence
from typing import Any

from vitscope.api.dictionaries import TranscoderLike, load_transcoder, model_for
from vitscope.api.model_folders import check_model_folder
from vitscope.api.models import ModelLike, load
from vitscope.data.dataset import check_files, read_data
from vitscope.data.example import prepare
from vitscope.errors import InputError, check_choice, check_counts
from vitscope.models.layers import Layers
from vitscope.models.model import Model
from vitscope.models.requirements import require_token_access
from vitscope.runs.run import Out, Run
from vitscope.transcoders import evaluation, inspection, training
from vitscope.transcoders.cascade import token_range
from vitscope.transcoders.evaluation_result import TranscoderEvaluation
from vitscope.transcoders.inspection_result import Pictures, TranscoderInspection
from vitscope.transcoders.layer import check_activation
from vitscope.transcoders.stored import REPLACEMENT, save_replacement
from vitscope.transcoders.transcoder import Transcoder


def train_transcoder(
    model: ModelLike,
    data: Any,
    out: Out = None,
    *,
    activation: str = "relu-topk",
    features: int | None = None,
    k: int | None = None,
    steps: int | None = None,
    class_weight: int = training.CLASS_WEIGHT,
    diagonal: bool = False,
    from_neurons: bool = True,
    stream: bool = False,
    keep_activations: bool = False,
    batch_size: int = 8,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
    shared: bool | None = None,
) -> Transcoder:
    """Train a cross-layer transcoder: sparse stand-ins for all of a model's MLPs.

    model:             anything that `load` takes.
    data:              images; they need no labels. A tenth is held out.
    out:               a folder, which `load_transcoder` opens. A run that is stopped resumes from it.
    activation:        "relu-topk", "abs-topk" or "jumprelu".
    features:          how many each layer has; by default eight times the width.
    k:                 how many are active on a token, for JumpReLU on average; by default a third of the width, up
                       to 128.
    steps:             of 1,024 tokens each; by default 1.5 passes over the data.
    class_weight:      how many times as often as a patch the class token is trained on.
    diagonal:          leave out the decoders that cross layers, as a control.
    from_neurons:      start up to half of the features from the MLP's own neurons, which fits far sooner.
    stream:            store no activations, and run the model again on each pass. The result is the same.
    keep_activations:  leave the stored activations in `out`, for another run.
    batch_size:        images for each pass through the model.
    limit:             use a random sample of this many images.
    seed:              for that sample, the held-out images, the first weights and the order of the tokens.
    progress:          whether to show progress.
    shared:            whether the processes of torchrun share the work, so that all of them must make this call. By
                       default they do, unless your script has set up a process group of its own.
    """
    check_activation(activation)
    check_counts(features=features, k=k, steps=steps, class_weight=class_weight, batch_size=batch_size)
    loaded = require_token_access(load(model))
    features, k = training.choose_size(loaded, features, k)
    settings = training.Settings(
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
        seed=seed,
    )
    with Run(out, "transcoder-train", progress, loaded.device, shared) as run:
        if run.folder:
            Transcoder.check_replaceable(run.folder)
        transcoder = training.train(
            run, loaded, read_data(data, limit, seed, split="train", progress=progress), settings
        )
        run.save(transcoder)
    return transcoder


def evaluate_transcoder(
    transcoder: TranscoderLike,
    data: Any,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    windows: Sequence[Layers] | None = None,
    tokens: Sequence[str] | None = None,
    controls: Sequence[str] = evaluation.CONTROLS,
    diagonal: TranscoderLike | None = None,
    batch_size: int = 4,
    limit: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> TranscoderEvaluation:
    """The fit by layer, the replacement models, the contribution matrices, and ablations of source layers.

    transcoder:  the result of `train_transcoder`, or its folder.
    data:        images. With labels, the accuracy is reported too.
    out:         a folder for report.html and results.json. A run that is stopped resumes from it.
    model:       another head on the same backbone, such as a probe, or CLIP or SigLIP with labels.
    windows:     the blocks to replace, each as "7-11"; by default the last five, and all.
    tokens:      some of "class", "patches" and "all"; by default each that the model has.
    controls:    "mean" gives each MLP's mean output, and "diagonal" uses no decoder that crosses layers.
    diagonal:    a transcoder that was trained that way. Without one, this one's crossing decoders give their means.
    batch_size:  images for each pass through the model.
    limit:       use a random sample of this many images.
    seed:        for that sample, and for the ablations of random sources.
    progress:    whether to show progress.
    """
    check_counts(batch_size=batch_size)
    controls = _several(controls)
    for name in controls:
        check_choice("control", name, evaluation.CONTROLS)
    if diagonal is not None and "diagonal" not in controls:
        raise InputError("--diagonal is for the diagonal control. Add that to --controls, or leave it out.")
    with Run(out, "transcoder-evaluate", progress) as run:
        examples = read_data(data, limit, seed, progress=progress)
        transcoder = load_transcoder(transcoder)
        loaded = model_for(transcoder, model)
        trained_control = None if diagonal is None else load_transcoder(diagonal).on(loaded)
        stand_ins = evaluation.stand_ins(transcoder, controls, trained_control)
        evaluator = evaluation.Evaluator(loaded, stand_ins, _several(windows), _several(tokens))
        if progress:
            loaded.announce()
        check_files(examples, loaded.preprocess, masks=False, progress=progress)

        scores = evaluator.evaluate(run, examples, batch_size, seed)
        result = TranscoderEvaluation(
            model=loaded.name,
            images=len(examples),
            transcoder={"features": transcoder[0].features, "k": transcoder[0].k, **transcoder.details},
            diagonal_control="masked" if diagonal is None else "trained",
            **scores._asdict(),
        )
        run.save(result)
    return result


def inspect_transcoder(
    transcoder: TranscoderLike,
    image: Any,
    out: Out = None,
    *,
    data: Any = None,
    model: ModelLike | None = None,
    tokens: str = "all",
    top: int = 20,
    neighbours: int = 5,
    batch_size: int = 8,
    limit: int | None = 500,
    seed: int = 0,
    progress: bool = True,
) -> TranscoderInspection:
    """Each source layer's and feature's share of one image's final representation, and the images coded most alike.

    That representation, h, is the last block's output, averaged over the tokens that the head reads. A part's share is
    ⟨part, h⟩/‖h‖², so the layers' shares and the rest sum to 1.

    transcoder:  the result of `train_transcoder`, or its folder.
    image:       one image, in any form that `explain` takes.
    out:         a folder for image.html and image.json. A run that is stopped resumes from it.
    data:        images among which to find the nearest, by the cosine of each layer's centred code.
    model:       another head on the same backbone; by default the transcoder's own model.
    tokens:      what that code is averaged over: "class", "patches" or "all".
    top:         how many features to list.
    neighbours:  how many nearest images to list for each layer.
    batch_size:  images for each pass through the model.
    limit:       use a random sample of this many images of `data`.
    seed:        for that sample.
    progress:    whether to show progress.
    """
    check_counts(top=top, neighbours=neighbours)
    with Run(out, "transcoder-inspect", progress) as run:
        examples = [] if data is None else read_data(data, limit, seed, progress=progress)
        transcoder = load_transcoder(transcoder)
        loaded = model_for(transcoder, model)
        compared, pixels = token_range(loaded, tokens), prepare(image, loaded.preprocess).pixels
        if progress:
            loaded.announce()
        coded = inspection.CodedImage(transcoder, loaded, pixels)
        layers, rest, features = coded.shares(top)

        check_files(examples, loaded.preprocess, masks=False, progress=progress)
        nearest = coded.nearest(run, examples, compared, neighbours, batch_size)
        result = TranscoderInspection(
            model=loaded.name,
            layers=layers,
            rest=rest,
            features=features,
            nearest=nearest,
            _pictures=Pictures(pixels, [coded.activation_map(row.id) for row in features], loaded.preprocess),
        )
        run.save(result)
    return result


def replace_mlps(
    transcoder: TranscoderLike,
    out: Out = None,
    *,
    model: ModelLike | None = None,
    layers: Layers = None,
    tokens: str = "all",
) -> Model:
    """A model that runs on its transcoder, in the place of some of its MLPs.

    transcoder:  the result of `train_transcoder`, or its folder.
    out:         a small folder that `load` and --model open. It refers to the transcoder's folder and to the model.
    model:       another head on the same backbone; by default the transcoder's own model.
    layers:      the window of blocks to replace, such as "7-11"; by default all.
    tokens:      where they are replaced: on the "class" token, the "patches" or "all".
    """
    with Run(out, "transcoder-replace") as run:
        transcoder = load_transcoder(transcoder)
        loaded = model_for(transcoder, model)
        replacement = transcoder.replacement(loaded, layers, tokens)
        if run.folder is None:
            return replacement
        if not transcoder.folder:
            raise InputError("The folder must name its transcoder, which is not saved. Call its save() first.")
        check_model_folder(run.folder, REPLACEMENT, loaded)
        save_replacement(run.folder, loaded, transcoder, replacement.window, tokens)
        return load(run.folder, device=loaded.device, dtype=loaded.dtype)


def _several(given: Any) -> list[Any]:
    """Of an argument that takes several values, and may be given one alone."""
    return [given] if isinstance(given, str | range) else list(given or ())
